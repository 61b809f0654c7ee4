"""The template for a min/max reduction of a whole large tensor, as a tree of launches."""

import math
from collections.abc import Callable

from tvm import ir, te

from qcompile.graph import Extent, dims, shape_of
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops.registry import compute, extents
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cpu.reductions.min_max import reducer_of
from qcompile.schedules.cuda import generic
from qcompile.schedules.tir.loops import unravel

_FAN_IN = 64


def lower(group: Group, program: Program) -> Lowered | Declined:
    reducer = reducer_of(group)
    if reducer is None:
        return Declined()
    kernel, shape = group.kernel(program, "min_max"), shape_of(group.operands[0])
    x = group.tensor(kernel, group.operands[0])
    level = _level(reducer, lambda i: x(*unravel(i, shape)), math.prod(shape))
    while dims.greatest(size := extents(level)[0]) > 1:
        level = _level(reducer, level, size)
    outputs = group.finish(kernel, group.shape or (1,), lambda *_: level(0))
    return Lowered(kernel.call(outputs, generic.schedule), "tree")


def _level(
    reducer: Callable[..., ir.Expr], read: Callable[[ir.Expr], ir.Expr], size: Extent
) -> te.Tensor:
    """One level of the tree. Adjacent threads read adjacent elements; the last may be reread."""
    parts, last = dims.maximum(dims.ceil_div(size, _FAN_IN), 1), kernel_expression(size - 1)
    k = te.reduce_axis((0, kernel_expression(dims.minimum(size, _FAN_IN))), "k")
    return compute((parts,), lambda p: reducer(read(te.min(k * parts + p, last)), k), "level")
