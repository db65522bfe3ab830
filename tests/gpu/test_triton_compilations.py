"""A second compilation would stall training, and a CUDA graph's capture must find its kernel."""

import pytest
import torch
from torch import nn

import tadema
import tadema_kernels as tk

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.gpu


@pytest.fixture
def compilations(monkeypatch):
    """Gains an entry for each kernel that Triton compiles, or fetches from its cache on disk."""
    seen = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: seen.append(event))
    return seen


def update(tensors, decay, seed, dtype=torch.float32):
    shadows, params = torch.ones(2, tensors, 5, device="cuda", dtype=dtype)
    tk.ema_update_(list(shadows), list(params), decay, seed=seed, backend="triton")


def test_no_decay_seed_or_number_of_tensors_compiles_again(compilations):
    update(1, 0.5, 1)
    compilations.clear()
    update(16, 0.0, 2**32 - 1)
    update(3, torch.tensor(0.5, device="cuda"), 16)
    assert not compilations


def test_a_scaler_does_not_compile_again_but_a_new_kind_of_table_does(compilations):
    param = nn.Parameter(torch.ones(5, device="cuda"))
    optimizer = tadema.optim.AdamW([param], fused=True, backend="triton")
    for scaled in (False, True):
        compilations.clear()
        scaler = torch.amp.GradScaler(enabled=scaled)
        scaler.scale(param.sum()).backward()
        scaler.step(optimizer)
    assert not compilations

    # No other test has seven averages of an fp16 model, so the listener must hear of this one.
    model = nn.Linear(2, 2, device="cuda", dtype=torch.float16)
    tadema.EMAGroup(model, [0.1 * k for k in range(1, 8)], backend="triton").update()
    assert compilations
