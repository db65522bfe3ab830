"""An EMA pickles as its model, its options and its checkpoint, and so with no private class."""

from typing import TYPE_CHECKING, Any

from .._core.engine import refuse_inside_applied
from .._core.healing import heal_before_reading
from .._core.partitions import refuse_under_zero
from .._core.sharded import Piece
from ..schedules import is_built_in
from . import checkpoint

if TYPE_CHECKING:
    from ..ema import EMA


def state_of(ema: "EMA") -> dict[str, Any]:
    average: Any = ema._average
    refuse_inside_applied(average, ema._model, "pickling or copying the EMA")
    if average.partitions:
        refuse_under_zero("pickling or copying the EMA", "save ema.state_dict()")
    options = {"dtype": average.dtype, "backend": average.backend, "device": average.device}
    options |= {
        **average.filters.options(),
        "background": average.wants_background,
        "target": average.target and average.target.model.model,
    }
    options["shard"] = not average.is_whole and (average.group or True)
    state: dict[str, Any] = {"model": ema._model.model, "options": options}
    heal_before_reading(average)
    state["checkpoint"] = ema._encode(average.lend(), None)
    state["callable"] = None if is_built_in(ema.schedule) else ema.schedule
    state |= {"given": ema._given, "start": ema._start, "frozen": average.filters.left_out}
    state["attributes"] = ema._attributes()
    if not average.is_whole:  # the checkpoint then has this rank's pieces alone
        state["part"] = average.rank, average.shapes, list(map(tuple, average.pieces))
    return state


def restore(ema: "EMA", state: dict[str, Any]) -> None:
    step, timing, shadows, start = checkpoint.decode(state["checkpoint"], state["callable"])
    ema._assemble(state["model"], timing, **state["options"])
    average: Any = ema._average
    average.shadows = dict(shadows)
    ema._clock.set(step, checkpoint.skipped_weight(state["checkpoint"], timing.schedule))
    ema._given, ema._start = state.get("given", {}), state.get("start", start)
    average.filters.left_out = set(state.get("frozen", ()))
    vars(ema).update(state["attributes"])
    if "part" in state:
        average.rank, average.shapes, pieces = state["part"]
        average.pieces = list(map(Piece._make, pieces))
