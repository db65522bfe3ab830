"""What the tests on a card share."""

import gc

import pytest
import torch

from tadema_kernels import choice

ON_BOTH_BACK_ENDS = [
    pytest.mark.gpu,
    pytest.mark.parametrize("kernel", ["cuda", "triton"], indirect=True),
]


def make_default(backend, monkeypatch):
    """For calls that cannot name a back end: drop-ins, and lists that are partly on the CPU."""
    choose = choice.choose

    def prefer(name, device):
        return choose(name or (backend if device.type == "cuda" else None), device)

    monkeypatch.setattr(choice, "choose", prefer)


def needing_two_cards(*values):
    marks = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    return pytest.param(*values, marks=marks)


def device_events(call):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    on_card = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    return [event.name for event in on_card if not event.is_user_annotation]


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def churn():
    """Overwrites whatever memory a table might wrongly have given back."""
    gc.collect()
    for size in (8, 64, 512, 4096):
        blocks = [torch.full((size,), -1, device="cuda") for _ in range(64)]
        blocks += [torch.full((size,), -1).pin_memory() for _ in range(8)]
    torch.cuda.synchronize()
