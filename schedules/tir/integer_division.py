"""Divides vectors of integers as floats, since no vector unit divides integers.

A quotient that is not whole is at least 1 / |b| from an integer, and rounding moves it by less if
`a` fits the significand. So truncating gives the exact result: in float32 for 16 bits, and in
float64 for 32. A vector of 64-bit values goes lane by lane only if one of them needs over 30 bits.
"""

import numpy as np
from tvm import ir, tirx

from qcompile.ops.rounding import let_all
from qcompile.schedules.tir.vectors import element_of, lane_count, peephole

_SMALL_BITS = 30  # so that no quotient overflows an int32


def _through_floats(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    dtype, lanes = element_of(a), lane_count(a)
    whole = "uint32" if dtype == "uint32" else "int32"
    real = "float32" if np.dtype(dtype).itemsize <= 2 else "float64"
    x, y = (each.astype(f"{whole}x{lanes}").astype(f"{real}x{lanes}") for each in (a, b))
    return (x / y).astype(f"{whole}x{lanes}").astype(str(a.ty))


def _of_64_bits(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    dtype = element_of(a)

    def excess(x: ir.Expr) -> ir.Expr:
        high, sign = (
            x >> tirx.Broadcast(tirx.const(count, dtype), lane_count(x))
            for count in (_SMALL_BITS, 63)
        )
        return high ^ sign if dtype == "int64" else high

    any_excess = tirx.call_llvm_pure_intrin(dtype, "llvm.vector.reduce.or", excess(a) | excess(b))
    is_small = tirx.EQ(any_excess, tirx.const(0, dtype))
    return tirx.if_then_else(is_small, _through_floats(a, b), tirx.Div(a, b))


def _replace(quotient: tirx.Div) -> ir.Expr:
    dtype, divisor = element_of(quotient), quotient.b
    # LLVM divides by a literal with a multiplication.
    is_literal = isinstance(divisor, tirx.Broadcast) and isinstance(divisor.value, tirx.IntImm)
    if "int" not in dtype or lane_count(quotient) == 1 or is_literal:
        return quotient
    return let_all([quotient.a, divisor], _of_64_bits if "64" in dtype else _through_floats)


divide_as_floats = peephole("DivideAsFloats", tirx.Div, _replace, order="post")
