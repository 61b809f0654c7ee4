"""Relax's elementwise ops, on float32, integers and booleans, each defined for any input."""

import math
import operator
from collections.abc import Callable
from functools import partial

from tvm import ir, tirx

from qcompile.ops import rounding, transcendental
from qcompile.ops.registry import DEFINITIONS, elementwise
from qcompile.ops.rounding import f32, let, scalar_type


def _is_float(x: ir.Expr) -> bool:
    return scalar_type(x).startswith("float")


def _like(x: ir.Expr, value: int) -> ir.Expr:
    return tirx.const(value, scalar_type(x))


def _as_written(combine: Callable[[ir.Expr, ir.Expr], ir.Expr], a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Names float operands, since TVM would take (a + b) - b for a, and NaN == NaN for true."""
    return let(a, lambda x: let(b, partial(combine, x))) if _is_float(a) else combine(a, b)


def _multiply(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return rounding.product(a, b) if _is_float(a) else a * b


def _integer_division(
    divide: Callable[[ir.Expr, ir.Expr], ir.Expr], a: ir.Expr, b: ir.Expr
) -> ir.Expr:
    """Divides by 1 in the two cases that would trap: by zero, and the lowest value by -1."""

    def safe(x: ir.Expr, y: ir.Expr) -> ir.Expr:
        traps = y == _like(y, 0)
        if scalar_type(y).startswith("int"):
            # Not a test for equality, which TVM takes to be false for the lowest int32.
            is_lowest = x < tirx.min_value(scalar_type(x)) + _like(x, 1)
            traps = tirx.any(traps, tirx.all(y == _like(y, -1), is_lowest))
        return divide(x, tirx.Select(traps, _like(y, 1), y))

    return let(a, lambda x: let(b, lambda y: safe(x, y)))


def _divide(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return a / b if _is_float(a) else _integer_division(tirx.truncdiv, a, b)


def _shift_count(count: ir.Expr) -> ir.Expr:
    """It wraps around at the type's width."""
    return count & _like(count, count.ty.dtype.bits - 1)


def _negative(x: ir.Expr) -> ir.Expr:
    if scalar_type(x).startswith("uint"):
        return ~x + _like(x, 1)  # TVM takes an unsigned 0 - x for 0
    return transcendental.negative(x) if _is_float(x) else _like(x, 0) - x


def _sign(x: ir.Expr) -> ir.Expr:
    if scalar_type(x).startswith("uint"):
        return tirx.Min(x, _like(x, 1))
    zero, one, minus_one = _like(x, 0), _like(x, 1), _like(x, -1)
    return let(x, lambda v: tirx.Select(v > zero, one, tirx.Select(v < zero, minus_one, v)))


def _not(x: ir.Expr) -> ir.Expr:
    # Through an integer, since TVM would invert a comparison, which is wrong for NaN.
    return (x.astype("int32") ^ 1).astype("bool")


def _equal(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    # TVM would compare vectors of booleans with a float instruction.
    if scalar_type(a) == "bool":
        return tirx.EQ(a.astype("int32"), b.astype("int32"))
    return _as_written(tirx.EQ, a, b)


def _not_equal(a: ir.Expr, b: ir.Expr) -> ir.Expr:
    return _not(_equal(a, b))


def _astype(x: ir.Expr, dtype: object) -> ir.Expr:
    wanted = str(dtype)
    if wanted == "bool":
        return _not_equal(x, _like(x, 0))
    if _is_float(x) and not wanted.startswith("float"):
        return rounding.truncate(x.astype("float32"), wanted)
    return x.astype(wanted)


def _power(base: ir.Expr, exponent: ir.Expr) -> ir.Expr:
    """exp(y log |x|), with the sign that an integer exponent gives to a negative base."""

    def raised(x: ir.Expr, y: ir.Expr) -> ir.Expr:
        size = transcendental.exp(rounding.product(y, transcendental.log(tirx.abs(x))))
        half = rounding.product(y, f32(0.5))
        parity = tirx.Select(tirx.floor(half) == half, f32(1), f32(-1))
        sign = tirx.Select(
            x < f32(0), tirx.Select(tirx.floor(y) == y, parity, f32(math.nan)), f32(1)
        )
        return tirx.Select(y == f32(0), f32(1), rounding.product(sign, size))

    return let(base, lambda x: let(exponent, lambda y: raised(x, y)))


_ELEMENTS: dict[str, Callable[..., ir.Expr]] = {
    "add": operator.add,
    "subtract": partial(_as_written, operator.sub),
    "multiply": _multiply,
    "divide": _divide,
    "left_shift": lambda x, count: x << _shift_count(count),
    "right_shift": lambda x, count: x >> _shift_count(count),
    "bitwise_and": operator.and_,
    "maximum": rounding.larger,
    "minimum": rounding.smaller,
    "negative": _negative,
    "abs": lambda x: let(x, tirx.abs),
    "sign": _sign,
    "floor": tirx.floor,
    "ceil": tirx.ceil,
    "round": rounding.nearest,
    "sqrt": tirx.sqrt,
    "power": _power,
    "exp": transcendental.exp,
    "log": transcendental.log,
    "sigmoid": transcendental.sigmoid,
    "tanh": transcendental.tanh,
    "erf": transcendental.erf,
    "equal": _equal,
    "not_equal": _not_equal,
    "less": tirx.LT,
    "less_equal": tirx.LE,
    "greater": tirx.GT,
    "greater_equal": tirx.GE,
    "isnan": rounding.is_nan,
    "logical_and": tirx.And,
    "logical_or": tirx.Or,
    "logical_xor": _not_equal,
    "logical_not": _not,
    "where": tirx.Select,
    "astype": _astype,
}

DEFINITIONS.update({f"relax.{name}": elementwise(element) for name, element in _ELEMENTS.items()})
