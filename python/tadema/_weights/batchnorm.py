"""BatchNorm statistics that belong to the averaged weights."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core.average import Average
from .._model.tensors import ModelTensors
from .._torch.modules import is_batch_norm
from .copier import Copier
from .interrupts import Action

Forward = Callable[[Any], object]
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def _run(model: nn.Module, device: torch.device, batch: Any) -> None:
    def moved(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        model(**{key: moved(value) for key, value in batch.items()})
    else:
        model(moved(batch[0] if isinstance(batch, list | tuple) else batch))


def _layers(model: ModelTensors) -> dict[str, Any]:
    """By the prefix of their tensors' names."""
    named = zip(model.prefixes, model.modules, strict=True)
    return {p: m for p, m in named if is_batch_norm(m)}


@torch.no_grad()
def measure(
    model: ModelTensors, tracked: Collection[str], batches: Iterable[Any], forward: Forward | None
) -> dict[str, Tensor]:
    """The statistics by name, as the plain mean over the batches.

    Call it inside `applied()`, which brings back the buffers that this overwrites.
    """
    every = _layers(model)
    layers = {p: m for p, m in every.items() if all(p + k in tracked for k in _STATISTICS[:2])}
    if every and not layers:
        raise ValueError(
            "the average has no BatchNorm statistics to refresh; build it with the model's "
            "buffers, which buffers, include or exclude now leave out"
        )
    if not layers:
        return {}
    modes = {module: module.training for module in model.model.modules()}
    momenta = {layer: layer.momentum for layer in layers.values()}
    try:
        model.model.train()
        for layer in every.values():
            layer.training &= layer in momenta
        # A model's own `train` may keep some layers frozen.
        layers = {p: m for p, m in layers.items() if m.training and m.track_running_stats}
        for layer in layers.values():
            layer.momentum = None
            layer.num_batches_tracked.zero_()
        device, count = next(iter(every.values())).running_mean.device, 0
        for count, batch in enumerate(batches, 1):  # noqa: B007
            forward(batch) if forward else _run(model.model, device, batch)
        if not count:
            raise ValueError("update_bn got no batches; was the iterator already used up?")
        used = {prefix: layer for prefix, layer in layers.items() if layer.num_batches_tracked}
        found = {p + k: getattr(layer, k).clone() for p, layer in used.items() for k in _STATISTICS}
    finally:
        model.model.train(modes[model.model])
        for module, mode in modes.items():
            module.training = mode
        for layer, momentum in momenta.items():
            layer.momentum = momentum
    return {name: value for name, value in found.items() if name in tracked}


def prepare_store(average: Average, whole: Average, statistics: dict[str, Tensor]) -> Action:
    """`whole` is the average itself, or all of it if this rank has only a part."""
    sources = average.sources(whole.shadows | statistics)
    names = [name for name in statistics if name in average.shadows]
    shadows = [average.shadows[name] for name in names]
    copier = Copier(average.backend, "the average", "the model")
    write = copier.prepare(shadows, [sources[name] for name in names], names)

    def store() -> None:
        write()
        if average.target is not None:
            average.target.current()
            average.target.write()

    return store
