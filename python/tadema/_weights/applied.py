"""Keeps a model's live values safe while it holds the average."""

from operator import attrgetter, is_

import torch
from torch import Tensor

from tadema_kernels import check_tensor, tensors_in

from .._core.memory import allocate
from .._model.pairing import listed
from .._model.tensors import ModelLink, ModelTensors
from .copier import Copier

_shape = attrgetter("shape")


class NotRestoredError(RuntimeError):
    """Tensors left the model inside `applied()`. `live_values` has them by name."""

    def __init__(self, live_values: dict[str, Tensor]) -> None:
        super().__init__(
            f"{listed(live_values)} left the model inside applied(), so what took their place "
            "holds the average; their live values are in this error's `live_values`. To change a "
            "model for export, copy_to() a copy of it"
        )
        self.live_values = live_values


def _has_plain_values(tensor: Tensor) -> bool:
    try:
        check_tensor(tensor, "")
    except (TypeError, ValueError):
        return False
    return True


def _is_cast_of(occupant: Tensor, tensor: Tensor) -> bool:
    return (
        not occupant.is_meta
        and occupant.shape == tensor.shape
        and occupant.is_floating_point() == tensor.is_floating_point()
        and (occupant.dtype, occupant.device) != (tensor.dtype, tensor.device)
    )


class Backup:
    """Copies of the tracked tensors, and of every buffer, which a forward pass may change."""

    def __init__(
        self,
        link: ModelLink,
        model: ModelTensors,
        tracked: list[int],
        device: torch.device | None,
        copiers: tuple[Copier, Copier],
    ) -> None:
        others = sorted(model.buffers.difference(tracked))
        self._places = tracked + [i for i in others if _has_plain_values(model.tensor(i))]
        self._cells = list(map(model.cells.__getitem__, self._places))
        self._names = list(map(model.names.__getitem__, self._places))
        self._link, self._model, self._restorer = link, model, copiers[1]
        self._live = tensors_in(self._cells)
        self._values = allocate(self._live, None, device)
        copiers[0].prepare(self._values, self._live, self._names)()

    def restore(self) -> None:
        """A cast or move made in the meantime stays, and gets the live values."""
        now = self._link.current()
        homeless: dict[str, Tensor] = {}
        writes = self._live, self._values, self._names
        if not (
            now is self._model
            and all(map(is_, tensors_in(self._cells), self._live))
            and list(map(_shape, self._live)) == list(map(_shape, self._values))
        ):
            found, homeless = self._find_homes(now)
            writes = tuple(map(list, zip(*found, strict=True))) or ([], [], [])  # type: ignore[assignment]
        self._restorer.prepare(*writes)()
        now.forget_derived()
        if homeless:
            raise NotRestoredError(homeless)

    def _find_homes(
        self, now: ModelTensors
    ) -> tuple[list[tuple[Tensor, Tensor, str]], dict[str, Tensor]]:
        """Puts replaced tensors back. Returns the writes to make, and the values with no place."""
        writes, homeless = [], {}
        for place, tensor, value in zip(self._places, self._live, self._values, strict=True):
            names = self._model.names_of(place)
            slots = [now.slots[name] for name in names if name in now.slots]
            if not slots:
                homeless.update(dict.fromkeys(names, value))
                continue
            if tensor.shape != value.shape:  # resized in place
                tensor.data = allocate([value], None, tensor.device)[0]
            writes.append((tensor, value, names[0]))
            for owner, key in slots:
                if _is_cast_of(owner[key], tensor):
                    writes.append((owner[key], value, names[0]))
                elif owner[key] is not tensor:
                    owner[key] = tensor
        return writes, homeless
