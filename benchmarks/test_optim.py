"""A step with its average, beside torch's fastest step followed by the fastest peer's update."""

import peers
import pytest
import torch
from models import build, randomise
from race import quickest, race, yardstick

import tadema

# The options, and the bytes that a step moves for one fp32 parameter. The average adds 8.
OPTIMIZERS = {
    "SGD": ({"momentum": 0.9}, 20),
    "RMSprop": ({}, 20),
    "AdamW": ({}, 28),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_step(benchmark, record, device, model_name, name):
    options, step_bytes = OPTIMIZERS[name]
    model = build(model_name, device)
    params = list(model.parameters())
    fused, plain = (
        getattr(tadema.optim, name)(params, lr=1e-6, **options, ema=ema)
        for ema in (tadema.EMA(model), None)
    )
    updates = quickest(device, peers.all_updates(model), 2)
    randomise(model)
    for param in params:
        param.grad = torch.randn_like(param)
    traffic = (step_bytes + 8) * sum(param.numel() for param in params)
    limit, limit_traffic = yardstick(traffic, device)
    rivals = {"torch": peers.torch_steps(name, params, options), "peer": updates}
    if device == "cuda":
        ema = tadema.EMA(model, backend="triton")
        rivals["Triton"] = [getattr(tadema.optim, name)(params, lr=1e-6, **options, ema=ema).step]
    ours, times = race(
        benchmark, device, fused.step, {**rivals, "plain": [plain.step], "limit": [limit]}
    )
    row = {
        "model": model_name,
        "with ema µs": round(ours * 1e6),
        "without µs": round(times["plain"] * 1e6),
        "torch µs": round(times["torch"] * 1e6),
        "peer EMA µs": round(times["peer"] * 1e6),
        "lead": round((times["torch"] + times["peer"]) / ours, 2),
        "lead without": round(times["torch"] / times["plain"], 2),
        "added / peer": round((ours - times["plain"]) / times["peer"], 2),
        "% of limit": round(100 * traffic / ours / (limit_traffic / times["limit"])),
    }
    if device == "cuda":
        row["Triton with ema µs"] = round(times["Triton"] * 1e6)
    record(f"tadema.optim.{name}", row)


@pytest.mark.parametrize("name", ["MobileNetV3-Small", "ResNet-50"])
def test_step_under_a_scaler(benchmark, record, device, name):
    """The scaler's own work is included. On a GPU, the count of updates is then on the device."""
    model = build(name, device)
    params = list(model.parameters())
    ours = tadema.optim.AdamW(params, 1e-6, fused=True, ema=tadema.EMA(model))
    attached, plain = (torch.optim.AdamW(params, 1e-6, fused=True) for _ in range(2))
    tadema.EMA(model).attach(attached)
    for param in randomise(model).parameters():
        param.grad = torch.randn_like(param)

    def scaled(optimizer):
        scaler = torch.amp.GradScaler(device, growth_interval=10**9)
        scaler.scale(torch.ones((), device=device))  # makes its state
        # Each step unscales the gradients. A scale near 1 keeps them from becoming denormal.
        scaler.update(1 + 2.0**-20)
        return lambda: (scaler.step(optimizer), scaler.update())

    rivals = {"attached to torch's": [scaled(attached)], "torch's alone": [scaled(plain)]}
    seconds, times = race(benchmark, device, scaled(ours), rivals)
    times = {"with ema": seconds, **times}
    row = {"model": name, **{f"{form} µs": round(s * 1e6) for form, s in times.items()}}
    record("AdamW under a GradScaler", row)
