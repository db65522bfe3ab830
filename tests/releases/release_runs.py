"""Short training runs, which one release saves halfway and every later one must continue.

The saved files are never written again, so a run may be added here but not changed.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module

import torch
from support import clones, oracle_tanh
from torch import nn
from torch.optim import swa_utils as torch_swa

import tadema
from tadema import schedules
from tadema.compat import swa_utils
from tadema.schedules import Constant

BEFORE, AFTER = range(1, 6), range(6, 11)  # the updates on each side of the save


def network(seed, tied=False):
    """Made of torch's own classes, so that its pickle opens anywhere."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2, False), nn.BatchNorm1d(2, affine=False), nn.Linear(2, 2))
    if tied:
        model[2].weight = model[0].weight
    return model


def wave(tensor, t):
    """Stands for a gradient. It needs no generator, whose stream a release of torch may change."""
    return torch.arange(1, tensor.numel() + 1).mul(t).sin().reshape(tensor.shape)


def tensors_of(model):
    return model.state_dict() if isinstance(model, nn.Module) else numbered(model)


def numbered(tensors):
    return {str(i): tensor for i, tensor in enumerate(tensors)}


def of_ema(parts):
    ema = parts["ema"]
    return [member.shadows for member in (ema if isinstance(ema, tadema.EMAGroup) else [ema])]


@dataclass
class Run:
    build: Callable  # from a model to the objects that are saved with it
    decays: list  # for each average, the decay of update t, worked out without tadema
    update: Callable = lambda parts, t: parts["ema"].update()
    averages: Callable = of_ema
    model: Callable = network
    needs: str = "torch"
    has_checkpoint: bool = True
    since: str = "0.1.0"  # the first release that saved it

    def start(self, seed):
        model = self.model(seed)
        return {"model": model, **self.build(model)}

    def step(self, parts, t):
        """Returns the weights that update `t` averaged."""
        model, optimizer = parts["model"], parts.get("optimizer")
        if optimizer is None:
            for tensor in tensors_of(model).values():
                tensor.add_(wave(tensor, t) if tensor.is_floating_point() else 1)
            live = clones(tensors_of(model))
            self.update(parts, t)
            return live
        if not parts["ema"].attached:  # torch pickles an optimizer without its hooks
            parts["ema"].attach(optimizer)
        for param in model.parameters():
            param.grad = wave(param, t)
        optimizer.step()
        optimizer.zero_grad()
        return clones(tensors_of(model))

    def observe(self, parts):
        """The tensors that a continued run is judged by."""
        models = {
            key: clones(tensors_of(parts[key])) for key in ("model", "target") if key in parts
        }
        return {"averages": list(map(clones, self.averages(parts))), **models}


def constant(t):
    return 0.8


def tanh(t):
    return oracle_tanh(t, 0.9, 4, 2)


def timed(t):
    """`tanh` with start_after=3 and every=2."""
    if t <= 3:
        return 0
    return 1 if (t - 3) % 2 else tanh(t - 3) * tanh(t - 4)


def ema_run(schedule, decay, model=network, **options):
    return Run(lambda live: {"ema": tadema.EMA(live, schedule, **options)}, [decay], model=model)


def partly_frozen(seed):
    model = network(seed)
    model[2].requires_grad_(False)
    return model


def with_target(model):
    target = network(99)
    return {"target": target, "ema": tadema.EMA(model, Constant(0.8), target=target)}


TANH = schedules.Tanh(0.9, 4, 2)
SCHEDULES = {
    "tanh": (TANH, tanh),
    "adaptive": (schedules.Adaptive(0.5), lambda t: min(0.5, (1 + t) / (10 + t))),
    "constant": (Constant(0.8), constant),
    "inverse_power": (
        schedules.InversePower(0.7, 2, 0.75),
        lambda t: min(0.7, 1 - (1 + t / 2) ** -0.75),
    ),
    "half_life": (schedules.HalfLife(3), lambda t: math.pow(0.5, 1 / 3)),
    "uniform": (schedules.Uniform(), lambda t: 1 - 1 / t),
    "bias_corrected": (schedules.BiasCorrected(0.8), lambda t: 1 - 0.2 / (1 - 0.8**t)),
    "power_function": (schedules.PowerFunction.from_exponent(2), lambda t: (1 - 1 / t) ** 3),
    "custom": (partial(operator.truediv, 0.9), lambda t: 0.9 / t),
}


def group(model):
    return tadema.EMAGroup(model, [Constant(0.8), TANH])


def attached(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    ema = tadema.EMA(model, TANH)
    ema.attach(optimizer)
    return {"ema": ema, "optimizer": optimizer}


def fused_run(name, grouped, **options):
    def build(model):
        ema = group(model) if grouped else tadema.EMA(model, TANH)
        optimizer = getattr(tadema.optim, name)(model.parameters(), lr=0.1, ema=ema, **options)
        return {"ema": ema, "optimizer": optimizer}

    return Run(build, [constant, tanh] if grouped else [tanh])


def recorded(model):
    """It writes into the current directory."""
    ema = group(model)
    recorder = import_module("tadema.posthoc").Recorder(ema, "snapshots", interval=2)
    return {"ema": ema, "recorder": recorder}


def record(parts, t):
    parts["ema"].update()
    parts["recorder"].record()


def drop_in(module, name):
    return getattr(import_module(f"tadema.compat.{module}"), name)


def of_module(parts):
    return [parts["ema"].module.state_dict()]


def of_shadow_params(parts):
    names = [name for name, _ in parts["model"].named_parameters()]
    return [dict(zip(names, parts["ema"].shadow_params, strict=True))]


def averaged_model_run(kind, decay, options):
    return Run(
        lambda model: {"ema": kind(model, **options())},
        [decay],
        lambda parts, t: parts["ema"].update_parameters(parts["model"]),
        of_module,
    )


def ema_pytorch(model):
    kind = drop_in("ema_pytorch", "EMA")
    return {"ema": kind(model, beta=0.7, update_after_step=1, update_every=1, power=0.5)}


def ema_pytorch_decay(t):
    return min(0.7, 1 - (t - 1) ** -0.5)


def two_tensors(seed):
    torch.manual_seed(seed)
    return [torch.randn(3), torch.randn(2, 2)]


RUNS = {
    **{name: ema_run(*pair) for name, pair in SCHEDULES.items()},
    "bfloat16": ema_run(TANH, tanh, dtype=torch.bfloat16),
    "tied": ema_run(TANH, tanh, partial(network, tied=True)),
    "timing": ema_run(TANH, timed, start_after=3, every=2, sync_every=4),
    "trainable_only": ema_run(TANH, tanh, partly_frozen, trainable_only=True),
    "include": ema_run(TANH, tanh, include=["0.*", "1.*"], buffers="copy"),
    "device": ema_run(TANH, tanh, device="cpu"),
    "tensors": ema_run(TANH, tanh, two_tensors),
    "target": Run(with_target, [constant]),
    "attached": Run(attached, [tanh]),
    "group": Run(lambda model: {"ema": group(model)}, [constant, tanh]),
    "sgd": fused_run("SGD", False, momentum=0.9, nesterov=True),
    "rmsprop": fused_run("RMSprop", True, momentum=0.5, centered=True),
    "adam": fused_run("Adam", False, amsgrad=True),
    "adamw": fused_run("AdamW", True, weight_decay=0.1),
    "recorder": Run(recorded, [constant, tanh], record, needs="safetensors"),
    "averaged_model": averaged_model_run(swa_utils.AveragedModel, lambda t: 1 - 1 / t, dict),
    "averaged_model_with_function": averaged_model_run(
        swa_utils.AveragedModel,
        constant,
        lambda: {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.8)},
    ),
    "torchs_averaged_model": averaged_model_run(
        torch_swa.AveragedModel,
        tanh,
        lambda: {"multi_avg_fn": swa_utils.get_tadema_multi_avg_fn(0.9, 4, 2)},
    ),
    "timm": Run(
        lambda model: {"ema": drop_in("timm", "ModelEmaV3")(model, decay=0.8)},
        [constant],
        lambda parts, t: parts["ema"].update(parts["model"], t),
        of_module,
        needs="timm",
    ),
    "diffusers": Run(
        lambda model: {"ema": drop_in("diffusers", "EMAModel")(model.parameters(), decay=0.45)},
        [lambda t: min(0.45, t / (9 + t))],
        lambda parts, t: parts["ema"].step(parts["model"].parameters()),
        of_shadow_params,
        needs="diffusers",
    ),
    "torch_ema": Run(
        lambda model: {
            "ema": drop_in("torch_ema", "ExponentialMovingAverage")(model.parameters(), 0.5)
        },
        [SCHEDULES["adaptive"][1]],
        lambda parts, t: parts["ema"].update(parts["model"].parameters()),
        of_shadow_params,
        needs="torch_ema",
    ),
    "ema_pytorch": Run(
        ema_pytorch,
        [ema_pytorch_decay],
        averages=lambda parts: [parts["ema"].ema_model.state_dict()],
        needs="ema_pytorch",
    ),
    "ema_pytree": Run(
        ema_pytorch,
        [ema_pytorch_decay],
        averages=lambda parts: [numbered(parts["ema"].ema_pytree)],
        model=two_tensors,
        needs="ema_pytorch",
        has_checkpoint=False,  # the original's state_dict() lacks the average
    ),
}
NEW_IN_0_2 = {
    "auto": ema_run(Constant(0.997), lambda t: 1 if t % 4 else 0.997**4, every="auto"),
    "cosine": ema_run(
        schedules.Cosine(0.5, 0.9, 8), lambda t: 0.7 - 0.2 * math.cos(math.pi * min(t, 8) / 8)
    ),
    "exclude": ema_run(TANH, tanh, exclude="2.bias", background=True),
}
RUNS |= {name: replace(run, since="0.2.0") for name, run in NEW_IN_0_2.items()}
# torch-ema's original holds weak references to the parameters, which do not pickle.
PICKLED = [name for name in RUNS if name != "torch_ema"]
CHECKPOINTED = [name for name, run in RUNS.items() if run.has_checkpoint]
DISTRIBUTED = ["tied", "group"]  # also saved by torch.distributed.checkpoint


def sgd_on_16_bits(seed):
    """A bf16 layer with momentum, and an fp16 one with it for the weight alone."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2, False).bfloat16(), nn.Linear(2, 2).half())
    groups = [{"params": [model[0].weight, model[1].weight], "momentum": 0.5}]
    return model, tadema.optim.SGD([*groups, {"params": [model[1].bias]}], lr=0.125)


def step_16_bits(model, optimizer, t):
    for param in model.parameters():
        param.grad = wave(param, t).to(param.dtype)
    optimizer.step()
    optimizer.zero_grad()


def checkpoint(parts):
    """A recorder saves its group, and a target is written when its EMA loads."""
    keys = set(parts) - {"target", "ema" if "recorder" in parts else None}
    state_of = {"model": tensors_of}
    return {key: state_of.get(key, lambda x: x.state_dict())(parts[key]) for key in sorted(keys)}


def resume(parts, saved):
    for key, state in saved.items():
        if isinstance(parts[key], list):
            torch._foreach_copy_(parts[key], list(state.values()))
        else:
            parts[key].load_state_dict(state)
