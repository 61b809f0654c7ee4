"""Every rounding that decides a result's bits, as scalar expressions.

Schedules never restate these. Each float operation rounds once, to float32, on every target.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from tvm import ir, tirx

# Adding this to a float below 2**22 in size leaves the nearest integer, ties to even, in the low
# bits of the sum. Beyond that size the bits still grow with the value, so they saturate rightly.
_MAGIC = np.float32(1.5 * 2**23)
MAGIC_BITS = int(_MAGIC.view(np.int32))
# Adding an integer up to 2**23 to these bits gives the float that is so much above 2**23.
RECTIFIED_BITS = int(np.float32(2**23).view(np.int32))
# Scaled values below these sizes fit an int16 or an int32, with room for a zero point and for
# rounding errors.
INT16_LIMIT, INT32_LIMIT = 2**15 - 2**9, 2**30


def f32(value: float) -> ir.Expr:
    return tirx.const(float(np.float32(value)), "float32")


def f64(value: ir.Expr | float) -> ir.Expr:
    if isinstance(value, ir.Expr):
        return value.astype("float64")
    return tirx.const(float(value), "float64")


def scalar_type(value: ir.Expr) -> str:
    return str(value.ty)


def let(value: ir.Expr, body: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    """`body(value)` with the value named, so that using it twice does not double the expression."""
    if isinstance(value, ir.Var | ir.Constant):
        return body(value)
    if (dtype := scalar_type(value)) in ("int32", "int64"):
        # TVM takes these for indices and expands their names, in a time exponential in their depth.
        return let(tirx.reinterpret(f"u{dtype}", value), lambda v: body(tirx.reinterpret(dtype, v)))
    name = tirx.Var("t", dtype)
    return tirx.Let(name, value, body(name))


def let_all(values: Sequence[ir.Expr], body: Callable[..., ir.Expr]) -> ir.Expr:
    """`body(*values)` with each value named."""
    if not values:
        return body()
    return let(values[0], lambda first: let_all(values[1:], partial(body, first)))


def fenced(x: ir.Expr) -> ir.Expr:
    """The float `x`, computed as written: LLVM merges it into nothing that follows."""
    return tirx.call_llvm_pure_intrin(scalar_type(x), "llvm.arithmetic.fence", x)


def product(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """a * b, fenced so that no target contracts it and a later sum into an FMA."""
    return fenced(a * b)


def away(x: ir.Expr) -> ir.Expr:
    """The nearest whole number, ties away from zero."""
    return tirx.call_llvm_pure_intrin(scalar_type(x), "llvm.round", x)


def is_nan(x: ir.Expr) -> ir.Expr:
    """By its bits, since TVM's own test makes a whole loop scalar."""
    return (tirx.reinterpret("int32", x) & (2**31 - 1)) > int(np.float32("inf").view(np.int32))


def with_sign_of(x: ir.Expr, magnitude: ir.Expr) -> ir.Expr:
    sign = tirx.reinterpret("int32", x) & tirx.const(-(2**31), "int32")
    return tirx.reinterpret("float32", tirx.reinterpret("int32", magnitude) | sign)


def nearest(x: ir.Expr) -> ir.Expr:
    """The nearest integral value, ties to even. From 2**23 up, every float is one."""

    def of_magnitude(a: ir.Expr) -> ir.Expr:
        return tirx.Select(a < f32(2**23), a + f32(2**23) + f32(-(2**23)), a)

    return let(x, lambda v: with_sign_of(v, let(tirx.abs(v), of_magnitude)))


def larger(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """The maximum, and `a` on a tie or a NaN."""
    if "int" in scalar_type(a):
        return tirx.Max(a, b)
    return let(a, lambda x: let(b, lambda y: tirx.Select(x < y, y, x)))


def smaller(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """The minimum, and `a` on a tie or a NaN."""
    if "int" in scalar_type(a):
        return tirx.Min(a, b)
    return let(a, lambda x: let(b, lambda y: tirx.Select(y < x, y, x)))


def saturate(wide: ir.Expr, dtype: str) -> ir.Expr:
    """An integer as the nearest value of a narrower type."""
    limits = np.iinfo(dtype)
    low, high = (tirx.const(int(end), scalar_type(wide)) for end in (limits.min, limits.max))
    return tirx.Max(tirx.Min(wide, high), low).astype(dtype)


def clamp(x: ir.Expr, low: ir.Expr, high: ir.Expr) -> ir.Expr:
    """NaN stays, and `low` wins over a `high` that is below it."""
    return larger(smaller(x, high), low)


def nearest_int32(scaled: ir.Expr) -> ir.Expr:
    """The nearest int32, ties to even, up to a size of 2**17. Others and NaN land beyond that."""
    # The lower bound keeps the sum positive and catches NaN; it also keeps a product from fusing
    # with the sum.
    bits = tirx.reinterpret("int32", larger(f32(-(2**17)), scaled) + f32(float(_MAGIC)))
    return bits - MAGIC_BITS


def to_quantized(scaled: ir.Expr, zero: ir.Expr) -> ir.Expr:
    """Rounds ties to even, adds `zero` and saturates to its 8- or 16-bit type.

    NaN gives the lowest value, as in ONNX Runtime.
    """
    return saturate(nearest_int32(scaled) + zero.astype("int32"), scalar_type(zero))


def quantize(
    x: ir.Expr, scale: ir.Expr, zero: ir.Expr, high: float = 0.0, low: float = 0.0
) -> ir.Expr:
    """even(x / scale) + zero: a true division, since a reciprocal would round otherwise.

    `high` and `low` are two parts of the reciprocal, if those are proven to give the same result.
    """
    if not high:
        return to_quantized(x / scale, zero)

    def quotient(v: ir.Expr) -> ir.Expr:
        return tirx.call_llvm_pure_intrin("float32", "llvm.fma", v, f32(high), v * f32(low))

    return to_quantized(let(x, quotient), zero)


def quantize_away(scaled: ir.Expr, zero: ir.Expr) -> ir.Expr:
    """Rounds ties away from zero, adds `zero` and saturates. NaN gives the lowest value."""
    dtype = scalar_type(scaled)
    # Just under a half, since adding a whole one would carry the float below a tie over it.
    half = float(np.nextafter(np.array(0.5, dtype), np.array(0, dtype)))
    up, down, high, low, origin = (
        tirx.const(value, dtype) for value in (half, -half, 2.0**17, -(2.0**17), 0.0)
    )
    nudged = let(
        smaller(high, larger(low, scaled)), lambda x: x + tirx.Select(x < origin, down, up)
    )
    return saturate(nudged.astype("int32") + zero.astype("int32"), scalar_type(zero))


def hybrid_zero_point(low: ir.Expr, high: ir.Expr) -> ir.Expr:
    """LiteRT's int8 zero point for values from `low` <= 0 to `high` >= 0.

    It is worked out in float64, from the end that is nearer to zero. That decides the tie which
    every symmetric range makes.
    """

    def from_nearer_end(below: ir.Expr, above: ir.Expr) -> ir.Expr:
        low_is_nearer = f64(128) + tirx.abs(below) < f64(127) + above
        return tirx.Select(low_is_nearer, f64(-128) - below, f64(127) - above)

    def of_range(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        zero = let(
            (b - a).astype("float64") / f64(255),
            lambda scale: let_all(
                [end.astype("float64") / scale for end in (a, b)], from_nearer_end
            ),
        )
        return quantize_away(zero, tirx.const(0, "int8"))

    return let_all([low, high], of_range)


def centered(q: ir.Expr, zero: ir.Expr) -> ir.Expr:
    """q - zero, in a type that holds it."""
    wide = "int64" if scalar_type(q) == "int64" else "int32"
    return q.astype(wide) - zero.astype(wide)


def dequantize(
    q: ir.Expr, scale: ir.Expr, zero: ir.Expr, symmetric: bool = False, exact: bool = False
) -> ir.Expr:
    """If `symmetric`, the zero point is 0. A product that is `exact` may join a later sum."""
    real = centered(q, tirx.const(0, scalar_type(q)) if symmetric else zero).astype("float32")
    return real * scale if exact else product(real, scale)


def requantize(
    acc: ir.Expr,
    multiplier: ir.Expr,
    zero: ir.Expr,
    correction: ir.Expr | None = None,
    *,
    shrinks: bool = False,
    magic: bool = False,
    fits_int16: bool = False,
    even_zero: bool = False,
) -> ir.Expr:
    """The `fp32` rounding of ONNX Runtime and XNNPACK: even(f32(acc) * multiplier) + zero.

    The flags are facts that allow fewer instructions. A product that `shrinks` to fit an int32
    needs no bounds before it is converted. With `magic`, `acc` holds `MAGIC_BITS` as well.
    A product that `fits_int16` is rounded by an addition, which an `even_zero` can join without
    moving the ties.

    With a `correction`, `acc` holds `RECTIFIED_BITS` and the zero point is the lowest value. Adding
    -2**23 times the multiplier in a fused multiply-add then rounds just as the product does.
    """
    if correction is not None:
        terms = tirx.reinterpret("float32", acc), multiplier, correction
        scaled = tirx.call_llvm_pure_intrin("float32", "llvm.fma", *terms)
        above = saturate(tirx.call_llvm_pure_intrin("int32", "llvm.lrint", scaled), "uint8")
        is_signed = scalar_type(zero) == "int8"
        return tirx.reinterpret("int8", above ^ tirx.const(128, "uint8")) if is_signed else above
    real = tirx.reinterpret("float32", acc) - f32(float(_MAGIC)) if magic else acc.astype("float32")
    scaled = real * multiplier
    if fits_int16:
        addend = f32(float(_MAGIC)) + zero.astype("float32") if even_zero else f32(float(_MAGIC))
        half = tirx.reinterpret("int32", fenced(scaled) + fenced(addend)).astype("int16")
        return saturate(half if even_zero else half + zero.astype("int16"), scalar_type(zero))
    if not shrinks:
        return to_quantized(scaled, zero)
    nearest_integer = tirx.call_llvm_pure_intrin("int32", "llvm.lrint", scaled)
    return saturate(nearest_integer + zero.astype("int32"), scalar_type(zero))


def truncate(x: ir.Expr, dtype: str) -> ir.Expr:
    """A float cast to an integer type: toward zero, NaN as 0, and saturating at 32 or 64 bits.

    Narrower types keep the low bits of the 32-bit result, as ONNX Runtime's do.
    """
    wide = dtype if np.dtype(dtype).itemsize >= 4 else "int32"
    limits = np.iinfo(wide)
    top = np.nextafter(np.float32(limits.max), np.float32(0))

    def convert(v: ir.Expr) -> ir.Expr:
        bounded = smaller(f32(top), larger(f32(limits.min), v))
        return tirx.Select(is_nan(v), f32(0), bounded).astype(wide).astype(dtype)

    return let(x, convert)
