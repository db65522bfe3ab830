"""Writes the average into a model: a teacher at every update, or any model for `copy_to`."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from tadema_kernels.dtensor import is_dtensor, local
from tadema_kernels.rate import COPY

from .copying import Copier, fits
from .inventory import Inventory, Model
from .selection import listed, require_same_names
from .shadows import Binding, Shadows

Pairs = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[str]]  # targets, shadows and names


def _are_twins(one: Inventory, other: Inventory) -> bool:
    """Whether they have the same names and ties, in the same places."""
    kinds = [[entry.is_buffer for entry in inventory.entries] for inventory in (one, other)]
    return one.index == other.index and kinds[0] == kinds[1]


def _address(tensor: Tensor) -> int:
    """Where this rank has no element of a tensor, that is no address to go by."""
    return int(local(tensor).data_ptr()) if local(tensor).numel() else id(tensor)


class Receiver:
    """Pairs a model's tensors with the shadows by name, again whenever either side changes.

    With `spare_live`, tensors that it shares with the live model are left alone.
    """

    def __init__(self, model: Model, where: str, backend: str | None, spare_live: bool) -> None:
        self._inventory = Inventory(model)
        self._where = where
        self._spare_live = spare_live
        self._copy = Copier(backend, where)
        self._paired_with: tuple[Inventory, tuple[Tensor, ...]] | None = None
        self._lists: Pairs = ([], [], [])

    def _pair(self, shadows: Shadows, binding: Binding) -> Pairs:
        inventory, live = self._inventory, binding.inventory
        if not self._spare_live and _are_twins(inventory, live):
            return [inventory.tensors[i] for i in binding.picked], binding.shadows, binding.names
        picked, _ = shadows.match(inventory, self._where)
        # `match` takes any trainable tensor as newly unfrozen, which only the live model's can be.
        names = {i: inventory.entries[i].names[0] for i in picked}
        require_same_names(self._where, [], [n for n in names.values() if n not in live.index])
        for i in picked:
            tied = [name for name in inventory.entries[i].names if name in shadows.by_name]
            if len({id(shadows.by_name[name]) for name in tied}) > 1:
                raise ValueError(f"{self._where} ties {listed(tied)}, whose averages differ")
        shared = {_address(t) for t in binding.live} if self._spare_live else set()
        pairs = {
            i: shadow
            for i in picked
            if (shadow := shadows.of(inventory.entries[i])) is not None
            and not (shared and _address(inventory.tensors[i]) in shared)
        }
        if not pairs:
            raise ValueError(f"{self._where} has no tensor of its own: all are the live model's")
        targets = [inventory.tensors[i] for i in pairs]
        return targets, list(pairs.values()), [names[i] for i in pairs]

    def prepare(self, shadows: Shadows, binding: Binding) -> Callable[[], None]:
        """Checks the pairs, and returns the function that writes them."""
        self._inventory = self._inventory.current()
        known = self._paired_with
        if known is None or known[0] is not self._inventory or known[1] is not binding.shadows:
            self._lists = self._pair(shadows, binding)
            self._paired_with = (self._inventory, binding.shadows)
        copy = self._copy.prepare(*self._lists)

        def write() -> None:
            copy(COPY)
            self._inventory.forget_derived()

        return write

    def start(self, shadows: Shadows, live: Inventory) -> None:
        """Makes a target hold the average, and the average live in it where it can."""
        self.prepare(shadows, shadows.bind(live))()
        self._receive_frozen(shadows.bind(live))
        shadows.replace(self._homes())
        self.prepare(shadows, shadows.bind(live))  # pairs them anew, which frees the private ones

    def _receive_frozen(self, binding: Binding) -> None:
        """Copies the parameters that `trainable_only` leaves out, which are their own average."""
        live, own = binding.inventory, self._inventory
        frozen = {name: live.tensors[i] for i in binding.waiting for name in live.entries[i].names}
        names = [name for name in frozen if name in own.index]
        self._copy([own.tensors[own.index[n]] for n in names], [frozen[n] for n in names], names)

    def _homes(self) -> dict[int, Tensor]:
        """By a shadow's id, the parameter that can take its place, to save a copy and memory.

        Should one be cast or replaced later, the alias keeps the average, and is copied from.
        Buffers stay private, since a forward pass in training mode overwrites them.
        """
        return {
            id(shadow): target.detach()
            for target, shadow in zip(*self._lists[:2], strict=True)
            if (type(target) is nn.Parameter or is_dtensor(target))
            and not target.is_inference()
            and fits(target, shadow, shadow.dtype, shadow.device)
        }
