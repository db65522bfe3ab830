"""Several averages of one model, updated in one pass over its weights."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from tadema_kernels.rate import MAX_SHADOWS

from . import checkpoint
from .driven import Driven, Owner
from .ema import EMA
from .interrupts import to_the_end
from .inventory import Model
from .joint import JointUpdate
from .schedules import Schedule


class EMAGroup(Driven):
    """One average for each decay or schedule. `group[i]` is an EMA, to evaluate, export or save.

    The options are those of `EMA`, less `target` and `sync_every`, which need a single average.
    """

    def __init__(self, model: Model, decays: Iterable[float | Schedule], **options: Any) -> None:
        if not isinstance(decays, Iterable):
            raise TypeError(f"decays must be a list of decays or schedules, not {decays!r}")
        decays = list(decays)
        if not 1 <= len(decays) <= MAX_SHADOWS:
            raise ValueError(f"a group has 1 to {MAX_SHADOWS} averages, not {len(decays)}")
        for name in ("target", "sync_every"):
            if options.get(name) is not None:
                raise ValueError(f"{name} needs a single average; use an EMA for it")
        first = EMA(model, decays[0], **options)
        members = [first, *(EMA(first._own.model, decay, **options) for decay in decays[1:])]
        for member in members:  # one inventory, so that the model is looked at once an update
            member._own = member._source = first._own
        self._backend = first._backend
        self._joint = JointUpdate(members, self._backend)
        self._claim_members()

    def _claim_members(self) -> None:
        for member in self:
            member._owner = Owner(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._claim_members()

    def __len__(self) -> int:
        return len(self._joint.members)

    def __getitem__(self, i: int) -> EMA:
        return self._joint.members[i]

    def __iter__(self) -> Iterator[EMA]:
        return iter(self._joint.members)

    def __repr__(self) -> str:
        return f"EMAGroup({[member.schedule for member in self]}, step={self.step})"

    @property
    def step(self) -> int:
        """The number of updates so far."""
        return self[0].step

    def _update(self, skip: Tensor | None, model: Model | None = None) -> None:
        self._joint.run(skip, model)

    def release(self) -> None:
        """Frees the group from its optimizer, and from CUDA graphs, which must not replay again."""
        super().release()
        for member in self:
            member.release()

    def reset(self) -> None:
        """Starts every average again from the model's present values."""
        for member in self:
            member._refuse_inside_applied("reset()")
        for member in self:
            member.reset()

    def state_dict(self) -> dict[str, Any]:
        """The members' checkpoints. Its tensors are theirs, and not copies."""
        return checkpoint.encode_group([member.state_dict() for member in self])

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores every member, or raises and changes none."""
        states = checkpoint.decode_group(state_dict, len(self))
        commits = list(map(EMA._prepare_load, self, states))

        def commit_all() -> None:
            for commit in commits:
                commit()

        to_the_end(commit_all)
