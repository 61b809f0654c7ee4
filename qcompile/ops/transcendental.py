"""exp, log, tanh and erf from float32 arithmetic alone, so that every target gives the same bits.

Each is a short series on a reduced range, good to a few units in the last place.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import ir, tirx

from qcompile.ops.rounding import (
    clamp,
    f32,
    let,
    product,
    smaller,
    with_sign_of,
)

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to an integer, which ends up in the low bits with two exponents' biases.
_SHIFT = 1.5 * 2**23 + 2 * 127


def polynomial(x: ir.Expr, coefficients: Sequence[float]) -> ir.Expr:
    """Horner's rule; the constant term comes first."""
    total = f32(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = product(total, x) + f32(coefficient)
    return total


def _float_with_exponent(biased: ir.Expr) -> ir.Expr:
    return tirx.reinterpret("float32", biased << tirx.const(23, "uint32"))


def exp(x: ir.Expr) -> ir.Expr:
    """2**n * exp(r), where x = n ln 2 + r. NaN goes through every operation, and so stays."""

    def scaled(v: ir.Expr, shifted: ir.Expr, n: ir.Expr) -> ir.Expr:
        r = v - product(n, f32(_LN2_HIGH)) - product(n, f32(_LN2_LOW))
        series = let(r, lambda r: polynomial(r, [1 / math.factorial(k) for k in range(8)]))
        # Scale in two halves, because 2**n itself can be out of range when the result is not.
        both = tirx.reinterpret("uint32", shifted)
        half = both >> tirx.const(1, "uint32")
        return product(
            product(series, _float_with_exponent(half)), _float_with_exponent(both - half)
        )

    def bounded(v: ir.Expr) -> ir.Expr:
        return let(
            product(v, f32(1 / math.log(2))) + f32(_SHIFT),
            lambda shifted: let(shifted + f32(-_SHIFT), partial(scaled, v, shifted)),
        )

    return let(clamp(x, f32(-104), f32(89)), bounded)


def log(x: ir.Expr) -> ir.Expr:
    """n ln 2 + 2 atanh((m - 1) / (m + 1)), where x = 2**n * m and m is within sqrt 2 of 1."""
    half_root = int(np.float32(math.sqrt(0.5)).view(np.int32))

    def from_parts(m: ir.Expr, n: ir.Expr) -> ir.Expr:
        def series(s: ir.Expr) -> ir.Expr:
            odd_terms = [2 / (2 * k + 1) for k in range(6)]
            return product(s, let(product(s, s), lambda square: polynomial(square, odd_terms)))

        small = let((m - f32(1)) / (m + f32(1)), series) + product(n, f32(_LN2_LOW))
        return small + product(n, f32(_LN2_HIGH))

    def of_positive(v: ir.Expr) -> ir.Expr:
        subnormal = v < f32(2**-126)
        bits = tirx.reinterpret("int32", tirx.Select(subnormal, product(v, f32(2**23)), v))

        def split(offset: ir.Expr) -> ir.Expr:
            m = tirx.reinterpret("float32", (offset & (2**23 - 1)) + half_root)
            n = ((offset >> 23) - tirx.Select(subnormal, 23, 0)).astype("float32")
            return let(m, lambda m: let(n, lambda n: from_parts(m, n)))

        return let(bits - half_root, split)

    def of_any(v: ir.Expr) -> ir.Expr:
        positive = tirx.Select(v < f32(math.inf), of_positive(v), v)
        other = tirx.Select(v == f32(0), f32(-math.inf), f32(math.nan))
        return tirx.Select(v > f32(0), positive, other)

    return let(x, of_any)


def sigmoid(x: ir.Expr) -> ir.Expr:
    return f32(1) / (f32(1) + exp(negative(x)))


def negative(x: ir.Expr) -> ir.Expr:
    """-x by its sign bit, which unlike 0 - x is right for zero."""
    return tirx.reinterpret("float32", tirx.reinterpret("int32", x) ^ tirx.const(-(2**31), "int32"))


def tanh(x: ir.Expr) -> ir.Expr:
    """Taylor's series near zero, where 1 - 2 / (exp(2x) + 1) would cancel."""
    terms = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075]

    def of_magnitude(a: ir.Expr) -> ir.Expr:
        near = product(a, let(product(a, a), lambda square: polynomial(square, terms)))
        return tirx.Select(a < f32(0.4), near, f32(1) - f32(2) / (exp(a + a) + f32(1)))

    return let(x, lambda v: with_sign_of(v, let(tirx.abs(v), of_magnitude)))


def erf(x: ir.Expr) -> ir.Expr:
    """Minimax fits: of erf(a) / a in a**2 below 1, and of erfc(a)**(1 / 8) in a - 1.5 up to 4."""
    near = [1.1283791, -0.37612325, 0.1128018, -0.0267113, 4.917536e-3, -5.6313525e-4]
    far = [0.6550383, -0.28729957, -0.010082452, 0.020727498, -5.3972675e-4, -1.1211005e-3]
    far += [1.4987764e-4]

    def squared(value: ir.Expr) -> ir.Expr:
        return let(value, lambda v: product(v, v))

    def of_magnitude(a: ir.Expr) -> ir.Expr:
        # This minimum is one instruction because it drops NaN, which takes the other branch.
        root = let(smaller(f32(4), a) - f32(1.5), lambda t: polynomial(t, far))
        small = product(a, let(product(a, a), lambda square: polynomial(square, near)))
        return tirx.Select(a >= f32(1), f32(1) - squared(squared(squared(root))), small)

    # Clearing a sign that is clear already turns two instructions into one bitwise select.
    return let(x, lambda v: with_sign_of(v, tirx.abs(let(tirx.abs(v), of_magnitude))))
