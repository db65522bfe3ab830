"""Keeps a model's live values safe while it holds the average."""

from contextlib import suppress

from torch import Tensor

from tadema_kernels.checks import check_tensor

from .copying import Copier, allocate_all, allocate_like
from .inventory import Inventory
from .selection import listed
from .shadows import Binding, Device, checked_device


class NotRestoredError(RuntimeError):
    """Tensors left the model inside `applied()`. `live_values` has them by name."""

    def __init__(self, live_values: dict[str, Tensor]) -> None:
        super().__init__(
            f"{listed(live_values)} left the model inside applied(), so what took their place "
            "holds the average; their live values are in this error's `live_values`. To change a "
            "model for export, copy_to() a copy of it"
        )
        self.live_values = live_values


class Backup:
    """Copies of the tracked tensors, and of every buffer, which a forward pass may change."""

    def __init__(self, binding: Binding, device: Device, backend: str | None) -> None:
        inventory: Inventory = binding.inventory
        entries, tensors, tracked = inventory.entries, inventory.tensors, set(binding.picked)
        others = [i for i, entry in enumerate(entries) if entry.is_buffer and i not in tracked]
        others = [i for i in others if _has_plain_values(tensors[i])]
        self._places = binding.picked + others
        self._live = binding.live + tuple(tensors[i] for i in others)
        self._names = binding.names + [entries[i].names[0] for i in others]
        self._inventory, self._backend = inventory, backend
        place = checked_device(device, "the live weights")
        self._values = allocate_all(self._live, device=place)
        Copier(backend, "the backup", "the model")(self._values, self._live, self._names)

    def restore(self) -> None:
        """Safe to repeat. A cast or move made in the meantime stays, and gets the live values."""
        now = self._inventory.current()
        copy = Copier(self._backend, "the model", "the backup")
        if now is self._inventory:
            with suppress(ValueError):  # a tensor was resized in place; nothing has been written
                copy(self._live, self._values, self._names)
                return now.forget_derived()
        writes: list[tuple[Tensor, Tensor, str]] = []
        homeless: dict[str, Tensor] = {}
        entries = map(self._inventory.entries.__getitem__, self._places)
        for entry, tensor, value in zip(entries, self._live, self._values, strict=True):
            present = [now.index[name] for name in entry.names if name in now.index]
            if not present:
                homeless.update(dict.fromkeys(entry.names, value))
                continue
            if tensor.shape != value.shape:  # resized in place
                tensor.data = allocate_like(value, device=tensor.device)
            writes.append((tensor, value, entry.names[0]))
            for i in present:
                if now.tensors[i] is tensor:
                    continue
                if _is_cast_of(now.tensors[i], tensor):
                    writes.append((now.tensors[i], value, entry.names[0]))
                else:
                    for owner, key in now.entries[i].slots:
                        owner[key] = tensor
        if writes:
            targets, values, names = zip(*writes, strict=True)
            copy(targets, values, names)
        now.forget_derived()
        if homeless:
            raise NotRestoredError(homeless)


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
