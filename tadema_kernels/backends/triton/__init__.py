"""The Triton back end. Importing this imports Triton."""

import functools
import struct
from typing import Any

import triton
from triton.compiler import ASTSource

from .kernel import tadema_update
from .rules import BY_NUMBER
from .tick import tadema_tick

INTERPRETED = bool(triton.knobs.runtime.interpret)
# Not autotuned, since every trial would apply the update again. `make gpu-sweep` measures it.
WARPS = 8  # of 32 threads; a card with wider ones gets the same threads in fewer
_FP64_PARAM_KINDS = sum(1 << 5 * shadow for shadow in range(4))
# `Job` in csrc/step.h, as 64-bit words: the Step, the Rate's fields, and then a weight a shadow.
_STEP_WORDS, _RATE_WORDS = 7, 9
_WEIGHTS_START = _STEP_WORDS + _RATE_WORDS


def _constants(rule: int, shadows: int, kinds: int, warps: int) -> tuple[Any, ...]:
    """The kernel's compile-time arguments."""
    return (*BY_NUMBER[rule], shadows, kinds, 32 * warps)


def _register_cap(rule: int, shadows: int, kinds: int) -> int:
    """48, 64, 80 and 128 let a multiprocessor hold five to two blocks of 256 threads."""
    if rule:
        return 128 if kinds & _FP64_PARAM_KINDS else 80  # an fp64 step would spill
    return 48 if kinds.bit_count() + shadows <= 6 else 64


def compile_kernel(rule: int, shadows: int, kinds: int, warps: int, target: Any = None) -> Any:
    """For the current card, unless `target` is given.

    Every argument is an int64, so no value can make Triton compile again. That would stall
    training, and a CUDA graph's capture must find the kernel that its warm-up compiled.
    """
    tuples = [("i64",) * words for words in (_STEP_WORDS, _RATE_WORDS, max(shadows, 1))]
    constants = _constants(rule, shadows, kinds, warps)
    names = tadema_update.arg_names
    types = ["i64"] * 4 + tuples + ["constexpr"] * len(constants)
    source = ASTSource(
        tadema_update,
        signature=dict(zip(names, types, strict=True)),
        constexprs=dict(zip(names[-len(constants) :], constants, strict=True)),
    )
    target = target or triton.runtime.driver.active.get_current_target()
    # Without fused multiply-adds the bits are those of the other back ends.
    options = {"num_warps": 32 * warps // target.warp_size, "enable_fp_fusion": False}
    if target.backend == "cuda":
        options["maxnreg"] = _register_cap(rule, shadows, kinds)
    return triton.compile(source, target, options)


@functools.cache
def _kernel(device: int, *variant: int) -> tuple[Any, tuple[Any, ...]]:
    """A compiled kernel is loaded on one device. Launching it skips Triton's own look-up."""
    return tadema_update if INTERPRETED else compile_kernel(*variant), _constants(*variant)


def launch(
    device: int,
    stream: int,
    table: int,
    size: int,
    shadows: int,
    tiles: int,
    tiles_per_block: int,
    job: bytes,
    kinds: int,
) -> None:
    """Runs the rows at the address `table`, whose device must be the current one."""
    count = _WEIGHTS_START + (shadows or 1)
    words = struct.unpack_from(f"{count}q", job.ljust(8 * count, b"\0"))
    step, rate = words[:_STEP_WORDS], words[_STEP_WORDS:_WEIGHTS_START]
    kernel, constants = _kernel(device, step[0], shadows, kinds, WARPS)
    arguments = (table, size, tiles, tiles_per_block, step, rate, words[_WEIGHTS_START:])
    kernel[-(-tiles // tiles_per_block), 1, 1](*arguments, *constants, stream=stream)


def compile_tick(count: int, target: Any = None) -> Any:
    types = ["i64"] * 3 + [("i64",) * count, "constexpr"]
    signature = dict(zip(tadema_tick.arg_names, types, strict=True))
    source = ASTSource(tadema_tick, signature, {"COUNT": count})
    return triton.compile(source, target, {"num_warps": 1})


@functools.cache
def _tick_kernel(device: int, count: int) -> Any:
    return compile_tick(count)


def tick(device: int, stream: int, result: int, skip: int, skip_type: int, *clocks: int) -> None:
    kernel = _tick_kernel(device, len(clocks))
    kernel[1, 1, 1](result, skip, skip_type, clocks, len(clocks), stream=stream)
