"""What one steady update asks of the device: its launches and uploads, and never a wait."""

from functools import partial
from importlib import import_module

import pytest
import torch
from gpu_support import ON_BOTH_BACK_ENDS, device_events, make_default
from support import no_sync, small_cnn

import tadema
from tadema.schedules import Constant

pytestmark = ON_BOTH_BACK_ENDS


def ema(model):
    return tadema.EMA(model).update


def group(model):
    return tadema.EMAGroup(model, [0.5, 0.9, 0.99]).update


def target(model, dtype=torch.float32):
    return tadema.EMA(model, Constant(0.9), target=small_cnn().to("cuda", dtype)).update


def drop_in(module, needs):
    pytest.importorskip(needs)
    return import_module(f"tadema.compat.{module}")


def averaged_model(model, device=None):
    average = drop_in("swa_utils", "torch").AveragedModel(model, device)
    return partial(average.update_parameters, model)


def timm(model):
    return partial(drop_in("timm", "timm").ModelEmaV3(model).update, model)


def diffusers(model):
    average = drop_in("diffusers", "diffusers").EMAModel(model.parameters())
    return lambda: average.step(model.parameters())


def ema_pytorch(model, device="cpu"):
    kind = drop_in("ema_pytorch", "ema_pytorch").EMA
    average = kind(model, update_after_step=0, update_every=1)
    return (average if device == "cpu" else average.to(device)).update


def torch_ema(model):
    kind = drop_in("torch_ema", "torch_ema").ExponentialMovingAverage
    return kind(model.parameters(), 0.9).update


def fused(name, model, averages=1, scaled=False, **options):
    average = tadema.EMA(model) if averages == 1 else tadema.EMAGroup(model, [0.9] * averages)
    optimizer = getattr(tadema.optim, name)(model.parameters(), ema=average, **options)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    if scaled:  # as a GradScaler does
        optimizer.grad_scale, optimizer.found_inf = torch.tensor([1.0, 0.0], device="cuda")
    return optimizer.step


def moving_gradients(model):
    step, params = fused("AdamW", model), list(model.parameters())
    grads = [[torch.ones_like(param) for param in params] for _ in range(2)]

    def move_and_step():
        grads.reverse()
        for param, grad in zip(params, grads[0], strict=True):
            param.grad = grad
        step()

    return move_and_step


def attached_under_a_scaler(model, averages=1):
    """The optimizer has no gradients, so all that is counted is the average's."""
    average = tadema.EMA(model) if averages == 1 else tadema.EMAGroup(model, [0.9] * averages)
    optimizer = torch.optim.SGD(model.parameters(), fused=True)
    optimizer.found_inf = torch.zeros((), device="cuda")
    average.attach(optimizer)
    return optimizer.step


# For each way to update: the launches of the update's kernel, all other launches, and the uploads.
COUNTS = {
    "EMA": (ema, 1, 0, 0),
    "a_group": (group, 1, 0, 0),
    "target": (target, 2, 0, 0),
    "bf16 target": (partial(target, dtype=torch.bfloat16), 2, 0, 0),
    "drop_in AveragedModel": (averaged_model, 1, 0, 0),
    "drop_in AveragedModel, count on the card": (partial(averaged_model, device="cuda"), 1, 1, 0),
    "drop_in timm": (timm, 1, 0, 0),
    "drop_in diffusers": (diffusers, 1, 0, 0),
    "drop_in ema-pytorch": (ema_pytorch, 1, 0, 0),
    "drop_in ema-pytorch, count on the card": (partial(ema_pytorch, device="cuda"), 1, 1, 0),
    "drop_in torch-ema": (torch_ema, 1, 0, 0),
    "optimizer_step SGD": (partial(fused, "SGD", momentum=0.9), 1, 0, 1),
    "optimizer_step RMSprop": (partial(fused, "RMSprop"), 1, 0, 1),
    "optimizer_step Adam": (partial(fused, "Adam"), 1, 0, 1),
    "optimizer_step AdamW": (partial(fused, "AdamW"), 1, 0, 1),
    "optimizer_step AdamW, a_group": (partial(fused, "AdamW", averages=2), 1, 0, 1),
    "optimizer_step AdamW, fused=True": (partial(fused, "AdamW", fused=True), 1, 1, 1),
    "optimizer_step AdamW, scaler": (partial(fused, "AdamW", scaled=True, fused=True), 1, 4, 1),
    "optimizer_step AdamW, scaler, a_group": (
        partial(fused, "AdamW", averages=3, scaled=True, fused=True),
        1,
        4,
        1,
    ),
    "optimizer_step AdamW, gradients that move": (moving_gradients, 1, 0, 1),
    "attached under a scaler": (attached_under_a_scaler, 1, 1, 0),
    "a_group attached under a scaler": (partial(attached_under_a_scaler, averages=3), 1, 1, 0),
}


@pytest.mark.parametrize("name", COUNTS)
def test_launch_count_of_a_steady_update(kernel, name, monkeypatch, record_property):
    build, *expected = COUNTS[name]
    make_default(kernel.backend, monkeypatch)
    model = small_cnn().cuda()
    update = build(model)
    for _ in range(3):
        update()

    def update_without_waiting():
        with no_sync():
            update()

    events = device_events(update_without_waiting)
    ours = sum("tadema_update" in event for event in events)
    uploads = sum("Memcpy HtoD" in event for event in events)
    record_property("launches", len(events) - uploads)
    assert [ours, len(events) - ours - uploads, uploads] == expected, events
