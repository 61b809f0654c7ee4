"""Letting a scheduled kernel read or write an argument whose rows lie apart in memory.

The argument gets a last axis as long as the stride, of which the kernel uses the start. The passes
that follow take strides from shapes, so they put no vector across the gap. An axis that holds
several rows is split, and so are the vectorized loops along it.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, sym, tirx

from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops.registry import extents
from qcompile.schedules.tir import planes, strips
from qcompile.schedules.tir.accesses import accesses_of, variables_in
from qcompile.schedules.tir.guards import nodes_of
from qcompile.schedules.tir.sizes import buffers_of, with_size_parameters

# Vectors that ran on through shorter rows than this would lose most of their lanes.
_FEWEST_LANES = 16


def needs_adjacent_rows(function: tirx.PrimFunc, argument: int, row: int) -> str:
    """Why the kernel cannot skip a gap after every `row` elements; empty if it can."""
    buffer = buffers_of(function)[argument]
    axes, loops = _axes_of_row(buffer, row), nodes_of(tirx.For, function.body)
    blocks = nodes_of(s_tir.SBlock, function.body)
    blocks = [block for block in blocks if _uses(buffer, [*block.reads, *block.writes])]
    innermost = [block for block in blocks if not nodes_of(s_tir.SBlock, block.body)]
    loops = [loop for loop in loops if planes.is_marked(loop) or strips.lanes_marked(loop)]
    loops = [loop for loop in loops if _uses(buffer, loop)]
    if not blocks or not _is_scheduled(function, buffer, innermost):
        return "has loops that are written by hand"
    matched = any(_uses(buffer, block.match_buffers) for block in blocks)
    if not axes:
        splits = row >= _FEWEST_LANES and extents(buffer)[-1] % row == 0 and not matched
        # Each block that touches the buffer must be all that some such loop does.
        aligned = sum(_starts_at_rows(loop, buffer, row) for loop in loops)
        splits = splits and aligned == len(innermost) == len(loops)
        return "" if splits else "sees several rows as one"
    if axes > 1 and matched:
        return "passes parts of a row to an instruction"
    if any(planes.is_marked(x) or (strips.runs_on(x) and row < _FEWEST_LANES) for x in loops):
        return "has vectors across rows"
    return ""


def _uses(buffer: ir.Var, node: Any) -> bool:
    return any(buffer.same_as(region.source) for region in nodes_of(ir.TensorRegion, node))


def _is_scheduled(
    function: tirx.PrimFunc, buffer: ir.Var, innermost: Sequence[s_tir.SBlock]
) -> bool:
    """Whether only a tensor expression's blocks, or instructions in their place, touch `buffer`."""

    def accesses(node: Any) -> int:
        loads = [load.source for load in nodes_of(ir.TensorLoad, node)]
        stores = [store.buffer for store in nodes_of(tirx.BufferStore, node)]
        return sum(buffer.same_as(each) for each in (*loads, *stores))

    plain = [x for x in innermost if x.iter_vars and isinstance(x.body, tirx.BufferStore)]
    only_those = all(x in plain or _uses(buffer, x.match_buffers) for x in innermost)
    return only_those and accesses(function.body) == sum(map(accesses, plain))


def _starts_at_rows(loop: tirx.For, buffer: ir.Var, row: int) -> bool:
    """Whether a vectorized loop goes along the buffer's last axis, in stretches of whole rows."""
    if not strips.lanes_marked(loop) or not isinstance(loop.body, s_tir.SBlockRealize):
        return False
    block, analyzer = loop.body.block, sym.Analyzer()

    def is_aligned(index: ir.Expr) -> bool:
        for axis, value in zip(block.iter_vars, loop.body.iter_values, strict=True):
            index = strips.substitute(index, axis.var, value)
        first = analyzer.simplify(index - loop.loop_var)
        return loop.loop_var not in variables_in(first) and analyzer.can_prove(first % row == 0)

    own = [access for access in accesses_of(block.body) if buffer.same_as(access.buffer)]
    cut_at_rows = all(cut % row == 0 for cut in strips.cuts_in(loop))
    return bool(own) and cut_at_rows and all(is_aligned(access.indices[-1]) for access in own)


def _axes_of_row(buffer: ir.Var, row: int) -> int:
    """How many of the last axes make up one row; 0 if a row does not end where an axis does."""
    shape = extents(buffer)
    return next((n for n in range(1, len(shape)) if math.prod(shape[-n:]) == row), 0)


def with_stride(function: tirx.PrimFunc, argument: int, row: int, stride: int) -> tirx.PrimFunc:
    """The kernel for an argument whose rows of `row` elements start `stride` elements apart."""
    old = buffers_of(function)[argument]
    axes, shape = _axes_of_row(old, row), extents(old)
    leading = shape[:-axes] if axes else (*shape[:-1], shape[-1] // row)
    wide = [*map(kernel_expression, leading), stride]
    new = tirx.decl_buffer(wide, str(old.dtype), old.name, layout=None)

    def moved(index: Sequence[ir.Expr]) -> list[ir.Expr]:
        if not axes:
            return [*index[:-1], index[-1] // row, index[-1] % row]
        position, *rest = index[-axes:]
        for own, extent in zip(rest, shape[len(leading) + 1 :], strict=True):
            position = position * extent + own
        return [*index[:-axes], position]

    def load(each: ir.TensorLoad) -> ir.Expr:
        is_own = each.source.same_as(old)
        return tirx.BufferLoad(new, moved(list(each.indices))) if is_own else each

    def store(each: tirx.BufferStore) -> tirx.Stmt:
        is_own = each.buffer.same_as(old)
        return tirx.BufferStore(new, each.value, moved(list(each.indices))) if is_own else each

    def region(each: ir.TensorRegion) -> ir.TensorRegion:
        if not each.source.same_as(old):
            return each
        spans = list(each.region)
        first, last = moved([x.min for x in spans]), moved([x.min + x.extent - 1 for x in spans])
        if not axes:
            spans[-1:] = _from_to(first[-2], last[-2]), ir.Range(0, row)
        elif axes > 1:
            spans[-axes:] = [_from_to(first[-1], last[-1])]
        return tirx.BufferRegion(new, spans)

    def by_rows(loop: tirx.For) -> tirx.For:
        splits = not axes and strips.lanes_marked(loop) and _uses(new, loop)
        return strips.with_period(loop, row) if splits else loop

    rules = [(ir.TensorLoad, load), (tirx.BufferStore, store), (ir.TensorRegion, region)]
    params = [new if param.same_as(old) else param for param in function.params]
    body = tvm_ffi.structural_map(function.body, [*rules, (tirx.For, by_rows)])
    return with_size_parameters(tirx.PrimFunc(params, body, function.ret_type, function.attrs))


def _from_to(first: ir.Expr, last: ir.Expr) -> ir.Range:
    return ir.Range.from_min_extent(first, sym.Analyzer().simplify(last - first + 1))
