"""An independent float64 oracle, and what several test files share."""

import math
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import nn

ROOT = Path(__file__).parents[1]
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
HALVES = FLOATS[2:]
# The foreach back end makes up for rounding once in 61 updates, half an ulp for each of them.
CATCH_UP_ULPS = 32


def to_numpy(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.double().numpy().copy()


def oracle_update(shadow, param, decay):
    return decay * shadow + (1 - decay) * param


def oracle_tanh(t, decay=0.999, tau=100, warmup=9):
    return min(decay, (1 + t) / (1 + warmup + t)) * math.tanh(t / tau)


def ulp(magnitude, dtype):
    limits = torch.finfo(dtype)
    return limits.eps * 2.0 ** np.floor(np.log2(np.maximum(magnitude, limits.tiny)))


def assert_same(actual, expected):
    """Equal values, NaN for NaN. A failure names the first element that differs."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


def assert_near(actual, expected, tolerance=1e-6):
    np.testing.assert_allclose(to_numpy(actual), expected, rtol=tolerance, atol=tolerance)


@contextmanager
def no_sync():
    """torch raises inside the block if the host waits for a GPU."""
    if not torch.cuda.is_available():
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def has_leftovers(updater):
    """Whether the last update of an EMA, a group or an optimizer left any tensor to Python."""
    return any(table.leftovers for table in updater._engine.link.built.parts)


def clones(tensors):
    if isinstance(tensors, dict) or hasattr(tensors, "items"):
        return {name: tensor.detach().clone() for name, tensor in tensors.items()}
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def fill(model, value):
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.fill_(value)
    return model


@torch.no_grad()
def perturb(model, seed):
    """Stands for a training step, without gradients."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            noise = torch.rand(tensor.shape, generator=generator, device="cpu")
            tensor.add_(0.05 * (noise - 0.4).to(tensor))
        else:
            tensor.add_(1)


def small_cnn():
    """Takes images of 3 x 6 x 6."""
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2)
    )


def run(*command, cwd=None, env=None, timeout=600):
    """The output of a command that must succeed. A value of None in `env` unsets the variable."""
    merged = {k: str(v) for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    done = subprocess.run(
        [str(part) for part in command],
        cwd=cwd,
        env=merged,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def run_python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


def torchrun(ranks, *arguments, **options):
    """Real processes, which meet on this machine's loopback address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    place = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    env |= {"OMP_NUM_THREADS": 1, **options.pop("env", {})}
    return run_python("-m", "torch.distributed.run", *place, *arguments, env=env, **options)
