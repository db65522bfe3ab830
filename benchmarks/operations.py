"""Each operation of tadema, and what a user of another library calls or writes to do that job."""

import copy
import io
from functools import partial
from importlib import import_module

import peers
import torch
from architectures import trainable
from race import Call
from torch import nn
from torch.optim import swa_utils

import tadema

Operations = dict[str, Call]
# The libraries that keep a list. The others start with a deep copy, and cannot swap weights.
ORIGINALS = {"diffusers": "diffusers.training_utils", "torch_ema": "torch_ema"}
CLASSES = {"diffusers": "EMAModel", "torch_ema": "ExponentialMovingAverage"}


def _checkpoints(average) -> Operations:
    return {
        "save": lambda: torch.save(average.state_dict(), io.BytesIO()),
        "load": partial(average.load_state_dict, copy.deepcopy(average.state_dict())),
    }


def _batches(model: nn.Module) -> list[torch.Tensor]:
    return list(torch.randn(4, 8, 3, 64, 64, device=next(model.parameters()).device))


def of_tadema(model: nn.Module, other: nn.Module) -> Operations:
    ema = tadema.EMA(model)

    def applied():
        with ema.applied():
            pass

    return {
        "construct": partial(tadema.EMA, model),
        "update": ema.update,
        "applied": applied,
        "copy_to": ema.copy_to,
        "copy_to(other)": partial(ema.copy_to, other),
        "export": ema.averaged_state_dict,
        "distance": ema.distance,
        "load_average": partial(ema.load_average, other.state_dict(), 1),
        "update_bn": partial(ema.update_bn, _batches(model)),
        **_checkpoints(ema),
    }


@torch.no_grad()
def _distance_by_lists(params, shadows):
    norm = torch.nn.utils.get_total_norm
    return norm(torch._foreach_sub(params, shadows)) / norm(params)


@torch.no_grad()
def _distance_by_tensors(params, shadows):
    gaps = torch.stack(list(map(torch.dist, params, shadows)))
    return gaps.norm() / torch.stack([param.norm() for param in params]).norm()


def of_list(library: str, module: str, model: nn.Module, other: nn.Module, **options) -> Operations:
    """Of an original or its drop-in, on the trainable parameters."""
    kind, params = getattr(import_module(module), CLASSES[library]), trainable(model)
    average = kind(params, peers.DECAY, **options)
    frozen = [
        (into, source)
        for into, source in zip(other.parameters(), model.parameters(), strict=True)
        if not source.requires_grad
    ]

    def swap():
        if library == "torch_ema":
            with average.average_parameters():
                return
        average.store(params)
        average.copy_to(params)
        average.restore(params)

    @torch.no_grad()
    def copy_to_other():
        """As tadema does, it gives the other model the frozen weights too."""
        average.copy_to(trainable(other))
        for into, source in frozen:
            into.copy_(source)

    # One form for each library, as neither has its own.
    distance = _distance_by_lists if library == "diffusers" else _distance_by_tensors
    return {
        "construct": lambda: kind(trainable(model), peers.DECAY),
        "applied": swap,
        "copy_to": partial(average.copy_to, params),
        "copy_to(other)": copy_to_other,
        "distance": lambda: distance(params, average.shadow_params),
        **_checkpoints(average),
    }


def of_averaged_model(model: nn.Module, other: nn.Module) -> Operations:
    average = swa_utils.AveragedModel(model)
    return {
        "export": lambda: {k: value.clone() for k, value in average.module.state_dict().items()},
        "load_average": partial(average.module.load_state_dict, other.state_dict()),
        "update_bn": partial(swa_utils.update_bn, _batches(model), average),
        **_checkpoints(average),
    }
