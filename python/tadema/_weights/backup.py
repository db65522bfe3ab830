"""Keeps a model's live values safe while it holds the average."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import compress
from operator import is_
from typing import Any

import torch
from torch import Tensor

from tadema_kernels import check_pair, check_tensor, is_dtensor, tensors_in

from .._core.average import Pairs
from .._core.memory import address, allocate, holds, is_borrowed
from .._model.pairing import listed
from .._model.tensors import ModelLink, ModelTensors
from .copier import Cloner, Copier


class NotRestoredError(RuntimeError):
    """Tensors left the model inside `applied()`. `live_values` has them by name."""

    def __init__(self, live_values: dict[str, Tensor]) -> None:
        super().__init__(
            f"{listed(live_values)} left the model inside applied(), so what took their place "
            "holds the average; their live values are in this error's `live_values`. To change a "
            "model for export, copy_to() a copy of it"
        )
        self.live_values = live_values


def _passes(check: Callable[..., None], *arguments: Any) -> bool:
    try:
        check(*arguments)
    except (TypeError, ValueError):
        return False
    return True


def _can_take(tensor: Any, value: Tensor) -> bool:
    return _passes(check_pair, tensor, value, "", "", True, False)


class Backup:
    """Copies of the tracked tensors, and of the other buffers, which a forward pass may change."""

    def __init__(
        self,
        link: ModelLink,
        pairs: Pairs,
        borrowed: set[int],
        device: torch.device | None,
        copiers: tuple[Cloner, Copier],
    ) -> None:
        model = pairs.model
        others = sorted(model.buffers.difference(pairs.places, pairs.waiting))
        others = [i for i in others if _passes(check_tensor, model.tensor(i), "")]
        self._places = pairs.places + others
        self._borrowed = borrowed.union(i for i in others if is_borrowed(model.tensor(i)))
        self._cells = list(map(model.cells.__getitem__, self._places))
        self._names = list(map(model.names.__getitem__, self._places))
        self._link, self._pairs, self._device, self._copiers = link, pairs, device, copiers
        self.live = tensors_in(self._cells)

    def take(self) -> None:
        self._values = self._copiers[0].clone(self.live, self._names, self._device)
        self._addresses = list(map(Tensor.data_ptr, self.live))
        self._flags = [(owner, key, owner.get(key)) for owner, key in self._pairs.model.flags]

    def restore(self) -> None:
        """A cast or move made in the meantime stays, and gets the live values."""
        self._restore_flags()
        now = self._link.current()
        homeless: dict[str, Tensor] = {}
        write = self._prepare_in_place() if now is self._pairs.model else None
        if write is None:
            found, homeless = self._find_homes(now)
            columns: Any = list(zip(*found, strict=True)) or [(), (), ()]
            write = self._copiers[1].prepare(*columns)
        write()
        now.forget_derived()
        if homeless:
            raise NotRestoredError({name: value.clone() for name, value in homeless.items()})
        self._copiers[0].take_back(self._values, self._device)

    def _prepare_in_place(self) -> Callable[[], None] | None:
        """None if a tensor has been replaced, moved, resized or freed."""
        columns: Any = self.live, self._values, self._names
        with suppress(RuntimeError, TypeError, ValueError):
            is_same = all(map(is_, tensors_in(self._cells), self.live))
            if is_same and list(map(Tensor.data_ptr, self.live)) == self._addresses:
                if self._borrowed:
                    due = list(map(self._needs_writing, self._places, self.live, self._values))
                    columns = [list(compress(column, due)) for column in columns]
                return self._copiers[1].prepare(*columns)
        return None

    def _needs_writing(self, place: int, tensor: Tensor, value: Tensor) -> bool:
        return place not in self._borrowed or not holds(tensor, value)

    def _restore_flags(self) -> None:
        """A module that rewrites its weights for evaluation notes that in a flag, to undo it later.

        The live weights were never rewritten, so the flag must go back with them.
        """
        flipped = [
            (owner, key, old) for owner, key, old in self._flags if owner.get(key) is not old
        ]
        model, pairs = self._pairs.model, self._pairs
        for module, prefix in zip(model.modules, model.prefixes, strict=True) if flipped else ():
            own = [(key, old) for owner, key, old in flipped if owner is vars(module)]
            if own and any(
                name.startswith(prefix) and place not in model.buffers and not holds(tensor, shadow)
                for name, place, tensor, shadow in zip(
                    pairs.names, pairs.places, self.live, pairs.shadows, strict=False
                )
            ):
                vars(module).update(own)

    def _find_homes(
        self, now: ModelTensors
    ) -> tuple[list[tuple[Tensor, Tensor, str]], dict[str, Tensor]]:
        """Puts replaced tensors back. Returns the writes to make, and the values with no place."""
        writes, homeless = [], {}
        sharers = Counter(map(address, self.live))
        for place, tensor, value, old_address in zip(
            self._places, self.live, self._values, self._addresses, strict=True
        ):
            names = self._pairs.model.names_of(place)
            slots = [now.slots[name] for name in names if name in now.slots]
            partition = now.partitions.get(now.index.get(names[0], -1))
            if partition is not None and tensor is partition.parameter:  # ZeRO-3 began in the block
                tensor, value = partition.part, partition.cut(value)
            # It may have been resized, freed, made integers, or tied to another through `.data`.
            is_tied = sharers[address(tensor)] > 1 and address(tensor) != old_address
            if (is_tied and not is_dtensor(tensor)) or not _can_take(tensor, value):
                with suppress(RuntimeError):
                    tensor.data = allocate([value], None, tensor.device)[0]
            if not (slots and _can_take(tensor, value)):
                homeless.update(dict.fromkeys(names, value))
                continue
            if self._needs_writing(place, tensor, value):
                writes.append((tensor, value, names[0]))
            for owner, key in slots:
                occupant = owner[key]
                is_cast = (occupant.dtype, occupant.device) != (tensor.dtype, tensor.device)
                is_new = occupant is not tensor and not any(
                    occupant is t for t in self.live * is_cast
                )
                if is_new and is_cast and _can_take(occupant, value):
                    writes.append((occupant, value, names[0]))
                elif occupant is not tensor:
                    owner[key] = tensor
        return writes, homeless
