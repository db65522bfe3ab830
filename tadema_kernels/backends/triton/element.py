# mypy: ignore-errors
# Triton reads annotations as instructions to its compiler, so the kernels carry only its own.
"""Number formats and rounding: csrc/element.h in Triton."""

import triton
import triton.language as tl

FLOAT64, FLOAT32, BFLOAT16, FLOAT16, BYTE, DTYPES = map(tl.constexpr, range(6))
BFLOAT16_MAX = tl.constexpr(float.fromhex("0x1.fep127"))
INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))


@triton.constexpr_function
def item_bytes(dtype):
    return (8, 4, 2, 2, 1)[dtype]


@triton.constexpr_function
def array_dtype(i, first, param):
    """Of a sweep's i-th array. Those from the third on are states: State in csrc/element.h."""
    return FLOAT32.value if i > 1 and param == FLOAT16.value else param if i else first


@tl.core.builtin
def _compiles_to_ptx(_semantic=None):
    """tl.target_info would ask about the machine's card, which need not be the target."""
    return tl.constexpr(_semantic.builder.options.backend_name == "cuda")


@tl.core.builtin
def _adds_in_pairs(_semantic=None):
    options = _semantic.builder.options
    return tl.constexpr(options.backend_name == "cuda" and int(options.arch[2:]) >= 100)


@triton.jit
def add_unfused(a, b):
    """From sm_100 on, fp32 is added in pairs, which Triton 3.6's ptxas fuses with a product."""
    if INTERPRETED:
        total = a + b
    elif _adds_in_pairs():
        total = tl.inline_asm_elementwise(
            "add.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], a.dtype, True, 1
        )
    else:
        total = a + b
    return total


@triton.jit
def opaque(x):
    """A 32-bit scalar whose origin NVIDIA's compiler cannot see.

    It would otherwise keep the parts of `x`, and running offsets made from it, in registers.
    """
    if not INTERPRETED:
        if _compiles_to_ptx():
            x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)
    return x


@triton.jit
def scramble(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def pointer(address, dtype: tl.constexpr, aligned: tl.constexpr):
    if dtype == FLOAT64:
        typed = address.to(tl.pointer_type(tl.float64))
    elif dtype == FLOAT32:
        typed = address.to(tl.pointer_type(tl.float32))
    elif dtype == BFLOAT16:  # as bits, since the interpreter's casts to bf16 truncate
        typed = address.to(tl.pointer_type(tl.uint16))
    elif dtype == FLOAT16:
        typed = address.to(tl.pointer_type(tl.float16))
    else:
        typed = address.to(tl.pointer_type(tl.uint8))
    if aligned:  # here, since a hint on the result of a call is lost when that is inlined
        typed = tl.multiple_of(typed, 16)
    return typed


@triton.jit
def widen(x, dtype: tl.constexpr, shadow_dtype: tl.constexpr):
    """`x` in the type in which the shadow's arithmetic is done."""
    if dtype == BFLOAT16:
        x = (x.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float64 if shadow_dtype == FLOAT64 else tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Rounds to nearest, ties to even."""
    if dtype == BFLOAT16 and not INTERPRETED:
        x = x.to(tl.bfloat16).to(tl.uint16, bitcast=True)
    elif dtype == BFLOAT16:
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF).to(tl.uint16)
    elif dtype == FLOAT16:
        x = x.to(tl.float16)
    return x


@triton.jit
def dither_at(turn):
    """Dither::fraction_at, in units of 2**-23."""
    return (turn * 0x9E3779B1).to(tl.int32, bitcast=True) >> 9 | 1


@triton.jit
def dither_of(x, fraction):
    """Dither::of."""
    scaled = x * tl.where(fraction < 0, 2.0**-23 - 2.0**-46, 2.0**-23)
    return fraction * (scaled.to(tl.uint32, bitcast=True) >> 23 << 23).to(tl.float32, bitcast=True)


@triton.jit
def rounding_noise(key, at):
    """For the elements whose places in their row are the sum of the three parts of `at`."""
    elements = (at[0].to(tl.int32) + at[1] + at[2]).to(tl.uint32)
    noise = key + elements * 0x9E3779B1
    return ((noise ^ noise >> 15) * 0x85EBCA6B) >> 16


@triton.jit
def round_stochastically(x, dtype: tl.constexpr, noise):
    if dtype == BFLOAT16:
        # What clamping takes off is put back, so that overflow and NaN are as in a cast. A
        # comparison would need predicate registers, and a step's loop has none to spare.
        clamped = tl.minimum(tl.maximum(x, -BFLOAT16_MAX), BFLOAT16_MAX)
        rounded = (clamped.to(tl.uint32, bitcast=True) + noise) >> 16 << 16
        result = narrow(rounded.to(tl.float32, bitcast=True) - (clamped - x), dtype)
    else:
        # fp16's subnormals are spaced as its first normal numbers are, so they are rounded there.
        lift = tl.where(tl.abs(x) < 2.0**-14, 2.0**-14, 0.0)
        lifted = (tl.abs(x) + lift).to(tl.uint32, bitcast=True) + (noise >> 3)
        magnitude = (lifted >> 13 << 13).to(tl.float32, bitcast=True) - lift
        rounded = magnitude.to(tl.uint32, bitcast=True) | x.to(tl.uint32, bitcast=True) >> 31 << 31
        result = narrow(
            tl.where(tl.abs(x) <= 65504, rounded.to(tl.float32, bitcast=True), x), dtype
        )
    return result


@triton.jit
def divide(a, b):
    """Triton's own fp32 division and root are approximate, and flush denormals."""
    if a.dtype == tl.float32:
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def root(x):
    if x.dtype == tl.float32:
        result = tl.sqrt_rn(x)
    else:
        result = tl.sqrt(x)
    return result
