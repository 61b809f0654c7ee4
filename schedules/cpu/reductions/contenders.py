"""The classes that can be the best anywhere in a band of interpolated rows.

With weights that are not negative and sum to 1, each output lies between the inputs that its band
reads, but for rounding. A class whose upper bound is below another's lower bound in every column
is then never the largest. In most bands of a segmentation that leaves one class, or a few.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import dims, dtype_of, shape_of
from qcompile.ops.reduction import highest, lowest
from qcompile.ops.rounding import f32, fenced
from qcompile.ops.serial import Variable, held, scratch, store
from qcompile.schedules.core.group import Group
from qcompile.schedules.cpu.blockwise.statements import across_lanes, vector

BAND = 16  # output rows
# With more inputs to a band, or fewer classes, the bounds cost as much as they could save.
_MOST_INPUTS, _FEWEST_CLASSES = 6, 4
# The margin covers the weights' distance from a sum of 1, this many roundings, and underflow.
_MOST_TAPS, _WEIGHT_ERROR = 8, 2.0**-21
_RELATIVE_MARGIN, _ABSOLUTE_MARGIN = 2.0**-18, 2.0**-120


@dataclass(frozen=True)
class Contenders:
    classes: ir.Var  # in ascending order
    count: ir.Expr


def band_inputs(group: Group, rows: int, classes: int) -> np.ndarray | None:
    """The input rows that each band of the group's resample reads; None if bounds do not apply."""
    x, *tables = group.operands
    height, count = shape_of(x)[rows], shape_of(x)[classes]
    if dtype_of(x) != "float32" or not dims.is_static(height, count) or count < _FEWEST_CLASSES:
        return None
    sources, weights = (None if t in group.calls else group.known_value(t) for t in tables)
    if sources is None or weights is None or weights.shape[1] > _MOST_TAPS:
        return None
    if (weights < 0).any() or not (abs(weights.sum(1, np.float64) - 1) <= _WEIGHT_ERROR).all():
        return None
    clamped = sources.clip(0, height - 1)
    read = [np.unique(clamped[top : top + BAND]) for top in range(0, len(sources), BAND)]
    most = max(map(len, read))
    return np.stack([np.resize(own, most) for own in read]) if most <= _MOST_INPUTS else None


def find_contenders(
    planes: ir.Var,
    rows: list[ir.Expr],
    largest: bool,
    better: Callable[[ir.Expr, ir.Expr], ir.Expr],
    to_bar: Callable[[ir.Var], None],
) -> Contenders:
    """Emits the search among those rows of `planes`, which is [row, class, column].

    `to_bar` replaces each value of a buffer [1, column] by the worst that ties with it. A class
    that holds NaN or an infinity gets no useful bounds, so it stays and excludes no other.
    """
    count, width = (int(extent) for extent in list(planes.shape)[1:])
    hopes, sure = (T.alloc_buffer([n, width], "float32", layout=None) for n in (count, 1))
    margin = scratch(width, "float32")
    stays, classes = scratch(width, "int32"), scratch(count, "int32")

    def fill(buffer: ir.Var, element: Callable[[ir.Expr], ir.Expr], *row: ir.Expr | int) -> None:
        across_lanes(0, width, lambda n: tirx.BufferStore(buffer, element(n), [*row, n]))

    def bound(c: ir.Expr, n: ir.Expr, upper: bool) -> ir.Expr:
        end = reduce(tirx.Max if upper else tirx.Min, (planes[row, c, n] for row in rows))
        return end + margin[n] if upper else end - margin[n]

    def margin_of(c: ir.Expr, n: ir.Expr) -> ir.Expr:
        size = reduce(add, (tirx.abs(planes[row, c, n]) for row in rows))
        return fenced(size * f32(_RELATIVE_MARGIN) + f32(_ABSOLUTE_MARGIN))

    fill(sure, lambda _: (lowest if largest else highest)("float32"), 0)
    with T.serial(0, count) as c:
        fill(margin, lambda n: margin_of(c, n))
        fill(hopes, lambda n: bound(c, n, upper=largest), c)
        fill(sure, lambda n: better(sure[0, n], bound(c, n, upper=not largest)), 0)
    to_bar(sure)
    found, loses = Variable(0), tirx.LT if largest else tirx.GT
    with T.serial(0, count) as c:
        fill(stays, lambda n: tirx.Select(loses(hopes[c, n], sure[0, n]), 0, 1))
        store(classes, found.value, c)
        flags = vector(stays, 0, lanes=width)
        found.set(found.value + tirx.call_llvm_pure_intrin("int32", "llvm.vector.reduce.or", flags))
    return Contenders(classes, held(found.value))
