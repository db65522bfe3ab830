"""An average of a replicated model, of which each rank keeps and updates one part."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

from tadema_kernels import Guard, check_shape, is_dtensor, whole

from .._model.selection import Selection
from .._model.tensors import ModelTensors
from .average import Average, Pairs, guard_frozen, joins, shadow_dtype
from .partitions import refuse_under_zero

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


def _any_moved(tensors: list[Tensor], places: list[tuple[Any, ...]]) -> bool:
    return list(map(_place, tensors)) != places


class ShardedAverage(Average):
    """Its shadows are this rank's pieces. Only `whole` and `sources` talk to the other ranks."""

    is_whole = False

    def __init__(self, group: Any, *arguments: Any) -> None:
        if group is not True and not isinstance(group, distributed.ProcessGroup):
            raise TypeError(f"shard must be a bool or a process group of this rank, not {group!r}")
        super().__init__(*arguments)
        self.group = None if group is True else group
        # Its own selection is for the pieces, all of which are tracked.
        self._filters, self.selection = (
            self.selection,
            Selection(self.selection.buffers, None, False),
        )
        self.shapes: dict[str, torch.Size] = {}
        self.pieces: list[Piece] = []
        self.rank = 0

    @property
    def filters(self) -> Selection:
        return self._filters

    def afresh(self) -> Average:
        fresh: Any = super().afresh()
        fresh.shapes, fresh.pieces, fresh._filters = {}, [], copy.copy(self._filters)
        return fresh  # type: ignore[no-any-return]

    def _share_out(self, model: ModelTensors, places: list[int]) -> None:
        """Gives each rank its part of these tensors."""
        if not (distributed.is_available() and distributed.is_initialized()):
            raise RuntimeError("shard needs torch.distributed.init_process_group() first")
        shapes, sizes = {}, []
        for i in places:
            name, tensor = model.names[i], model.tensor(i)
            if is_dtensor(tensor):
                raise ValueError(
                    f"{name!r} is a DTensor, so its average is sharded as it is; leave `shard` out"
                )
            dtype = shadow_dtype(self.dtype, i in model.buffers, tensor.dtype, tensor.dtype)
            shapes[name] = tensor.shape
            sizes.append(tensor.numel() * dtype.itemsize)
        self.pieces = self.pieces + partition(shapes, sizes, distributed.get_world_size(self.group))
        self.shapes, self.rank = self.shapes | shapes, distributed.get_rank(self.group)

    def _check_rank(self) -> None:
        """A pickled EMA holds the part of the rank that pickled it."""
        if not distributed.is_initialized():  # it can still update that part
            return
        rank, ranks = distributed.get_rank(self.group), distributed.get_world_size(self.group)
        if rank != self.rank or self.pieces[-1].rank >= ranks:
            raise RuntimeError(
                f"this EMA holds only rank {self.rank}'s part of an average, and is now on rank "
                f"{rank} of {ranks}; save ema.state_dict(), which loads on any rank"
            )

    def fit(self, model: ModelTensors, adopt: Collection[str] = ()) -> Pairs:
        if model.partitions:
            refuse_under_zero("shard", "leave it out, as each rank keeps its own part anyway")
        if not self.pieces:
            self._share_out(model, self.filters.first_choice(model, adopt)[0])
        self._check_rank()
        _, waiting = self.filters.match(self.shapes, model, "the model")
        if thawed := [i for i in waiting if joins(model, i, adopt)]:
            self._share_out(model, thawed)
            waiting = sorted(set(waiting).difference(thawed))
        live = {name: model.tensor(model.index[name]) for name in self.shapes}
        for name, shape in self.shapes.items():
            labels = f"{name!r} in the average", f"{name!r} in the model"
            check_shape(shape, live[name].shape, *labels)
        mine = [piece for piece in self.pieces if piece.rank == self.rank]
        parts = {piece.name: piece.of(live[piece.name]) for piece in mine}
        if not parts or _NOTHING in self.shadows:
            parts[_NOTHING] = next(iter(live.values())).new_empty(0)
        view = ModelTensors(parts)
        view.model, self.selection.left_out = model.model, set(parts)  # so that new pieces join
        for i, piece in enumerate(mine):
            place = model.index[piece.name]
            view.buffers |= {i} if place in model.buffers else set()
            view.exact |= {i} if place in model.exact else set()
            view.cells[i] = model.cells[place] if piece.dim is None else view.cells[i]
        # A slice does not follow its tensor when that is cast, moved or rebound.
        cut = [model.index[piece.name] for piece in mine if piece.dim is not None]
        sliced = list(map(model.tensor, cut))
        owners = [model.cells[i][0] for i in cut if i in model.buffers]
        slices = Guard(owners, [], [partial(_any_moved, sliced, list(map(_place, sliced)))])
        return super().fit(view, parts)._replace(guards=[*guard_frozen(model, waiting), slices])

    def whole(self, model: ModelTensors) -> Average:
        """A temporary copy of all of the average. Every rank of the group must ask."""
        result = Average(self.clock, self.filters, self.dtype, self.backend, self.device)
        places = [model.index[name] for name in self.shapes]
        made = result._allocate(model, places, list(map(model.tensor, places)))
        result.shadows = {
            n: s for i, s in zip(places, made, strict=True) for n in model.names_of(i)
        }
        for piece in self.pieces:
            target = piece.of(result.shadows[piece.name])
            # On the model's device, which is one that the group's back end can send from.
            device = model.tensor(model.index[piece.name]).device
            sent = torch.empty(target.shape, dtype=target.dtype, device=device)
            if piece.rank == self.rank:
                sent.copy_(self.shadows[piece.name])
            if sent.numel():
                raw = sent.view(-1).view(torch.uint8)
                distributed.broadcast(raw, group=self.group, group_src=piece.rank)
            target.copy_(sent)
        return result

    def wanted(self, model: ModelTensors) -> dict[str, Tensor]:
        places = map(model.index.__getitem__, self.shapes)
        return {name: model.tensor(i) for i in places for name in model.names_of(i)}

    def sources(self, saved: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        # All of them are visited, since gathering a saved DTensor takes all ranks.
        found = ((piece, piece.of(whole(saved[piece.name]))) for piece in self.pieces)
        return self.shadows | {piece.name: part for piece, part in found if piece.rank == self.rank}
