"""An average of a replicated model, of which each rank keeps and updates one part."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from tadema_kernels.dtensor import is_dtensor
from tadema_kernels.rate import Rate

from .copying import whole
from .inventory import Inventory, Model
from .selection import Selection, require_same_names
from .shadows import Binding, Device, Shadows, check_saved, check_tracked_shape, shadow_dtype

_NOTHING = ""  # the name of an empty tensor, so that a rank without a part has a shadow too


class Piece(NamedTuple):
    """A range of one dimension of a tensor; with a `dim` of None, all of the tensor."""

    name: str
    rank: int
    dim: int | None
    start: int = 0
    length: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        if self.dim is None:
            return tensor
        return tensor.detach().narrow(self.dim, self.start, self.length)


def partition(shapes: Mapping[str, torch.Size], sizes: Sequence[int], ranks: int) -> list[Piece]:
    """Lays the tensors end to end and cuts them into equal runs of bytes.

    So a rank has a run of whole tensors, and its host work falls with their number. A cut goes
    through a logical dimension, which holds when the layout changes.
    """
    total, before, pieces = max(1, sum(sizes)), 0, []
    for (name, shape), size in zip(shapes.items(), sizes, strict=True):
        first, last = (min(at * ranks // total, ranks - 1) for at in (before, before + size - 1))
        if last <= first or shape.numel() == 1:
            pieces.append(Piece(name, first, None))
        else:
            # An outer dimension keeps the piece flat, if it cuts to a fiftieth of a rank's part.
            fine = (d for d, n in enumerate(shape) if 50 * ranks * size <= n * total and n > 1)
            dim = next(fine, shape.index(max(shape)))
            bounds = (total * rank / ranks - before for rank in range(first + 1, last + 1))
            cuts = [0, *(round(bound / size * shape[dim]) for bound in bounds), shape[dim]]
            for rank, start, stop in zip(range(first, last + 1), cuts, cuts[1:], strict=False):
                pieces += [Piece(name, rank, dim, start, stop - start)] * (stop > start)
        before += size
    return pieces


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.stride(), tensor.shape


class ShardedShadows:
    """Stands in for `Shadows`. Only `gathered` talks to the other ranks."""

    is_apart = True
    captured: Model | None = None

    def __init__(
        self,
        inventory: Inventory,
        selection: Selection,
        dtype: torch.dtype | None,
        backend: str | None,
        device: Device,
        group: Any,
    ) -> None:
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError("shard needs torch.distributed.init_process_group() first")
        self._group = None if group is True else group
        if group is not True and not isinstance(group, distributed.ProcessGroup):
            raise TypeError(f"shard must be a bool or a process group of this rank, not {group!r}")
        self._selection, self._dtype, self._backend, self._device = (
            selection,
            dtype,
            backend,
            device,
        )
        picked, _ = selection.first_choice(inventory)
        self._shapes = {inventory.entries[i].names[0]: inventory.tensors[i].shape for i in picked}
        sizes = [self._shadow_bytes(inventory, i) for i in picked]
        self._pieces = partition(self._shapes, sizes, distributed.get_world_size(self._group))
        rank = distributed.get_rank(self._group)
        self._mine = [piece for piece in self._pieces if piece.rank == rank]
        self._cut_from(inventory)
        self.part = Shadows(
            self._view, Selection(selection.buffers, None, False), dtype, backend, device
        )

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "captured": None}

    def _shadow_bytes(self, inventory: Inventory, i: int) -> int:
        tensor, entry = inventory.tensors[i], inventory.entries[i]
        if is_dtensor(tensor):
            raise ValueError(
                f"{entry.names[0]!r} is a DTensor, so its average is sharded as it is; "
                "leave `shard` out"
            )
        dtype = shadow_dtype(self._dtype, entry.is_buffer, tensor.dtype, tensor.dtype)
        return tensor.numel() * dtype.itemsize

    def _tracked(self, inventory: Inventory) -> dict[str, Tensor]:
        """The tracked tensors, under each of their names. Raises if they are no longer the same."""
        index = inventory.index
        known = {index[name] for name in self._shapes if name in index}
        chosen, self._waiting = self._selection.first_choice(inventory)
        self._waiting = [i for i in self._waiting if i not in known]
        extra = [inventory.entries[i].names[0] for i in chosen if i not in known]
        require_same_names("the model", [name for name in self._shapes if name not in index], extra)
        for name, shape in self._shapes.items():
            check_tracked_shape(name, shape, inventory.tensors[index[name]].shape)
        return {n: inventory.tensors[i] for i in sorted(known) for n in inventory.entries[i].names}

    def _cut_from(self, inventory: Inventory) -> None:
        live = self._tracked(inventory)
        parts = {piece.name: piece.of(live[piece.name]) for piece in self._mine}
        view = Inventory(parts or {_NOTHING: next(iter(live.values())).new_empty(0)})
        for entry in view.entries if parts else ():
            original = inventory.entries[inventory.index[entry.names[0]]]
            entry.is_buffer, entry.is_exact = original.is_buffer, original.is_exact
        self._inventory, self._view = inventory, view
        # A slice does not follow its tensor when that is cast or moved.
        self._sliced = [live[piece.name] for piece in self._mine if piece.dim is not None]
        self._places = list(map(_place, self._sliced))

    @property
    def first(self) -> Tensor:
        return self.part.first

    def check_capturable(self) -> None:
        self.part.check_capturable()

    def bind(self, inventory: Inventory, verify: bool = True) -> Binding:
        if (
            inventory is not self._inventory
            or list(map(_place, self._sliced)) != self._places
            or any(inventory.tensors[i].requires_grad for i in self._waiting)
        ):
            self._cut_from(inventory)
        return self.part.bind(self._view, verify=verify)

    def repeat(self, inventory: Inventory, rate: Rate) -> bool:
        return False  # `bind` must look at the slices

    def move(self, device: Device) -> None:
        self.part.move(device)
        self._device = device

    def gathered(self, inventory: Inventory) -> Shadows:
        """A whole copy of the average. Every rank of the group must ask."""
        self.bind(inventory)
        live = self._tracked(inventory)
        result = Shadows(inventory, self._selection, self._dtype, self._backend, self._device)
        result.bind(inventory, adopt=live)
        rank = distributed.get_rank(self._group)
        for piece in self._pieces:
            target = piece.of(result.by_name[piece.name])
            # On the model's device, which is one that the group's back end can send from.
            sent = torch.empty(target.shape, dtype=target.dtype, device=live[piece.name].device)
            if piece.rank == rank:
                sent.copy_(self.part.by_name[piece.name])
            if sent.numel():
                raw = sent.view(-1).view(torch.uint8)
                distributed.broadcast(raw, group=self._group, group_src=piece.rank)
            target.copy_(sent)
        return result

    def prepare_load(self, inventory: Inventory, saved: Mapping[str, Tensor]) -> Callable[[], None]:
        self.bind(inventory)
        load = check_saved(self._tracked(inventory), saved, self._backend)

        def commit() -> None:
            # All of them, since gathering a saved DTensor takes all ranks.
            for piece in self._pieces:
                source = piece.of(whole(saved[piece.name]))
                if piece.rank == distributed.get_rank(self._group):
                    load([self.part.by_name[piece.name]], [source], [piece.name])

        return commit
