"""An average under DeepSpeed ZeRO-3: each shadow is of this rank's flat part of its parameter."""

from typing import TYPE_CHECKING, NoReturn

import torch

from .._model.tensors import ModelTensors
from .._torch.zero import Partition

if TYPE_CHECKING:
    from .average import Average


def refuse_under_zero(feature: str, remedy: str) -> NoReturn:
    raise ValueError(f"{feature} does not work on a model under DeepSpeed ZeRO-3; {remedy}")


def refuse_writing_back() -> NoReturn:
    """A target would be gathered into at every update, and a step undoes what was written."""
    refuse_under_zero("target or sync_every", "call ema.copy_to() on every rank when it is due")


@torch.inference_mode(False)
def follow_partitions(
    average: "Average", model: ModelTensors, places: list[int]
) -> dict[str, Partition]:
    """The checked partitions by name. Shadows from before `deepspeed.initialize` are cut to fit."""
    found = {
        name: model.partitions[place]
        for place in places
        if place in model.partitions
        for name in model.names_of(place)
    }
    if found and (average.target is not None or average.clock.timing.sync_every):
        refuse_writing_back()
    for name, partition in found.items():
        partition.check(name)
    uncut = {
        name: shadow
        for name, shadow in average.shadows.items()
        if name in found and name not in average.partitions and shadow.shape == found[name].shape
    }
    if uncut:
        parts = {id(shadow): found[name].cut(shadow) for name, shadow in uncut.items()}
        average.replace({name: parts[id(shadow)] for name, shadow in uncut.items()})
        average.partitions = average.partitions | {name: found[name] for name in uncut}
    return found
