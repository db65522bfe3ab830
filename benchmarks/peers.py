"""The other EMA libraries, each updating on every step.

Each yields its update under every setting that might be its fastest; the race keeps the best.
Those that take a list are given only the trainable parameters.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch
from architectures import trainable
from race import quickest
from torch import nn

DECAY = 0.999
Updates = Iterator[Callable[[], object]]


def averaged_model(model: nn.Module) -> Updates:
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    for use_buffers in (False, True):
        ema = AveragedModel(
            model, multi_avg_fn=get_ema_multi_avg_fn(DECAY), use_buffers=use_buffers
        )
        yield partial(ema.update_parameters, model)


def timm(model: nn.Module, dtype: torch.dtype | None = None) -> Updates:
    from timm.utils import ModelEmaV3

    options = {"dtype": dtype} if dtype else {}  # only recent releases have it
    for exclude_buffers, foreach in product((False, True), repeat=2):
        ema = ModelEmaV3(model, DECAY, exclude_buffers=exclude_buffers, foreach=foreach, **options)
        yield partial(ema.update, model)


def timm_takes_bf16() -> bool:
    """Earlier releases freeze a bf16 average, and so are no rival."""
    if not find_spec("timm"):
        return False
    from timm.utils import ModelEmaV3

    return "stochastic_rounding" in inspect.signature(ModelEmaV3).parameters


def diffusers(model: nn.Module) -> Updates:
    from diffusers.training_utils import EMAModel

    parameters = trainable(model)
    for foreach in (False, True):
        yield partial(EMAModel(parameters, DECAY, foreach=foreach).step, parameters)


def ema_pytorch(model: nn.Module) -> Updates:
    from ema_pytorch import EMA

    for foreach in (False, True):
        yield EMA(
            model, beta=DECAY, update_after_step=0, update_every=1, use_foreach=foreach
        ).update


def torch_ema(model: nn.Module) -> Updates:
    from torch_ema import ExponentialMovingAverage

    yield ExponentialMovingAverage(trainable(model), DECAY).update


_BY_PACKAGE = {
    "torch": ("AveragedModel", averaged_model),
    "timm": ("timm", timm),
    "diffusers": ("diffusers", diffusers),
    "ema_pytorch": ("ema-pytorch", ema_pytorch),
    "torch_ema": ("torch-ema", torch_ema),
}
INSTALLED = dict(peer for package, peer in _BY_PACKAGE.items() if find_spec(package))


def all_updates(model: nn.Module) -> Updates:
    for updates in INSTALLED.values():
        yield from updates(model)


def torch_steps(name, params, options):
    """The step of torch's optimizer in its fastest form here, and any that comes close.

    The parameters must have gradients.
    """
    kind = getattr(torch.optim, name)
    forms = [{"foreach": False}, {"foreach": True}]
    forms += [{"fused": True}] * ("fused" in inspect.signature(kind).parameters)
    steps = (kind(params, lr=1e-6, **options, **form).step for form in forms)
    return quickest(params[0].device.type, steps, 2)
