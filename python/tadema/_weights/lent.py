"""What a user gets of an average: `EMA.shadows`, and the dicts in a checkpoint.

torch.distributed.checkpoint loads in place, before the EMA can check anything, and only the keys
that it is given. So when it reads one of these dicts, the dict takes the saved keys, with new
tensors to load into. `load_state_dict` then sees the checkpoint as it was saved.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import is_dtensor

from .._core.average import Average
from .._model.tensors import ModelLink
from .._torch.callers import entries_to_load
from .._torch.modules import walk_as_dict


class ShadowsView(Mapping[str, Tensor]):
    """Stays true when shadows are laid out anew."""

    def __init__(self, average: Average) -> None:
        self._average = average

    def __getitem__(self, name: str) -> Tensor:
        return self._average.lend()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._average.lend())

    def __len__(self) -> int:
        return len(self._average.shadows)

    def __repr__(self) -> str:
        return repr(self._average.lend())


class CheckpointDict(dict[str, Any]):
    _fitted_to: Any = None  # one load reads the dict several times

    def items(self) -> Any:
        metadata, saved = entries_to_load(self)
        if saved and metadata is not self._fitted_to:
            places = {key: self._place_for(key, entry) for key, entry in saved.items()}
            self.clear()
            self.update(places)
            self._fitted_to = metadata
        return super().items()

    def _place_for(self, key: str, entry: Any) -> Any:
        return None

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(super().items())  # `weights_only` can read this


class CheckpointShadows(CheckpointDict):
    _model: Any = None
    _clock: Any = None
    _step = 0
    _versions: Mapping[str, tuple[weakref.ref[Tensor], int]] = {}

    @classmethod
    def of(cls, average: Average, model: ModelLink, shadows: Mapping[str, Tensor]) -> Any:
        lent = cls(shadows)
        lent._model, lent._clock = weakref.ref(model), weakref.ref(average.clock)
        lent._step = average.clock.read()
        lent._versions = {name: (weakref.ref(t), t._version) for name, t in shadows.items()}
        return lent

    def _place_for(self, key: str, entry: Any) -> Any:
        if not hasattr(entry, "size"):  # not a tensor, which the load refuses
            return None
        like: Any = self.get(key)
        link = self._model and self._model()
        if like is None and link is not None and key in link.current().index:
            like = link.built.tensor(link.built.index[key])
        if is_dtensor(like) and like.shape == entry.size:
            return torch.empty_like(like, dtype=entry.properties.dtype)
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")

    def refuse_if_outdated(self) -> None:
        """The tensors would be those of one step, and the count that of another."""
        clock = self._clock and self._clock()
        if clock is None or clock.read() == self._step:
            return
        for name, (own, version) in self._versions.items():
            if name in self and self[name] is own() and self[name]._version != version:
                raise ValueError(
                    f"this state dict is of step {self._step}, but it holds the EMA's own tensors, "
                    "which have been updated since; keep copy.deepcopy(ema.state_dict())"
                )


walk_as_dict(CheckpointDict)
walk_as_dict(CheckpointShadows)
