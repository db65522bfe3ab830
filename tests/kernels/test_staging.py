"""An average kept on the CPU, fed through a bounded buffer."""

import gc

import pytest
import torch
from support import assert_near, assert_same, clones, fill, perturb, small_cnn, to_numpy

import tadema
import tadema_kernels as tk
from tadema_kernels.backends import staging


@pytest.fixture
def small_buffer(monkeypatch, device):
    """Without a GPU, a parameter with gaps stands for one that is on a card."""
    monkeypatch.setattr(staging, "BUFFER_BYTES", 4096)
    if device == "cpu":
        monkeypatch.setattr(staging, "is_offloaded", lambda shadow, param: True)


def with_gaps(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def test_every_element_passes_through_the_buffer_once(small_buffer):
    shapes = [(3,), (70, 50), (2, 3000), (5, 5)]
    dtypes = [torch.int64, torch.float32, torch.bfloat16, torch.complex64]
    params = [with_gaps(9 * torch.randn(s)).to(d) for s, d in zip(shapes, dtypes, strict=True)]
    params = list(map(with_gaps, params))
    shadows = [torch.zeros_like(p, device="cpu") for p in params]
    shadows[2] = shadows[2].float().T.contiguous().T
    expected = clones(shadows)
    batches = [
        sum(t.nbytes for t in b[1])
        for b in staging.batches([(s, p, False) for s, p in zip(shadows, params, strict=True)])
    ]
    assert max(batches) <= 4096
    assert sum(batches) == sum(param.nbytes for param in params)
    tk.ema_update_(shadows, params, 0.9)
    tk.reference.ema_update_(expected, params, 0.9)
    assert_same(shadows, expected)


def test_batches_round_with_bits_of_their_own(small_buffer):
    shadow = torch.ones(16, 1024, dtype=torch.bfloat16, device="cpu")
    tk.ema_update_([shadow], [with_gaps(torch.full(shadow.shape, 2.0))], 0.9, seed=0)
    assert len(shadow.unique(dim=0)) == 16
    assert to_numpy(shadow).mean() == pytest.approx(1.1, abs=2e-4)


@pytest.mark.gpu
def test_an_offloaded_average_takes_no_gpu_memory_and_idles_between_updates():
    model = fill(small_cnn().cuda(), 0)
    on_gpu = tadema.EMA(model, every=3)
    gc.collect()  # or earlier tests' tensors could be freed between the two readings
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ema = tadema.EMA(model, every=3, device="cpu")
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated() == before
    for t in range(1, 7):
        perturb(model, t)
        on_gpu.update()
        torch.cuda.set_sync_debug_mode("error" if t % 3 else "default")
        try:
            ema.update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same(dict(ema.shadows), dict(on_gpu.shadows))
    with ema.applied():
        assert_near(model[0].weight, to_numpy(on_gpu.shadows["0.weight"]))


@pytest.mark.gpu
def test_lazy_views_arrive_with_their_sign_and_reach_the_kernel(monkeypatch):
    number = torch.full((100,), 1 + 2j, device="cuda")
    params = [number.conj(), torch._neg_view(number)]
    shadows = [torch.zeros_like(number, device="cpu") for _ in params]
    monkeypatch.setattr(
        "tadema_kernels.leftovers.update_pair", None
    )  # pinned memory is no leftover
    for _ in range(2):  # the second has its buffer already, and is not held up by making it
        torch.cuda._sleep(50_000_000)
        tk.ema_update_(shadows, params, 0.0)
        assert [shadow[-1].item() for shadow in shadows] == [1 - 2j, -1 - 2j]
