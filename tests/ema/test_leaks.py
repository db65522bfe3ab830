"""Long runs keep no memory and no references."""

import ctypes
import mmap

import pytest
import torch
from leak_check import LIBC, leaks, needs_glibc
from torch import nn

import tadema
import tadema_kernels as tk
from tadema.schedules import Constant

pytestmark = needs_glibc


def tiny():
    model = nn.Linear(2, 2)
    model.register_buffer("count", torch.tensor(0))
    return model


def test_a_million_updates():
    model = nn.Linear(2, 2, bias=False)
    ema = tadema.EMA(model)
    assert not leaks(ema.update, 1_000_000, [model, model.weight, ema, *ema.shadows.values()])


def functional(model):
    shadows = [torch.zeros(2, 2), torch.zeros(4)[::2]]  # the second is left to the reference
    return lambda: tk.tadema_update_(shadows, list(model.parameters()), 5)


def refused(model):
    def action():
        with pytest.raises(ValueError, match="shape"):
            tk.ema_update_([torch.zeros(3)], [model.weight], 0.5)

    return action


def new_tables(model):
    ema = tadema.EMA(model, Constant(0.5), target=tiny(), sync_every=2)

    def action():
        model.count = model.count + 1
        ema.update()

    return action


def group(model):
    return tadema.EMAGroup(model, [0.9, 0.99]).update


def fused_optimizer(model):
    optimizer = tadema.optim.AdamW(model.parameters(), ema=tadema.EMA(model))

    def action():
        model.weight.grad = torch.ones(2, 2)
        optimizer.step()

    return action


def applied(model):
    return tadema.EMA(model).applied()(lambda: None)


def saving_and_loading(model):
    ema = tadema.EMA(model)
    return lambda: ema.load_state_dict(ema.state_dict())


@pytest.mark.parametrize(
    "build", [functional, refused, new_tables, group, fused_optimizer, applied, saving_and_loading]
)
def test_the_other_paths(build):
    model = tiny()
    assert not leaks(build(model), 2000, [model, *model.parameters()])


def test_the_check_sees_each_kind_of_leak():
    model, kept = tiny(), []
    LIBC.malloc.restype = ctypes.c_void_p
    pieces = (ctypes.c_void_p * 2300)()
    places = iter(range(len(pieces)))
    pages = iter(range(0, 2300 * mmap.PAGESIZE, mmap.PAGESIZE))
    mapped = mmap.mmap(-1, 2300 * mmap.PAGESIZE)
    for measure, action in {
        "references": lambda: kept.append(model.weight),
        "gc's objects": lambda: kept.append([]),
        "Python's blocks": lambda: kept.append(object()),
        "malloc's bytes": lambda: pieces.__setitem__(next(places), LIBC.malloc(1)),
        "resident bytes": lambda: mapped.__setitem__(next(pages), 1),
    }.items():
        assert measure in leaks(action, 2000, [model.weight])
    for piece in pieces:
        LIBC.free(ctypes.c_void_p(piece))
