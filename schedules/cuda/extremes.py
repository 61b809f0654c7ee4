"""The template for the least or the greatest element of a large tensor, as a tree of launches."""

import math
from collections.abc import Callable

from tvm import ir, te

from qcompile.graph import shape_of
from qcompile.ops.reduction import reduce_max, reduce_min
from qcompile.ops.registry import compute
from qcompile.schedules.cuda import generic
from qcompile.schedules.group import Group, is_elementwise
from qcompile.schedules.kernel import Declined, Lowered, Program
from qcompile.schedules.loops import unravel

_REDUCERS = {"relax.max": reduce_max, "relax.min": reduce_min}
_FAN_IN = 64
_FEWEST_ELEMENTS = _FAN_IN**2


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op not in _REDUCERS or any(math.prod(shape_of(r)) != 1 for r in group.results):
        return Declined()
    shape = shape_of(group.operands[0])
    reductions = sum(not is_elementwise(call) for call in group.steps.values())
    if math.prod(shape) < _FEWEST_ELEMENTS or reductions > 1:
        return Declined()
    kernel, reducer = group.kernel(program, "extreme"), _REDUCERS[group.op]
    x = group.tensor(kernel, group.operands[0])
    level = _level(reducer, lambda i: x(*unravel(i, shape)), math.prod(shape))
    while (size := int(level.shape[0])) > 1:
        level = _level(reducer, level, size)
    outputs = group.finish(kernel, group.shape or (1,), lambda *_: level(0))
    return Lowered(kernel.call(outputs, generic.schedule), "tree")


def _level(
    reducer: Callable[..., ir.Expr], read: Callable[[ir.Expr], ir.Expr], size: int
) -> te.Tensor:
    """Adjacent threads read adjacent elements. Seeing the last one again does no harm."""
    parts = math.ceil(size / _FAN_IN)
    k = te.reduce_axis((0, math.ceil(size / parts)), "k")
    return compute((parts,), lambda p: reducer(read(te.min(k * parts + p, size - 1)), k), "level")
