"""The update, through the class and through the function, beside the alternatives."""

import peers
import pytest
import torch
from models import build, randomise
from race import micros, quickest, race, yardstick
from torch import nn

import tadema
import tadema_kernels as tk

FLAT = "memory limit"


def race_row(benchmark, device, model_name, update, pairs, rivals, others=None):
    """`others` are timed and shown, but do not count as rivals."""
    traffic = sum(2 * shadow.nbytes + param.nbytes for shadow, param in pairs)
    limit, limit_traffic = yardstick(traffic, device)
    ours, times = race(benchmark, device, update, {**rivals, **(others or {}), FLAT: [limit]})
    limit_rate = limit_traffic / times.pop(FLAT)
    return {
        "model": model_name,
        "tadema µs": micros(ours),
        **{f"{name} µs": micros(seconds) for name, seconds in times.items()},
        "lead": round(min(times[name] for name in rivals) / ours, 2) if rivals else None,
        "GB/s": round(traffic / ours / 1e9),
        "% of limit": round(100 * traffic / ours / limit_rate),
    }


def race_class(benchmark, device, model_name, model, rivals, dtype=None):
    ema = tadema.EMA(model, dtype=dtype)
    others = {}
    if device == "cuda":
        others["tadema Triton"] = [tadema.EMA(model, dtype=dtype, backend="triton").update]
    rivals = {name: quickest(device, updates, 2) for name, updates in rivals.items()}
    state = randomise(model).state_dict()
    pairs = [(shadow, state[name]) for name, shadow in ema.shadows.items()]
    return race_row(benchmark, device, model_name, ema.update, pairs, rivals, others)


def test_class_fp32(benchmark, record, device, model_name):
    model = build(model_name, device)
    rivals = {name: updates(model) for name, updates in peers.INSTALLED.items()}
    record("EMA.update(), fp32", race_class(benchmark, device, model_name, model, rivals))


@pytest.mark.parametrize("shadow", ["fp32", "bf16"])
def test_class_bf16(benchmark, record, device, model_name, shadow):
    dtype = torch.float32 if shadow == "fp32" else torch.bfloat16
    model = build(model_name, device, torch.bfloat16)
    rivals = {"timm": peers.timm(model, dtype)} if peers.timm_takes_bf16() else {}
    row = race_class(benchmark, device, model_name, model, rivals, dtype)
    record(f"EMA.update(), bf16 model, {shadow} shadow", row)


def test_function(benchmark, record, device, model_name):
    params = [param.detach() for param in build(model_name, device).parameters()]
    shadows = [torch.randn_like(param) for param in params]
    row = race_row(
        benchmark,
        device,
        model_name,
        lambda: tk.ema_update_(shadows, params, peers.DECAY),
        list(zip(shadows, params, strict=True)),
        {"_foreach_lerp_": [lambda: torch._foreach_lerp_(shadows, params, 1 - peers.DECAY)]},
    )
    record("ema_update_, fp32", row)


@pytest.mark.parametrize("tensors", [100, 1000, 10_000])
def test_host_cost(benchmark, record, device, tensors):
    """With four elements a tensor, all of the time is the host's."""
    model = nn.ModuleList(nn.Linear(2, 2, device=device) for _ in range(tensors // 2))
    seconds, _ = race(benchmark, device, tadema.EMA(model).update, {})
    record("Host cost", {"tensors": tensors, "ns a tensor": round(seconds / tensors * 1e9)})
