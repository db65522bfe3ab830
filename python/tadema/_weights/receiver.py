"""Writes the average into a model: a teacher at every update, or any model when asked."""

import weakref
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from tadema_kernels import COPY, Link, Rate, Table, is_dtensor, local, tensors_in

from .._core.average import Average, Pairs, name_label
from .._core.memory import fits
from .._model.pairing import listed, pair_by_name
from .._model.tensors import ModelLink, ModelTensors


class _Built(NamedTuple):
    parts: tuple[Table]
    model: ModelTensors
    shadows: dict[int, Tensor]  # by place


def _address(tensor: Tensor) -> int:
    """Where this rank has no element of a tensor, that is no address to go by."""
    return int(local(tensor).data_ptr()) if local(tensor).numel() else id(tensor)


def _pair(average: Average, link: ModelLink, where: str, live: Any, spare_live: bool) -> _Built:
    model = link.current()
    places, left_out = average.selection.match(average.shadows, model, where)
    if live is not None:  # only the live model's parameters may still be waiting to be tracked
        live = live.current()
        unknown = [model.names[i] for i in left_out if model.names[i] not in live.index]
        pair_by_name(
            (), {}, [n for n in unknown if model.tensor(model.index[n]).requires_grad], where
        )
    shadows = {model.index[name]: shadow for name, shadow in average.shadows.items()}
    for place, names in model.ties.items():
        tied = [name for name in names if name in average.shadows]
        if any(average.shadows[name] is not shadows[place] for name in tied):
            raise ValueError(f"{where} ties {listed(tied)}, whose averages differ")
    if spare_live:
        shared = {_address(live.tensor(live.index[n])) for n in average.shadows if n in live.index}
        shadows = {i: shadows[i] for i in places if _address(model.tensor(i)) not in shared}
        if not shadows:
            raise ValueError(f"{where} has no tensor of its own: all are the live model's")
    label = partial(name_label, [model.names[i] for i in shadows], where, "the average")
    cells, sources = tuple([model.cells[i] for i in shadows]), tuple(shadows.values())
    options: Any = {"backend": average.backend, "guards": [model.guard], "copying": True}
    return _Built((Table([cells], sources, label, **options),), model, shadows)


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
        average.links.add(self)

    def write(self, rate: Rate = COPY) -> None:
        """Call `current` first, which raises if it cannot be done."""
        built: _Built = self.built
        built.parts[0].launch(rate)
        built.model.forget_derived()

    def house(self, average: Average, pairs: Pairs) -> None:
        """Makes a target hold the average, and the average live in its parameters where it can.

        Should one be cast or replaced later, the alias keeps the average, and is copied from.
        Buffers stay private, since a forward pass in training mode overwrites them.
        """
        _, own, shadows = self.current()
        # Parameters that `trainable_only` leaves out are their own average.
        live = pairs.model
        frozen = [n for i in pairs.waiting for n in live.names_of(i) if n in own.index]
        sides = [tensors_in([side.cells[side.index[n]] for n in frozen]) for side in (own, live)]
        label = partial(name_label, frozen, "the target", "the model")
        Table(sides[:1], sides[1], label, backend=average.backend, copying=True).launch(COPY)
        self.write()
        homes = {
            id(shadow): tensor.detach()
            for place, shadow in shadows.items()
            if (type(tensor := own.tensor(place)) is nn.Parameter or is_dtensor(tensor))
            and not tensor.is_inference()
            and fits(tensor, shadow, shadow.dtype, shadow.device)
        }
        average.replace({n: homes.get(id(old), old) for n, old in average.shadows.items()})
