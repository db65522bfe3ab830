"""Shadows and backups in slabs: where they are cut, and when their memory is freed."""

import weakref

import pytest
import torch
from torch import nn

import tadema
from tadema._core import slabs
from tadema._core.memory import holds


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(slabs, "_SLAB_BYTES", 256)


def test_a_slab_is_cut_at_its_limit_and_a_larger_tensor_has_its_own():
    like = [torch.empty(size) for size in (3, 40, 0, 16, 100, 1)]
    views = slabs.carve(like, torch.float32)
    for i, view in enumerate(views):
        view.fill_(i)
    assert [view.tolist() for view in views] == [[i] * len(t) for i, t in enumerate(like)]
    assert [view._base.numel() for view in views] == [64, 64, 64, 16, 112, 16]


def test_a_change_of_memory_format_strands_no_slab():
    model = nn.Conv2d(2, 2, 2)
    ema = tadema.EMA(model)
    slab = weakref.ref(ema._average.shadows["weight"]._base)
    model.to(memory_format=torch.channels_last)
    ema.update()
    assert slab() is None
    assert ema.shadows["weight"].stride() == model.weight.stride()


def test_a_backup_keeps_no_memory_between_blocks():
    ema = tadema.EMA(nn.Linear(9, 9))
    for _ in range(2):
        with ema.applied():
            backup = ema._block()._backup._values
            assert all(value.untyped_storage().nbytes() for value in backup)
        assert not any(value.untyped_storage().nbytes() for value in backup)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_later_and_nested_blocks_restore_exactly(dtype):
    model = nn.Linear(9, 9)
    ema = tadema.EMA(model)
    for _ in range(3):
        live = nn.init.normal_(model.weight).clone()
        with ema.applied():
            inner = nn.init.normal_(model.weight).clone()
            with ema.applied():
                assert torch.equal(model.weight, ema.shadows["weight"].to(live.dtype))
            assert torch.equal(model.weight, inner)
        assert torch.equal(model.weight, live)
        model.to(dtype)


@pytest.mark.parametrize("size", [1 << 14, (1 << 14) + 1])
def test_large_tensors_are_compared_by_their_values(size):
    one = torch.zeros(size)
    one[0] = torch.nan
    other = one.clone()
    assert holds(one, other)
    other[-1] = -0.0
    assert holds(one, other)
    other[-1] = 1
    assert not holds(one, other)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64])
def test_a_long_copy_stops_at_its_ends(dtype):
    memory = torch.randint(1, 100, (70_003,)).to(dtype)
    expected, part = memory.clone(), memory[1:-1]
    ema = tadema.EMA([part], dtype=dtype if dtype.is_floating_point else None)
    memory.zero_()
    ema.copy_to()
    expected[0] = expected[-1] = 0
    assert torch.equal(memory, expected)
