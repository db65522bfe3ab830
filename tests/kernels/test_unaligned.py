"""The CPU kernel at any byte offset, and its vector conversions of fp16."""

import itertools
import math

import pytest
import torch
from support import FLOATS, assert_same, clones, has_leftovers
from torch import nn

import tadema
import tadema_kernels as tk
from tadema_kernels.backends import choice
from tadema_kernels.reference import update

LENGTH = 2 * 256 + 128 + 64 + 35  # whole tiles, a pack of each size, whole vectors, and a tail


@pytest.fixture(params=["portable", "avx2", "avx512"], autouse=True)
def instruction_set(request, monkeypatch):
    """A processor that lacks one runs the best that it has."""
    number = ["portable", "avx2", "avx512"].index(request.param)
    monkeypatch.setattr(choice.table_builder("cpu"), "BEST_ISA", number)


def shifted(tensor, offset):
    """A copy `offset` bytes past an aligned address, as a tensor mapped from a file can be."""
    memory = torch.empty(tensor.nbytes + offset, dtype=torch.uint8)
    memory[offset:] = tensor.detach().flatten().view(torch.uint8)
    copy = torch.frombuffer(memory.numpy(), dtype=tensor.dtype, offset=offset)
    assert copy.data_ptr() % 64 == offset
    return copy.view(tensor.shape)


def assert_same_bits(actual, expected):
    """Also the signs of zeros. Which NaN a result is depends on the processor."""
    assert_same(actual, expected)
    assert torch.equal(actual.nan_to_num(1).signbit(), expected.nan_to_num(1).signbit())


@pytest.mark.parametrize("decay", [0.0, 0.3, 0.99])
def test_any_offset_gives_the_bits_of_the_reference(decay, monkeypatch):
    dtypes = list(itertools.product(FLOATS, repeat=2))
    cases = list(itertools.product(dtypes, [(0, 3), (1, 0), (5, 62)]))
    start = [torch.randn(LENGTH).to(dtype) for (dtype, _), _ in cases]
    params = [torch.randn(LENGTH).to(dtype) for (_, dtype), _ in cases]
    expected = clones(start)
    tk.reference.ema_update_(expected, params, decay, seed=3)
    shadows = [shifted(t, offset) for t, (_, (offset, _)) in zip(start, cases, strict=True)]
    params = [shifted(t, offset) for t, (_, (_, offset)) in zip(params, cases, strict=True)]
    monkeypatch.delattr(update, "pieces")  # the reference can no longer stand in
    tk.ema_update_(shadows, params, decay, seed=3, backend="cpu")
    assert_same(clones(shadows), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_an_unaligned_model_trains_as_an_aligned_one(dtype):
    def trained(offset):
        torch.manual_seed(0)
        model = nn.ParameterList([shifted(torch.randn(LENGTH).to(dtype), offset)])
        ema = tadema.EMA(model, tadema.schedules.Constant(0.9), dtype=dtype)
        optimizer = tadema.optim.AdamW(model.parameters(), lr=0.1, ema=ema)
        for _ in range(3):
            model[0].grad = shifted(torch.randn(LENGTH).to(dtype), offset)
            optimizer.step()
        assert not has_leftovers(optimizer)
        stepped = model[0].detach().clone()
        ema.copy_to(model)
        assert model[0].data_ptr() % 64 == offset
        return stepped, model[0].detach().clone(), ema.shadows["0"]

    assert_same(trained(3), trained(0))


@pytest.mark.parametrize("param_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("decay", [0.25, 0.5, 0.9, 0.999])
def test_every_fp16_shadow_gives_the_bits_of_the_reference(param_dtype, decay):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    wide, ones = every.float(), torch.ones(len(every))
    targets = [wide[torch.randperm(len(wide))], wide, -wide, wide * 1.003, wide.sign() * 2.0**-14]
    targets += [ones * value for value in (0.0, -0.0, 1e-9, -65504, 65530, -math.inf, math.nan)]
    param = torch.cat(targets).to(param_dtype)
    shadow = every.repeat(len(targets))
    for seed in (1, 2):  # their dithers have opposite signs
        actual, expected = shadow.clone(), shadow.clone()
        tk.reference.ema_update_([expected], [param], decay, seed=seed)
        tk.ema_update_([actual], [param], decay, seed=seed, backend="cpu")
        assert_same_bits(actual, expected)
