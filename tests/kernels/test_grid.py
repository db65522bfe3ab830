"""Blocks that take several tiles, across rows, as by default they do only on large models."""

import pytest
import torch
from support import assert_same, clones
from torch import nn

import tadema
import tadema_kernels as tk
from tadema_kernels.backends import grid

TILE = 4096
# 17 tiles. A block's run begins and ends both inside rows and between them, and the last is short.
LENGTHS = [3 * TILE + 5, 1, TILE, 7, 2 * TILE - 1, 300, 6 * TILE, 2]


@pytest.fixture
def tiles_per_block(monkeypatch):
    monkeypatch.setattr(grid, "MIN_BLOCKS", 1)
    return lambda tiles: monkeypatch.setattr(grid, "MAX_TILES", tiles)


def mixed_list(kernel):
    """Neighbours differ in dtype, and every third is unaligned."""
    dtypes, offsets = [torch.float32, torch.bfloat16] * 4, [1, 0, 0, 1, 0, 0, 1, 0]
    return [
        kernel.randn(length + offset, dtype=dtype)[offset:]
        for length, dtype, offset in zip(LENGTHS, dtypes, offsets, strict=True)
    ]


@pytest.mark.parametrize("tiles", [2, 3, 16])
def test_each_element_is_averaged_once(kernel, tiles_per_block, tiles):
    tiles_per_block(tiles)
    shadows, params = mixed_list(kernel), mixed_list(kernel)
    expected = clones(shadows)
    tk.ema_update_(expected, params, 0.75, seed=1, backend="reference")
    kernel.ema_update_(shadows, params, 0.75, seed=1)
    assert_same(shadows, expected)


def test_each_row_of_a_block_keeps_its_own_settings_and_count(kernel, tiles_per_block):
    start, grads = mixed_list(kernel), mixed_list(kernel)

    def train(tiles):
        tiles_per_block(tiles)
        model = nn.ParameterList(clones(start))
        ema = tadema.EMA(model, 0.75, backend=kernel.backend)
        groups = [{"params": [param], "lr": 0.01 * (i + 1)} for i, param in enumerate(model)]
        optimizer = tadema.optim.AdamW(groups, ema=ema, backend=kernel.backend)
        for idle in (2, 4):  # a row with no gradient falls a step behind its neighbours
            for i, (param, grad) in enumerate(zip(model, grads, strict=True)):
                param.grad = None if i == idle else grad
            optimizer.step()
        return clones(model), clones(ema.shadows)

    one, several = train(1), train(5)
    assert_same(several, one)
    assert not any(map(torch.equal, one[0][::2], start[::2]))
