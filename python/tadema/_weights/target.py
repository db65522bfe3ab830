"""A module that holds the average at all times, such as a teacher network."""

from itertools import islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from tadema_kernels import COPY, Rate, is_dtensor, local, sharded_like

from .._core.average import Average
from .._core.memory import fits
from .._model.tensors import ModelLink
from .receiver import Receiver, copy_frozen

_version = attrgetter("_version")


class Target(Receiver):
    """What the user loads or writes into its parameters becomes the average."""

    def __init__(self, average: Average, module: nn.Module, live: ModelLink) -> None:
        super().__init__(average, ModelLink(module), "the target", live, spare_live=True)
        self._live = live
        # As of the last write: what was built, and its parameters and buffers with their versions.
        self._seen: Any = None
        self._tensors: dict[str, Tensor] = {}
        self._parameters = 0  # how many of them; they come first
        self._versions: list[int] = []

    def take_up(self) -> None:
        """Checks the target, and goes on from any values that it has been given."""
        built = self.current()
        versions = list(map(_version, islice(self._tensors.values(), self._parameters)))
        if built.token is self._seen and versions == self._versions[: self._parameters]:
            return
        before, model, given = (
            dict(zip(self._tensors, self._versions, strict=True)),
            built.model,
            {},
        )
        for place in built.shadows:
            name, tensor = model.names[place], model.tensor(place)
            # After unpickling all are unseen. Otherwise one was shared with the live model.
            if self._seen is None or (
                name in before
                and (tensor is not self._tensors[name] or tensor._version != before[name])
            ):
                given[place] = tensor
        # A forward pass changes buffers alone, and those are overwritten.
        if not model.buffers.issuperset(given):
            with torch.no_grad():
                for place, tensor in given.items():
                    shadow = built.shadows[place]
                    _adopt(local(shadow), local(sharded_like(tensor, shadow)).to(shadow.device))
        self._watch()

    def write(self, rate: Rate = COPY) -> None:
        built = self.built
        built.parts[0].launch(rate)
        built.model.forget_derived()
        if built.token is not self._seen:
            self._watch()
        self._versions = list(map(_version, self._tensors.values()))

    def _watch(self) -> None:
        model = self.built.model
        places = sorted(self.built.shadows, key=model.buffers.__contains__)
        places = [i for i in places if not model.tensor(i).is_inference()]  # they have no version
        self._tensors = {model.names[i]: model.tensor(i) for i in places}
        self._parameters = len(set(places) - model.buffers)
        self._seen = self.built.token
        self._versions = list(map(_version, self._tensors.values()))

    def restart(self, average: Average) -> None:
        """After the shadows have been overwritten."""
        copy_frozen(average, self._live.current(), self.current().model)
        self.write()

    def house(self, average: Average) -> None:
        """Makes the average live in the target's parameters where it can.

        Should one be cast or replaced later, the alias keeps the average, and is copied from.
        Buffers stay private, since a forward pass in training mode overwrites them.
        """
        self.restart(average)
        own = self.built.model
        homes = {
            id(shadow): tensor.detach()
            for place, shadow in self.built.shadows.items()
            if (type(tensor := own.tensor(place)) is nn.Parameter or is_dtensor(tensor))
            and not tensor.is_inference()
            and fits(tensor, shadow, shadow.dtype, shadow.device)
        }
        average.replace({n: homes.get(id(old), old) for n, old in average.shadows.items()})


def _adopt(shadow: Tensor, given: Tensor) -> None:
    """Where the target only holds the rounded average, the shadow keeps its precision."""
    shadow.copy_(torch.where(given == shadow.to(given.dtype), shadow, given.to(shadow.dtype)))
