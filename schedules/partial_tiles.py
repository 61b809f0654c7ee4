"""A last tile that is not full, as a shorter loop.

A schedule guards each iteration with a condition, and LLVM then leaves every load in the loop,
even of scales and zero points.
"""

import tvm
import tvm_ffi
from tvm import sym, tirx


@tirx.transform.prim_func_pass(opt_level=0, name="ShortenPartialTiles")
def shorten_partial_tiles(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, _shorten)]))


def _shorten(loop: tirx.For) -> tirx.Stmt:
    guard, var = loop.body, loop.loop_var
    if not isinstance(guard, tirx.IfThenElse) or guard.else_case is not None:
        return loop
    if not isinstance(guard.condition, tirx.LT) or loop.kind != tirx.ForKind.SERIAL:
        return loop
    line = sym.detect_linear_equation(guard.condition.a - guard.condition.b, [var])
    if not line or not isinstance(line[0], tirx.IntImm) or int(line[0]) not in (0, 1):
        return loop
    extent = tirx.min(loop.extent, -line[1] - loop.min) if int(line[0]) else loop.extent
    bare = tirx.For(var, loop.min, extent, loop.kind, guard.then_case, None, loop.annotations)
    return bare if int(line[0]) else tirx.IfThenElse(guard.condition, bare, None)
