"""The bytes of its arguments that each iteration of a kernel's parallel loop may touch.

Bounds come from the blocks' regions by interval arithmetic, for all iterations at once. They may be
too wide but never too narrow: an index that is not understood may be anywhere along its axis.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from tvm import ir, s_tir, tirx


class Span(NamedTuple):
    """The least and the greatest value in each iteration."""

    low: np.ndarray
    high: np.ndarray


_Known = Mapping[ir.Var, Span | None]


def footprints(function: tirx.PrimFunc) -> list[Span] | None:
    """The bytes of each parameter that each iteration may touch, widened to never decrease.

    Returns None unless the kernel is a single parallel loop.
    """
    loop = function.body
    while isinstance(loop, s_tir.SBlockRealize):  # a kernel written as TIR has a second block
        loop = loop.block.body
    if not isinstance(loop, tirx.For) or loop.kind != tirx.ForKind.PARALLEL:
        return None
    if loop.annotations:  # a later pass gives it other iterations
        return None
    iterations = int(loop.min) + np.arange(int(loop.extent))
    spans: dict[ir.Var, list[Span]] = {param: [] for param in function.params}
    for region, known in _regions(loop.body, {loop.loop_var: Span(iterations, iterations)}):
        if region is None:
            return None
        if region.source in spans:
            spans[region.source].append(_bytes(region.source, region.region, known))
    hulls = []
    for param, found in spans.items():
        lows, highs = zip(*(found or [_bytes(param, [], {})]), strict=True)
        low = np.min(np.broadcast_arrays(iterations, *lows)[1:], axis=0)
        high = np.max(np.broadcast_arrays(iterations, *highs)[1:], axis=0)
        hulls.append(Span(np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)))
    return hulls


def _regions(
    statement: tirx.Stmt, known: _Known
) -> Iterator[tuple[ir.TensorRegion | None, _Known]]:
    """The regions that blocks access. None stands for a statement that may touch anything."""
    if isinstance(statement, tirx.For):
        yield from _regions(statement.body, {**known, statement.loop_var: _range(statement, known)})
    elif isinstance(statement, tirx.SeqStmt):
        for part in tirx.stmt_list(statement):
            yield from _regions(part, known)
    elif not isinstance(statement, s_tir.SBlockRealize):
        yield None, known
    else:
        block, values = statement.block, statement.iter_values
        inside = {
            axis.var: _span(value, known)
            for axis, value in zip(block.iter_vars, values, strict=True)
        }
        yield from ((region, {**known, **inside}) for region in (*block.reads, *block.writes))


def _bytes(buffer: ir.Var, ranges: list[ir.Range], known: _Known) -> Span:
    """The first and the last byte of a region, or of the buffer if there are no ranges."""
    shape, size = [int(extent) for extent in buffer.shape], np.dtype(str(buffer.dtype)).itemsize
    low, high = np.array(0), np.array(size - 1)
    for axis, extent in enumerate(shape):
        span = (_range(ranges[axis], known) if ranges else None) or (0, extent - 1)
        first, last = (np.clip(end, 0, extent - 1) for end in span)
        stride = size * math.prod(shape[axis + 1 :])
        low, high = low + first * stride, high + last * stride
    return Span(low, high)


def _range(run: tirx.For | ir.Range, known: _Known) -> Span | None:
    start, extent = _span(run.min, known), _span(run.extent, known)
    return start and extent and Span(start.low, start.high + extent.high - 1)


# Each of these has its minimum and maximum at the ends of its operands' spans.
_OPERATIONS = {
    tirx.Add: np.add,
    tirx.Sub: np.subtract,
    tirx.Mul: np.multiply,
    tirx.FloorDiv: np.floor_divide,
    tirx.Min: np.minimum,
    tirx.Max: np.maximum,
}


def _span(index: ir.Expr, known: _Known) -> Span | None:
    kind = type(index)
    if kind is tirx.IntImm:
        return Span(np.array(int(index)), np.array(int(index)))
    if isinstance(index, ir.Var):
        return known.get(index)
    if kind not in (*_OPERATIONS, tirx.FloorMod):
        return None
    a, b = _span(index.a, known), _span(index.b, known)
    divides = kind in (tirx.FloorDiv, tirx.FloorMod)
    if not a or not b or (divides and not (isinstance(index.b, tirx.IntImm) and b.low > 0)):
        return None
    if kind is tirx.FloorMod:
        wraps = a.low // b.low != a.high // b.low
        return Span(np.where(wraps, 0, a.low % b.low), np.where(wraps, b.low - 1, a.high % b.low))
    corners = np.broadcast_arrays(*(_OPERATIONS[kind](x, y) for x in a for y in b))
    return Span(np.min(corners, axis=0), np.max(corners, axis=0))
