"""Quantizing without a vector division, which takes NEON as long as 14 other instructions.

With r = 1 / s and q = x * r, fma(fma(-q, s, x), r, q) is x / s, correctly rounded, unless a step
overflows or underflows (Brisebarre, Muller and Raina, "Accelerating correctly rounded
floating-point division when the divisor is known in advance", 2004). `nearest_int32` needs exact
quotients only between 2**-2 and 2**17 in size, so a test of s alone rules out both.
"""

import tvm
import tvm_ffi
from tvm import ir, tirx

from qcompile.ops.rounding import f32, let, let_all, nearest_int32, product
from qcompile.schedules.tir.accesses import variables_in
from qcompile.schedules.tir.strips import lanes_marked

_LARGEST_SCALE = 2.0**96  # the smallest is its reciprocal
# Among more float operations than this, the divider works while the other units are busy anyway.
_MOST_OPERATIONS = 4


@tirx.transform.prim_func_pass(opt_level=0, name="MultiplyByReciprocals")
def multiply_by_reciprocals(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    """Runs on marked loops, before they are cut into strips."""
    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, _versions)]))


def _versions(loop: tirx.For) -> tirx.For:
    store = loop.body
    if not lanes_marked(loop) or not isinstance(store, tirx.BufferStore):
        return loop
    found: list[ir.Expr] = []
    kinds = tirx.Add, tirx.Sub, tirx.Mul, tirx.Div
    tvm_ffi.structural_walk(store.value, [(kind, found.append) for kind in kinds])
    operations = [each for each in found if str(each.ty) == "float32"]
    divisions = [each for each in operations if isinstance(each, tirx.Div)]
    if len(divisions) != 1 or len(operations) > _MOST_OPERATIONS:
        return loop
    x, scale = divisions[0].a, divisions[0].b
    if loop.loop_var in variables_in(scale) or not isinstance(scale, ir.TensorLoad):
        return loop
    # Only the bits are compared, since TVM merges the subtraction after them with what follows.
    divided, multiplied = nearest_int32(x / scale).a, nearest_int32(_quotient(x, scale)).a

    def replace(call: ir.Call) -> ir.Expr:
        return multiplied if tvm_ffi.structural_equal(call, divided) else call

    quick = tvm_ffi.structural_map(store, [(ir.Call, replace)])
    if tvm_ffi.structural_equal(quick, store):
        return loop
    usual = tirx.all(scale >= f32(1 / _LARGEST_SCALE), scale <= f32(_LARGEST_SCALE))
    body = tirx.IfThenElse(usual, quick, store)
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, None, loop.annotations)


def _quotient(x: ir.Expr, scale: ir.Expr) -> ir.Expr:
    """Too low an x may give NaN, which is rounded to the lowest value too."""

    def call(name: str, *operands: ir.Expr) -> ir.Expr:
        return tirx.call_llvm_pure_intrin("float32", f"llvm.{name}", *operands)

    def corrected(x: ir.Expr, reciprocal: ir.Expr) -> ir.Expr:
        return let(
            product(x, reciprocal),
            lambda q: call("fma", call("fma", q, scale * f32(-1), x), reciprocal, q),
        )

    return let_all([call("minimum", x, scale * f32(2**18)), f32(1) / scale], corrected)
