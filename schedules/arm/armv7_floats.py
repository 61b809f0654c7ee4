"""Float arithmetic that gives ARMv7 the bits of every other target.

Its NEON unit takes subnormal operands and results for zero, whatever the mode, and LLVM uses it for
any vector. So sums and products go lane by lane through the scalar unit, as divisions and roots do
anyway, and comparisons are made on integers. NEON keeps what it cannot get wrong, which includes
all of requantization. Float convolution and matmul may differ between targets, and are left alone.

ARMv7 cannot round to a whole number either, for which LLVM would call libm in every lane.
"""

from collections.abc import Callable

import tvm
import tvm_ffi
from tvm import ir, tirx

from qcompile.ops.rounding import let

_SIGN, _MAGNITUDE = -(2**31), 2**31 - 1
_WHOLE = 2.0**23  # from here on, every float is a whole number
# Next to a constant of this size, anything that flushing can change is lost in rounding.
_LARGE = 2.0**-60

_ARITHMETIC = tirx.Add, tirx.Sub, tirx.Mul
_COMPARISONS = tirx.LT, tirx.LE, tirx.GT, tirx.GE, tirx.EQ, tirx.NE


@tirx.transform.prim_func_pass(opt_level=0, name="ExactArmv7Floats")
def exact_floats(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    """The pass over vectorized code, before intrinsics are lowered."""
    body = tvm_ffi.structural_map(
        function.body, [(ir.Call, _without_libm), ((tirx.Max, tirx.Min), _as_select)]
    )
    rules = [(_ARITHMETIC, _arithmetic), (ir.Call, _fenced_product), (_COMPARISONS, _compare)]
    return function.with_body(tvm_ffi.structural_map(body, rules))


def _is_float(value: ir.Expr) -> bool:
    return str(value.ty).startswith("float32")


def _lanes(value: ir.Expr) -> int:
    return int(value.ty.dtype.lanes)


def _is_large(value: ir.Expr) -> bool:
    value = value.value if isinstance(value, tirx.Broadcast) else value
    return isinstance(value, tirx.FloatImm) and abs(value.value) >= _LARGE


def _like(value: ir.Expr, number: float, dtype: str = "float32") -> ir.Expr:
    scalar = tirx.const(number, dtype)
    return scalar if _lanes(value) == 1 else tirx.Broadcast(scalar, _lanes(value))


def _viewed(dtype: str, value: ir.Expr) -> ir.Expr:
    return tirx.reinterpret(dtype if _lanes(value) == 1 else f"{dtype}x{_lanes(value)}", value)


def _fenced(value: ir.Expr) -> ir.Expr:
    return tirx.call_llvm_pure_intrin(str(value.ty), "llvm.arithmetic.fence", value)


def _with_operands(node: ir.Expr, body: Callable[[ir.Expr, ir.Expr], ir.Expr]) -> ir.Expr:
    return let(node.a, lambda a: let(node.b, lambda b: body(a, b)))


def _arithmetic(node: ir.Expr) -> ir.Expr:
    if not _is_float(node):
        return node
    if isinstance(node, tirx.Mul):
        # A sum times a multiplier. If that is subnormal, the code is the zero point either way.
        harmless = isinstance(node.a, tirx.Cast) and str(node.a.value.ty).startswith("int32")
    else:
        harmless = _is_large(node.a) or _is_large(node.b)
    return node if harmless else _by_lane(node)


def _fenced_product(call: ir.Call) -> ir.Expr:
    """A `rounding.product` that `_arithmetic` has left: its own bits matter, unlike a code's."""
    product = call.args[-1] if call.args else None
    if not isinstance(product, tirx.Mul) or not _is_float(product):
        return call
    return _by_lane(product) if tvm_ffi.structural_equal(call, _fenced(product)) else call


def _by_lane(node: ir.Expr) -> ir.Expr:
    """Fences on both sides keep LLVM from making a vector operation of the lanes again."""
    lanes = list(range(_lanes(node)))

    def scalar(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        return _fenced(type(node)(_fenced(a), b))

    def each(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        if len(lanes) == 1:
            return scalar(a, b)
        parts = [scalar(tirx.Shuffle([a], [i]), tirx.Shuffle([b], [i])) for i in lanes]
        return tirx.Shuffle(parts, lanes)

    return _with_operands(node, each)


def _compare(node: ir.Expr) -> ir.Expr:
    if not _is_float(node.a) or _is_large(node.a) or _is_large(node.b):
        return node

    def rank(value: ir.Expr) -> ir.Expr:
        """An integer in the order of the floats, and the same for both zeros."""
        bits = _viewed("int32", value)
        sign = bits >> _like(value, 31, "int32")
        ordered = ((bits & _like(value, _MAGNITUDE, "int32")) ^ sign) - sign
        # Fenced, or LLVM would recognize a test for zero, and make it a float comparison again.
        return _viewed("int32", _fenced(_viewed("float32", ordered)))

    def ranked(a: ir.Expr, b: ir.Expr) -> ir.Expr:
        numbers = tirx.And(tirx.Not(tirx.isnan(a)), tirx.Not(tirx.isnan(b)))
        return tirx.And(numbers, type(node)(rank(a), rank(b)))

    return _with_operands(node, ranked)


def _as_select(node: ir.Expr) -> ir.Expr:
    """What TVM makes of a maximum or minimum later."""
    wins = tirx.GT if isinstance(node, tirx.Max) else tirx.LT
    if not _is_float(node):
        return node
    return _with_operands(node, lambda a, b: tirx.Select(wins(a, b), a, b))


def _without_libm(call: ir.Call) -> ir.Expr:
    name = getattr(call.op, "name", "").removeprefix("tirx.")
    if name not in ("nearbyint", "floor", "ceil") or not _is_float(call):
        return call

    def whole(x: ir.Expr) -> ir.Expr:
        def signed(value: ir.Expr) -> ir.Expr:
            sign = _viewed("int32", x) & _like(x, _SIGN, "int32")
            return _viewed("float32", _viewed("int32", value) | sign)

        def directed(near: ir.Expr) -> ir.Expr:
            if name == "floor":
                return tirx.Select(tirx.LT(x, near), near - _like(x, 1), near)
            return tirx.Select(tirx.LT(near, x), signed(near + _like(x, 1)), near)

        size, limit = tirx.abs(x), _like(x, _WHOLE)
        nearest = tirx.Select(tirx.LT(size, limit), signed(_fenced(size + limit) - limit), x)
        return nearest if name == "nearbyint" else let(nearest, directed)

    return let(call.args[0], whole)
