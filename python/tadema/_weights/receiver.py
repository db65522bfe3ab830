"""Writes the average into a model: a teacher at every update, or any model when asked."""

import sys
import weakref
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from tadema_kernels import COPY, Link, Rate, Table, is_dtensor, is_strided

from .._core.average import Average, name_label
from .._core.memory import address, holds, is_borrowed
from .._model.pairing import listed, pair_by_name
from .._model.tensors import ModelLink, ModelTensors
from .._torch import zero
from .copier import Copier


class _Built(NamedTuple):
    parts: tuple[Table]
    model: ModelTensors
    shadows: dict[int, Tensor]  # by place
    borrowed: set[int]  # the places that are not in the table
    token: object  # tells one build from another, and keeps no tensor alive


def _pair(average: Average, link: ModelLink, where: str, live: Any, spare_live: bool) -> _Built:
    model = link.current()
    places, left_out = average.selection.match(average.shadows, model, where)
    live = live and live.current()
    if live and average.selection.trainable_only:  # only the live model's may wait to be tracked
        unknown = [model.names[i] for i in left_out if model.names[i] not in live.index]
        pair_by_name(
            (), {}, [n for n in unknown if model.tensor(model.index[n]).requires_grad], where
        )
    shadows = {model.index[name]: shadow for name, shadow in average.shadows.items()}
    for place, names in model.ties.items():
        tied = [name for name in names if name in average.shadows]
        if any(average.shadows[name] is not shadows[place] for name in tied):
            raise ValueError(
                f"{where} ties {listed(tied)}, whose averages differ; untie them there"
            )
    if spare_live:
        shared = {address(live.tensor(live.index[n])) for n in average.shadows if n in live.index}
        shadows = {i: shadows[i] for i in places if address(model.tensor(i)) not in shared}
        if not shadows:
            raise ValueError(
                f"{where} has no tensor of its own: all are the live model's; pass a deep copy"
            )
    # Memory that torch does not own may be mapped read-only, so it is written only if it differs.
    borrowed = set() if spare_live else {i for i in shadows if is_borrowed(model.tensor(i))}
    borrowed = {i for i in borrowed if model.tensor(i).shape == shadows[i].shape}
    own = [i for i in shadows if i not in borrowed]
    label = partial(name_label, [model.names[i] for i in own], where, "the average")
    cells, sources = tuple([model.cells[i] for i in own]), tuple([shadows[i] for i in own])
    guards = [model.guard, live.guard] if spare_live else [model.guard]
    options: Any = {"backend": average.backend, "guards": guards, "copying": True}
    return _Built((Table([cells], sources, label, **options),), model, shadows, borrowed, object())


class Receiver(Link[_Built]):
    """Pairs a model with the shadows by name. `live` is the averaged model, if this is another.

    With `spare_live`, tensors that the two share are left alone.
    """

    def __init__(
        self,
        average: Average,
        model: Any,
        where: str,
        live: ModelLink | None = None,
        spare_live: bool = False,
    ) -> None:
        super().__init__(partial(_pair, weakref.proxy(average), model, where, live, spare_live))
        self.model: ModelLink = model
        self._unlinked: weakref.WeakSet[Any] | None = None
        average.links.add(self)

    def write(self, rate: Rate = COPY) -> None:
        """Call `current` first, which raises if it cannot be done."""
        built: _Built = self.built
        built.parts[0].launch(rate)
        for place in built.borrowed:
            if not holds(tensor := built.model.tensor(place), shadow := built.shadows[place]):
                Table([(tensor,)], (shadow,), copying=True).launch(rate)
        built.model.forget_derived()

    def write_masters(self, rate: Rate = COPY, repeats: bool = False) -> None:
        """Makes a write outlast DeepSpeed's next step. If it `repeats`, one search serves all."""
        model, shadows = self.built.model, self.built.shadows
        if "deepspeed" not in sys.modules:
            return
        for place, partition in model.partitions.items():
            if place in shadows:
                partition.set_master(shadows[place])
        tensors, values = list(map(model.tensor, shadows)), list(shadows.values())
        if self._unlinked is None or not repeats:
            self._unlinked = weakref.WeakSet(zero.unlinked_optimizers(tensors))
        for i, start, master in zero.masters_of(tensors, self._unlinked):
            source = values[i].flatten()[start : start + master.numel()].view(master.shape)
            Table([(master,)], (source,), copying=True).launch(rate)


def _is_plain(tensor: Tensor) -> bool:
    """Packed weights mean nothing without the state that is kept beside them."""
    is_ordinary = type(tensor) in (Tensor, nn.Parameter) or is_dtensor(tensor)
    return is_ordinary and is_strided(tensor) and not tensor.is_meta


def _lacks(tensor: Tensor, source: Tensor) -> bool:
    """Whether it can take the values of `source`, and may not have them yet."""
    if not (_is_plain(tensor) and _is_plain(source) and tensor.shape == source.shape):
        return False
    are_real = tensor.is_floating_point() and source.is_floating_point()
    if not (are_real or tensor.dtype == source.dtype) or address(tensor) == address(source):
        return False
    return is_dtensor(source) or not (is_borrowed(tensor.detach()) and holds(tensor, source))


def copy_frozen(average: Average, live: ModelTensors, other: ModelTensors) -> None:
    """A weight that has never trained is its own average, so another model must have it too."""
    writes = [
        (tensor, source, name)
        for place in average.selection.match(average.shadows, live, "the model")[1]
        for name in filter(other.index.__contains__, live.names_of(place))
        if _lacks(tensor := other.tensor(other.index[name]), source := live.tensor(place))
    ]
    if writes:
        columns: Any = zip(*writes, strict=True)
        Copier(average.backend, "the destination", "the model").prepare(*columns)()
