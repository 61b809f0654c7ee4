"""Letting a scheduled kernel read or write an argument whose rows lie apart in memory.

The argument gets a last axis as long as the stride, of which the kernel uses the start. The passes
that follow take strides from shapes, so they put no vector across the gap.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from qcompile.graph.dim_expressions import extent_from
from qcompile.schedules.tir import planes, strips
from qcompile.schedules.tir.sizes import buffers_of

# Vectors that ran on through shorter rows than this would lose most of their lanes.
_FEWEST_LANES = 16


def needs_adjacent_rows(function: tirx.PrimFunc, argument: int, row: int) -> str:
    """Why the kernel cannot skip a gap after every `row` elements; empty if it can."""
    buffer = buffers_of(function)[argument]
    axes, reasons = _axes_of_row(buffer, row), []
    if not axes:
        return "sees several rows as one"

    def uses(node: Any) -> bool:
        found: list[ir.Var] = []
        tvm_ffi.structural_walk(node, [(ir.TensorRegion, lambda each: found.append(each.source))])
        return any(buffer.same_as(each) for each in found)

    def check_block(block: s_tir.SBlock) -> None:
        if not block.iter_vars and uses([*block.reads, *block.writes]) and not _holds_blocks(block):
            reasons.append("has loops that are written by hand")
        if axes > 1 and any(buffer.same_as(each.source.source) for each in block.match_buffers):
            reasons.append("passes parts of a row to an instruction")

    def check_loop(loop: tirx.For) -> None:
        if (planes.is_marked(loop) or (strips.runs_on(loop) and row < _FEWEST_LANES)) and uses(
            loop
        ):
            reasons.append("has vectors across rows")

    if not isinstance(function.body, s_tir.SBlockRealize):
        return "has loops that are written by hand"
    tvm_ffi.structural_walk(function.body, [(s_tir.SBlock, check_block), (tirx.For, check_loop)])
    return reasons[0] if reasons else ""


def _holds_blocks(block: s_tir.SBlock) -> bool:
    found: list[s_tir.SBlock] = []
    tvm_ffi.structural_walk(block.body, [(s_tir.SBlock, found.append)])
    return bool(found)


def _axes_of_row(buffer: ir.Var, row: int) -> int:
    """How many of the last axes make up one row; 0 if a row does not end where an axis does."""
    shape = [extent_from(extent) for extent in buffer.shape]
    return next((n for n in range(1, len(shape)) if math.prod(shape[-n:]) == row), 0)


def with_stride(function: tirx.PrimFunc, argument: int, row: int, stride: int) -> tirx.PrimFunc:
    """The kernel for an argument whose rows of `row` elements start `stride` elements apart."""
    old = buffers_of(function)[argument]
    axes = _axes_of_row(old, row)
    leading, within = list(old.shape)[:-axes], list(old.shape)[-axes:]
    new = tirx.decl_buffer([*leading, stride], str(old.dtype), old.name, layout=None)

    def merged(index: Sequence[ir.Expr]) -> list[ir.Expr]:
        position, *rest = index[-axes:]
        for own, extent in zip(rest, within[1:], strict=True):
            position = position * extent + own
        return [*index[:-axes], position]

    def load(each: ir.TensorLoad) -> ir.Expr:
        is_own = each.source.same_as(old)
        return tirx.BufferLoad(new, merged(list(each.indices))) if is_own else each

    def store(each: tirx.BufferStore) -> tirx.Stmt:
        is_own = each.buffer.same_as(old)
        return tirx.BufferStore(new, each.value, merged(list(each.indices))) if is_own else each

    def region(each: ir.TensorRegion) -> ir.TensorRegion:
        if not each.source.same_as(old):
            return each
        spans = list(each.region)
        start = merged([span.min for span in spans])[-1]
        length = merged([span.extent - 1 for span in spans])[-1] + 1
        last = ir.Range.from_min_extent(start, length) if axes > 1 else spans[-1]
        return tirx.BufferRegion(new, [*spans[:-axes], last])

    rules = [(ir.TensorLoad, load), (tirx.BufferStore, store), (ir.TensorRegion, region)]
    params = [new if param.same_as(old) else param for param in function.params]
    body = tvm_ffi.structural_map(function.body, rules)
    return tirx.PrimFunc(params, body, function.ret_type, function.attrs)
