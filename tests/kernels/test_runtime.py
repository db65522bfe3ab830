"""Autograd, inference mode, threads and forks."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_near, assert_same, run_python

import tadema_kernels as tk


def test_autograd_notices_the_write(engine):
    shadow, weight = engine.randn(4), engine.randn(4).requires_grad_()
    loss = (shadow * weight).sum()
    engine.ema_update_([shadow], [weight], 0.9)
    assert not shadow.requires_grad
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode_in_any_mixture(engine):
    with torch.inference_mode():
        made_inside = engine.full(4, 0)
    shadows = [made_inside, torch.nn.Parameter(engine.full(4, 0))]
    params = [engine.full(4, 1)] * 2
    with torch.inference_mode():
        engine.ema_update_(shadows, params, 0.5)
    engine.ema_update_(shadows, params, 0.5)
    assert_near(torch.cat(shadows), 0.75)


def test_several_python_threads(device):
    first = torch.zeros(0)  # the lists begin alike, so that all threads contend for one plan

    def work(value):
        shadow = torch.zeros(100_000, device=device)
        param = torch.full_like(shadow, value)
        for _ in range(50):
            tk.ema_update_([first, shadow], [first, param], 0.9)
        return shadow

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for value, shadow in enumerate(pool.map(work, range(8))):
                assert_near(shadow, value * (1 - 0.9**50), 1e-5)
    finally:
        sys.setswitchinterval(interval)


FORK = """
import os, signal, torch, tadema_kernels as tk
torch.set_num_threads(2)
shadow, param = torch.zeros(1 << 20), torch.ones(1 << 20)
tk.ema_update_([shadow], [param], 0.5)

def in_worker(_):
    tk.ema_update_([shadow], [param], 0.5)
    return shadow[-1].item()

if os.fork() == 0:
    signal.alarm(20)
    os._exit(in_worker(None) != 0.75)
loader = torch.utils.data.DataLoader(
    [0], num_workers=1, collate_fn=in_worker, multiprocessing_context="fork"
)
print(os.wait()[1], *loader)
"""


def test_a_forked_process_does_not_wait_for_threads_it_lacks():
    assert run_python("-W", "ignore", "-c", FORK).split() == ["0", "0.75"]


def test_flushing_denormals_reaches_every_thread():
    shadow, param = torch.full((1 << 20,), 2e-38), torch.full((1 << 20,), -1.9e-38)
    unflushed = shadow.clone()
    tk.ema_update_([unflushed], [param], 0.5, backend="cpu")
    assert unflushed.all()  # the midpoint is a denormal
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush denormals")
    try:
        tk.ema_update_([shadow], [param], 0.5, backend="cpu")
    finally:
        torch.set_flush_denormal(False)
    assert_same(shadow, torch.zeros_like(shadow))
    assert (unflushed + unflushed).min() > 0  # torch's own threads are as they were
