"""Fits a checkpoint's tensors to an average, where the two may differ in what is frozen."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from torch import Tensor

from tadema_kernels import is_dtensor, whole

from .._core.average import Average
from .._core.memory import holds
from .._model.pairing import listed, pair_by_name
from .._model.selection import is_packed
from .._model.tensors import ModelTensors
from .checkpoint import check_count, has_start
from .copier import Copier
from .partitioned import parts_of


def _is_frozen_copy(live: Tensor, saved: Any) -> bool:
    """Whether a run that tracked everything saved only what the model has anyway."""
    if is_packed(live) or not live.is_floating_point():
        return True
    # Ranks must agree, and each sees only its shard.
    is_local = isinstance(saved, Tensor) and not (is_dtensor(live) or is_dtensor(saved))
    return is_local and holds(live, saved)


def prepare_load(
    average: Average, model: ModelTensors, state: Mapping[str, Any], copier: Copier
) -> Callable[[], None]:
    """Checks the checkpoint's tensors, and returns the function that loads them."""
    wanted, saved, filters = average.wanted(model), state["shadows"], average.filters
    if model.partitions:
        saved = parts_of(saved, model)
    if filters.left_out or filters.trainable_only:
        waiting = filters.match(wanted, model, "the model")[1]
        frozen = {name: model.tensor(i) for i in waiting for name in model.names_of(i)}
        # The saved run may have trained some that are frozen here, or the reverse.
        tracked_all = not (has_start(state) or filters.trainable_only or model.partitions)
        given = {name: tensor for name, tensor in frozen.items() if name in saved}
        dropped = {
            n for n, tensor in given.items() if tracked_all and _is_frozen_copy(tensor, saved[n])
        }
        thawed = filters.left_out.intersection(wanted).difference(saved)
        saved = {name: tensor for name, tensor in saved.items() if name not in dropped}
        saved |= {name: model.tensor(model.index[name]).detach() for name in thawed}
        wanted = wanted | {name: tensor for name, tensor in given.items() if name not in dropped}
    names = list(saved)
    pair_by_name(wanted, dict(zip(names, count())), names, "the checkpoint")
    load = copier.prepare(list(wanted.values()), [saved[name] for name in wanted], list(wanted))
    check_count(state)
    for tied in model.ties.values():
        first, *others = [saved[name] for name in tied if name in saved] or [None]
        if any(other is not first and not _is_same(first, other) for other in others):
            raise ValueError(
                f"the model ties {listed(tied)}, whose averages differ in the checkpoint; "
                "untie them, or give them one value there"
            )
    if wanted is average.shadows and not model.ties:
        return load

    def fit_and_load() -> None:
        """A shadow may be new, a piece, or shared by names. Each is written once."""
        now, sources = average.fit(model, adopt=wanted), average.sources(saved)
        copier.prepare(now.shadows, [sources[name] for name in now.names], now.names)()

    return fit_and_load


def _is_same(one: Any, other: Any) -> bool:
    return holds(whole(one), whole(other))
