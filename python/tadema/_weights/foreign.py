"""Reads an average that tadema did not save: a plain state dict, or another library's checkpoint.

It becomes a checkpoint of our own, so the usual load checks it and copies it.
"""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from tadema_kernels import check_shape, checked_count, whole

from .._core.average import Average
from .._core.memory import holds
from .._model.pairing import listed
from .._model.selection import is_packed, trains
from .._model.tensors import ModelTensors
from .._torch.modules import plain_names, tree_leaves, without_wrappers
from ..schedules import Constant, HalfLife, Schedule, weight_at
from . import checkpoint

# PEFT saves a LoRA without the adapter's name, which the model's own names have.
_ADAPTER_NAME = re.compile(
    r"(\.lora_magnitude_vector)\.[^.]+\.weight$|(\.lora_(?:embedding_)?[AB])\.[^.]+"
    r"|\.modules_to_save\.[^.]+"
)


class Source(NamedTuple):
    tensors: Mapping[str, Any] | Sequence[Any]
    updates: Any = None


def _below(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in state.items() if key.startswith(prefix)}


def _recognise(state: Any, model: ModelTensors, schedule: Schedule) -> Source:
    """Finds the average and its count."""
    if isinstance(state, list | tuple | Iterator):
        return Source(list(state))
    if not isinstance(state, Mapping):
        raise TypeError(
            f"load_average takes a state dict, not a {type(state).__name__}; pass an object's "
            "state_dict(), or torch.load() of a file"
        )
    state = {str(key): value for key, value in state.items()}
    keys = state.keys()
    if keys <= model.index.keys():  # the model may have a buffer with a library's name
        return Source(state)
    if "format_version" in keys:  # our own, of which the settings are not wanted
        step, _, shadows, _ = checkpoint.decode(state, schedule, {"schedule": schedule})
        checkpoint.check_count(state)
        return Source(shadows, step)
    if "shadow_params" in keys:  # diffusers' and torch-ema's
        return Source(
            state["shadow_params"], state.get("optimization_step", state.get("num_updates"))
        )
    if "n_averaged" in keys:  # torch's
        return Source(_below("module.", state), state["n_averaged"])
    if {"initted", "step"} <= keys:  # ema-pytorch's, which may hold the live model too
        return Source(_below("ema_model.", state), state["step"])
    if "state_dict_ema" in keys:  # what timm's training script saves
        return _recognise(state["state_dict_ema"], model, schedule)
    return Source(state)  # timm's too: it only adds a prefix


def _by_position(
    tensors: Sequence[Any], model: ModelTensors, tracked: Mapping[str, Tensor]
) -> dict[str, Any]:
    """A list follows `model.parameters()`: all of them, the trainable or the tracked ones."""
    every = [name for i, name in enumerate(model.names) if i not in model.buffers]
    sizes = {name: model.shape(model.index[name]) for name in every}
    trainable = [name for name in every if trains(model.declared(model.index[name]))]
    choices = every, trainable, [name for name in every if name in tracked]
    orders = [order for order in dict.fromkeys(map(tuple, choices)) if len(order) == len(tensors)]
    if not orders:
        raise ValueError(
            f"the source lists {len(tensors)} tensors, but the model has {len(every)} parameters, "
            f"of which {len(trainable)} train; pass dict(zip(names, tensors)) to name them"
        )
    shapes = [getattr(tensor, "shape", None) for tensor in tensors]
    fitting = [order for order in orders if shapes == [sizes[name] for name in order]]
    if len(fitting) > 1:
        raise ValueError(
            "the source's list fits both the trainable and the tracked parameters; "
            "pass dict(zip(names, tensors)) to name its tensors"
        )
    return dict(zip((fitting or orders)[0], tensors, strict=True))


def _by_name(tensors: Mapping[str, Any], model: ModelTensors) -> dict[str, Any]:
    """Under the model's names: without wrappers' keys, or a prefix that all of them share."""
    bare: dict[str, str | None] = {}
    for name in model.index:  # a submodule of the model may itself be called "module"
        plain = without_wrappers(name)
        for key in {plain, _ADAPTER_NAME.sub(r"\1\2", plain)}:
            bare[key] = None if key in bare else name

    def ours(key: str) -> str:
        return key if key in model.index else bare.get(without_wrappers(key)) or key

    depths = [list(tensors)]
    while len({key.partition(".")[0] for key in depths[-1]}) == 1 and all(
        "." in key for key in depths[-1]
    ):
        depths.append([key.partition(".")[2] for key in depths[-1]])
    namings = [list(map(ours, keys)) for keys in depths]
    names = max(namings, key=lambda names: len(model.index.keys() & names))
    named = dict(zip(names, tensors.values(), strict=True))
    if len(named) < len(names):
        twice = sorted({name for name in names if names.count(name) > 1})
        raise ValueError(f"the source has {listed(twice)} twice; pass only the average's tensors")
    return named


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(v, Tensor) for v in tree_leaves(value))


def _refuse_misfits(named: Mapping[str, Any], model: ModelTensors) -> None:
    """Also in what is not tracked, since a misfit there shows that this is another model's."""
    unknown = [name for name in named if name not in model.index]
    if unknown and isinstance(module := model.model, nn.Module):  # extra state, or quantizers'
        others = set(plain_names(module, module.state_dict()))
        unknown = [name for name in unknown if name not in others]
    if inner := [key for key in unknown if _is_state_dict(named[key])]:
        raise ValueError(
            f"the source holds other state dicts, under {listed(inner)}; pass the average's own "
            "state dict from among them"
        )
    if unknown:
        raise ValueError(
            f"the source has {listed(unknown)}, which the model lacks: it has "
            f"{listed(model.index)}. Pass the average's own state dict, with the model's names"
        )
    for name in filter(model.index.__contains__, named):
        place, tensor = model.index[name], named[name]
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name!r} in the source is a {type(tensor).__name__}, not a tensor")
        if place not in model.buffers and not is_packed(model.declared(place)):
            labels = f"{name!r} in the source", f"{name!r} in the model"
            check_shape(
                tensor.shape, model.shape(place), *labels, "; build the model that was averaged"
            )


def _has_moved(live: Tensor, saved: Tensor) -> bool:
    """Whether a frozen weight has an average that is not itself. All ranks give one answer."""
    if is_packed(live) or not (live.is_floating_point() or live.is_complex()):
        return False
    return saved.is_meta or not holds(whole(saved.detach()), whole(live.detach()))


def _shadows(named: Mapping[str, Any], average: Average, model: ModelTensors) -> dict[str, Tensor]:
    """A tensor for each name that is to be tracked."""
    tracked = average.wanted(model)
    places, waiting = average.filters.match(tracked, model, "the model")
    found = {model.index[name]: named[name] for name in named if name in model.index}
    places += [i for i in waiting if i in found and _has_moved(model.unpartitioned(i), found[i])]
    # Some libraries leave out the buffers, and some users the frozen parameters.
    spared = model.buffers if model.buffers.isdisjoint(found) else set()
    if any(trains(model.declared(i)) for i in found):
        spared = spared | {
            i for i in places if i not in model.buffers and not trains(model.declared(i))
        }
    missing = [i for i in places if i not in found and i not in spared]
    if missing or found.keys().isdisjoint(places):
        raise ValueError(
            f"the source lacks {listed([model.names[i] for i in missing or places])}, which the "
            "EMA tracks; add them to it, or leave them out of the EMA with exclude="
        )
    return {
        name: named.get(name, found[i] if i in found else model.unpartitioned(i)).detach()
        for i in places
        for name in model.names_of(i)  # a file may hold tied tensors under one name
    }


def _step(given: int | None, source: Source, average: Average) -> int:
    schedule = average.clock.timing.schedule
    if given is not None:
        return checked_count("step", given, 0)
    if source.updates is None and type(schedule) in (Constant, HalfLife):
        return average.clock.read()
    if source.updates is None:
        raise ValueError(
            f"the source holds no count of its updates, so {schedule!r} would start again, and a "
            "warm-up would overwrite the average; pass step=, the number of updates behind it"
        )
    count = source.updates.item() if isinstance(source.updates, Tensor) else source.updates
    step = checked_count("the source's count of updates", count, 0)
    if step > 1 and (weight := weight_at(schedule, step + 1)) > 0.5:
        warnings.warn(
            f"the source has had only {step} updates, after which {schedule!r} replaces "
            f"{weight:.0%} of the average at once; pass a larger step= to keep more of it",
            stacklevel=4,
        )
    return step


def as_checkpoint(
    state: Any, step: int | None, average: Average, model: ModelTensors, start: dict[str, Any]
) -> dict[str, Any]:
    """With the EMA's own settings, but for `start_after`: a loaded average has started."""
    timing = replace(average.clock.timing, start_after=0)
    source = _recognise(state, model, timing.schedule)
    if not source.tensors:
        raise ValueError("the source holds no averaged tensor; save it after its first update")
    if isinstance(source.tensors, Mapping):
        named = _by_name(source.tensors, model)
    else:
        named = _by_position(source.tensors, model, average.wanted(model))
    _refuse_misfits(named, model)
    shadows = _shadows(named, average, model)
    return checkpoint.encode(_step(step, source, average), timing, shadows, start, 0.0)
