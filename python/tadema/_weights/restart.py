"""Starting an average again, also on a model whose names or shapes have changed."""

from torch import Tensor

from tadema_kernels import tensors_in

from .._core.average import Average, refuse_under_graph
from .._model.tensors import ModelLink
from .copier import Copier
from .interrupts import Action
from .target import Target


def _is_like(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.is_floating_point() == other.is_floating_point()


def restart_at(average: Average, step: int, skipped: float | None) -> None:
    """After the shadows have been overwritten."""
    if average.target is not None:
        average.target.restart(average)
    average.clock.set(step, skipped)


def prepare_restart(average: Average, model: ModelLink, keep: bool) -> Action:
    """Builds a new average beside the old one, which the action then replaces."""
    fresh, now = average.afresh(), model.current()
    if average.clock.captured is not None:
        refuse_under_graph("starting again on a changed model")
    if keep and not average.is_whole:
        raise ValueError(
            "with shard, a changed model is split anew, so no average can be kept; "
            "call reset() without keep"
        )
    old = average.shadows if keep else {}
    pairs = fresh.fit(now, adopt=old)
    sources = [
        old[name] if name in old and _is_like(old[name], shadow) else tensor
        for name, shadow, tensor in zip(
            pairs.names, pairs.shadows, tensors_in(pairs.cells), strict=True
        )
    ]
    copier = Copier(fresh.backend, "the average", "the model")
    copier.prepare(pairs.shadows, sources, pairs.names)()
    if average.target is not None:
        Target(fresh, average.target.model.model, model).current()

    def commit() -> None:
        average.unlink()
        vars(average).update(vars(fresh), links=average.links, source=None)
        restart_at(average, *((average.clock.read(), None) if keep else (0, 0.0)))

    return commit
