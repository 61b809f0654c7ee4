"""A tile's epilogue that has a long polynomial, as one loop of two registers at a time.

NEON has no operands in memory, so the constants take half of the registers, and LLVM would unroll
more vectors than fit beside them. It takes two nested loops for hotter than the dot products, and
would spill the register tile for their sake.
"""

import math

import tvm
import tvm_ffi
from tvm import ir, tirx

from qcompile.ops.rounding import fenced
from qcompile.schedules.tir.loops import has_long_polynomial, hidden_count
from qcompile.schedules.tir.strips import annotations, as_vector, substitute

_LANES = 8


@tirx.transform.prim_func_pass(opt_level=0, name="RollLongEpilogues")
def roll_long_epilogues(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    """Runs on marked loops, before they are cut into strips."""
    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, _rolled)]))


def _held(number: tirx.FloatImm) -> ir.Expr:
    """Hides a coefficient, which LLVM would rebuild in each iteration. Bounds stay visible."""
    is_round = not math.isfinite(number.value) or (2 * number.value).is_integer()
    return number if is_round else fenced(number)


def _rolled(pixels: tirx.For) -> tirx.Stmt:
    channels = pixels.body
    if not isinstance(channels, tirx.For) or not isinstance(channels.body, tirx.BufferStore):
        return pixels
    serial = pixels.kind == channels.kind == tirx.ForKind.SERIAL and not pixels.annotations
    plain = set(channels.annotations) == set(annotations(_LANES))  # no cuts or other marks
    if not serial or not plain:
        return pixels
    fixed = all(isinstance(loop.extent, tirx.IntImm) for loop in (pixels, channels))
    if not fixed or int(channels.extent) % _LANES or not has_long_polynomial(channels.body):
        return pixels
    strips, n = int(channels.extent) // _LANES, tirx.Var("n", "int32")
    store = substitute(channels.body, pixels.loop_var, pixels.min + n // strips)
    store = tvm_ffi.structural_map(store, [(tirx.FloatImm, _held)])
    vector = as_vector(store, channels.loop_var, channels.min + n % strips * _LANES, _LANES)
    return tirx.For(n, 0, hidden_count(int(pixels.extent) * strips), tirx.ForKind.SERIAL, vector)
