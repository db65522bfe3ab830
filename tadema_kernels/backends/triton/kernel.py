# mypy: ignore-errors
# Triton reads annotations as instructions to its compiler, so the kernels carry only its own.
"""The optimizer step and the averages, as one Triton kernel over the table of csrc/row.h.

S and P are the dtypes of a row's shadows and of its parameter. Loops are written with `while`,
since Triton 3.6's interpreter cannot take the `range` of a tensor under NumPy 2.4 and later.
"""

import triton
import triton.language as tl

from .element import (
    BFLOAT16,
    BYTE,
    DTYPES,
    FLOAT64,
    add_unfused,
    array_dtype,
    dither_of,
    item_bytes,
    narrow,
    opaque,
    pointer,
    round_stochastically,
    rounding_noise,
    scramble,
    widen,
)
from .rate import COPY, SKIP, as_pointer, mode_and_dither, pick, read_scalar, resolve
from .rules import store

TILE = tl.constexpr(4096)
FIRST_BLOCK, _, LENGTH, INDEX, KIND, COPIED, GROUP, SLOT, PARAM, GRAD, STATES = map(
    tl.constexpr, range(11)
)
SHADOWS = tl.constexpr(13)


@triton.jit
def _sweep(
    OPERATION: tl.constexpr, arrays, operands, first, count,
    RULE: tl.constexpr, S: tl.constexpr, P: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """Applies OPERATION to `count` elements of the arrays at these addresses, from `first` on.

    Aligned arrays go in packs, each 128 bits of the widest. The last few elements, or all of an
    unaligned row, go singly. Five arrays take fewer at a time, or registers would spill.

    A pack is a row of a 2-D tensor. Triton gives tensors of one shape the widest access that any of
    them allows, so with flat ones it would have to move data between threads.
    """
    WIDEST: tl.constexpr = min(S, array_dtype(len(arrays) - 1, S, P))
    PACK: tl.constexpr = min(16 // item_bytes(WIDEST), 16 if len(arrays) < 5 else 4)
    PACKS: tl.constexpr = min(THREADS * (2 if len(arrays) == 2 else 1), TILE // PACK)
    SINGLES: tl.constexpr = 4 if len(arrays) < 5 else 2
    addresses = arrays[0]
    for i in tl.static_range(1, len(arrays)):
        addresses |= arrays[i]

    packs = tl.where(addresses & 15 == 0, count // PACK, 0)
    # The single elements go first, so that the addresses need no registers during the packs.
    lanes, strides = tl.arange(0, THREADS)[None, :], THREADS * tl.arange(0, SINGLES)[:, None]
    start = packs * PACK
    while start < count:
        at, mask = (first + start, lanes, strides), lanes < count - start - strides
        OPERATION(_pointers(arrays, at, S, P, False), operands, at, mask, RULE, S, P)
        start += SINGLES * THREADS
    pack, items = tl.arange(0, PACKS)[:, None], tl.arange(0, PACK)[None, :]
    start = packs * 0
    while start < packs:
        at = first + start * PACK, pack * PACK, items
        OPERATION(_pointers(arrays, at, S, P, True), operands, at, pack < packs - start, RULE, S, P)
        start += PACKS


@triton.jit
def _pointers(arrays, at, S: tl.constexpr, P: tl.constexpr, ALIGNED: tl.constexpr):
    """The first array holds S, the second P, and any others the states of a P.

    The scalar part of `at` is added to the address, not to the pointer, and the others one by one.
    A thread's accesses to an array then share one pair of registers.
    """
    pointers = ()
    for i in tl.static_range(len(arrays)):
        address = arrays[i] + at[0] * item_bytes(array_dtype(i, S, P))
        pointers += (pointer(address, array_dtype(i, S, P), ALIGNED) + at[1] + at[2],)
    return pointers


@triton.jit
def _step(pointers, operands, at, mask, RULE: tl.constexpr, S: tl.constexpr, P: tl.constexpr):
    """The arrays are the parameter, the gradient and the states."""
    lr, penalty, shrink, grad_factor, unscale, count, constants = operands
    stored = [tl.load(array, mask) for array in pointers]
    if unscale != 1:  # torch's optimizers leave the gradient unscaled
        tl.store(pointers[1], narrow(unscale * widen(stored[1], P, P), P), mask)
    wide = [widen(values, P, P) for values in stored]
    p, g = wide[0], grad_factor * wide[1]
    g = tl.where(penalty != 0, g + penalty * p, g)  # a product with 0 would turn -inf into NaN
    key = scramble(opaque(count.to(tl.uint32)))
    noise = tl.where(key != 0, rounding_noise(key, at), 0x8000)  # see csrc/step.h
    direction = RULE(g, wide[2:], constants, (pointers[2:], mask, noise), array_dtype(2, S, P))
    store((pointers, mask, noise), 0, shrink * p - lr * direction, P)


@triton.jit
def _row_step(row, step, CONSTANTS: tl.constexpr, P: tl.constexpr):
    """Whether the row takes a step, and its constants: RowStep::of in csrc/step.h."""
    _rule, groups, counts, grad_scale, scale_type, found_inf, inf_type = step
    real: tl.constexpr = tl.float64 if P == FLOAT64 else tl.float32
    active, unscale = tl.load(row + GRAD) != 0, tl.full((), 1, tl.float64)
    if found_inf != 0:
        active &= read_scalar(found_inf, inf_type, 0) == 0
    if grad_scale != 0:
        unscale = 1 / read_scalar(grad_scale, scale_type, 0)
    group = as_pointer(groups, tl.float64) + 8 * tl.load(row + GROUP)
    lr, decay, decoupled = tl.load(group), tl.load(group + 1), tl.load(group + 2) != 0
    penalty = tl.where(decoupled, 0.0, decay).to(real)
    shrink = tl.where(decoupled, 1 - lr * decay, 1.0).to(real)
    grad_factor = tl.where(tl.load(group + 3) != 0, -unscale, unscale).to(real)
    count = tl.load(as_pointer(counts, tl.float32) + tl.load(row + SLOT), active, 0)
    constants = CONSTANTS(group + 4, count.to(tl.float64) + 1, real)
    return active, (lr.to(real), penalty, shrink, grad_factor, unscale.to(real), count, constants)


@triton.jit
def _step_tile(
    row, first, count, operands,
    RULE: tl.constexpr, STATE_COUNTS: tl.constexpr, P: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """There is a loop for each number of states that the rule allows."""
    arrays = tl.load(row + PARAM), tl.load(row + GRAD)
    states = tl.load(row + STATES), tl.load(row + STATES + 1), tl.load(row + STATES + 2)
    used = (states[0] != 0).to(tl.int32) + (states[1] != 0) + (states[2] != 0)
    for N in tl.static_range(4):
        if (STATE_COUNTS >> N) & 1:
            if used == N:
                _sweep(_step, arrays + states[:N], operands, first, count, RULE, P, P, THREADS)


@triton.jit
def _copy(pointers, operands, at, mask, RULE: tl.constexpr, S: tl.constexpr, P: tl.constexpr):
    shadow, param = pointers
    value = tl.load(param, mask)
    if S != P:
        value = narrow(widen(value, P, S), S)
    tl.store(shadow, value, mask)


@triton.jit
def _average(pointers, operands, at, mask, RULE: tl.constexpr, S: tl.constexpr, P: tl.constexpr):
    shadow, param = pointers
    factor, key, dither = operands
    s, p = widen(tl.load(shadow, mask), S, S), widen(tl.load(param, mask), P, S)
    gap = p - s
    increment = factor * gap
    if S != FLOAT64:
        increment = add_unfused(increment, dither_of(s, dither))
    moved = tl.where(factor < 0, p, s) + increment  # from the nearer end
    result = tl.where((gap < gap + gap) | (gap > gap + gap), moved, p)  # finite, and not 0
    if S >= BFLOAT16:
        result = round_stochastically(result, S, rounding_noise(key, at))
    tl.store(shadow, result, mask)


@triton.jit
def _average_tile(
    row, first, count, blends,
    AVERAGES: tl.constexpr, S: tl.constexpr, P: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    key, modes, floats, doubles = blends
    key = scramble(key ^ tl.load(row + INDEX).to(tl.uint32))
    param, copied = tl.load(row + PARAM), tl.load(row + COPIED) != 0
    for k in range(AVERAGES):
        shadow = tl.load(row + SHADOWS + k)
        mode, dither = mode_and_dither(opaque(pick(modes, k, AVERAGES)))
        if (mode != SKIP) & (shadow != 0):
            if copied | (mode == COPY) | (S == BYTE):
                _sweep(_copy, (shadow, param), None, first, count, None, S, P, THREADS)
            elif S != BYTE:
                factor = pick(doubles if S == FLOAT64 else floats, k, AVERAGES)
                operands = factor, key, dither
                _sweep(_average, (shadow, param), operands, first, count, None, S, P, THREADS)


@triton.jit
def _update_row(
    row, tile, end, step, blends,
    CONSTANTS: tl.constexpr, RULE: tl.constexpr, STATE_COUNTS: tl.constexpr,
    AVERAGES: tl.constexpr, S: tl.constexpr, P: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """The row's tiles from `tile` to `end`. Each takes every stage while it is in the cache."""
    STEPS: tl.constexpr = RULE is not None and P != BYTE
    if STEPS:
        active, operands = _row_step(row, step, CONSTANTS, P)
    while tile < end:
        first = opaque(tile - tl.load(row + FIRST_BLOCK).to(tl.int32)).to(tl.int64) * TILE
        count = tl.minimum(tl.load(row + LENGTH) - first, TILE).to(tl.int32)
        if STEPS:
            if active:
                _step_tile(row, first, count, operands, RULE, STATE_COUNTS, P, THREADS)
            tl.debug_barrier()  # the averages read the new weights, perhaps another thread's
        if AVERAGES > 0:
            _average_tile(row, first, count, blends, AVERAGES, S, P, THREADS)
        tile += 1


@triton.jit
def _find_row(rows, size, tile, WIDTH: tl.constexpr):
    low, high = tile * 0, size.to(tl.int32)
    while high - low > 1:
        middle = (low + high) >> 1
        reached = tl.load(rows + middle.to(tl.int64) * WIDTH + FIRST_BLOCK) <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low


@triton.jit
def tadema_update(
    table, size, tiles, tiles_per_block, step, rate, weights,
    CONSTANTS: tl.constexpr, RULE: tl.constexpr, STATE_COUNTS: tl.constexpr,
    AVERAGES: tl.constexpr, KINDS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """A block takes a run of tiles, across rows. It searches once, and then walks the table."""
    blends = resolve(rate, weights, max(AVERAGES, 1))
    first_tile = tl.program_id(0) * tiles_per_block.to(tl.int32)
    end = tl.minimum(first_tile + tiles_per_block, tiles).to(tl.int32)
    rows = as_pointer(table, tl.int64)
    first_row = _find_row(rows, size, first_tile, SHADOWS + AVERAGES)
    # Only the kinds that the table holds are compiled. Each walks the rows for itself: in one walk,
    # the values that every kind's loops keep in registers would all be live at once.
    for S in tl.static_range(DTYPES):
        for P in tl.static_range(DTYPES):
            if (KINDS >> DTYPES.value * S + P) & 1:
                index, tile = first_row, first_tile
                while tile < end:
                    row = rows + opaque(index).to(tl.int64) * (SHADOWS + AVERAGES)
                    stop = tl.load(row + FIRST_BLOCK) + tl.cdiv(tl.load(row + LENGTH), TILE)
                    stop = opaque(tl.minimum(stop.to(tl.int32), end))
                    if tl.load(row + KIND) == DTYPES * S + P:
                        _update_row(
                            row, tile, stop, step, blends,
                            CONSTANTS, RULE, STATE_COUNTS, AVERAGES, S, P, THREADS,
                        )  # fmt: skip
                    index, tile = index + 1, stop
