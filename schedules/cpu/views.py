"""The template for a concat or a slice whose parts can share the memory of the whole.

It sees the tensors as matrices that are joined or cut along their rows. The concat or the slice
stays in the lowered graph, where it only says where a part lies. A copy moves each part there or
from there, and the plan leaves out those that it can (`codegen/plan/views.py`).
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
from tvm import relax, s_tir

from qcompile.graph import Extent, dims, dtype_of, shape_of
from qcompile.ops.movement import count_of, run_of
from qcompile.ops.registry import compute
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cpu import generic
from qcompile.schedules.tir.strips import vectorize
from qcompile.targets import Target

CONCAT, SLICE = "relax.concat", "relax.strided_slice"
COPY = "qcompile.copy"  # the attribute of a kernel that only copies its one input

# Shorter rows fill no vector, and the generic rule does better across them.
_SHORTEST_ROW = 16  # bytes
# For fewer bytes, one kernel is quicker than the steps of several copies that may remain.
_SMALLEST_CONCAT = 256


def lower(group: Group, program: Program) -> Lowered | Declined:
    if group.op not in (CONCAT, SLICE) or not program.in_call:
        return Declined()
    if len(group.calls) > 1:
        return Declined("it computes other ops as it copies")
    return (_concat if group.op == CONCAT else _slice)(group, program)


def _concat(group: Group, program: Program) -> Lowered | Declined:
    axis = group.attributes["axis"] % len(group.shape)
    rows = math.prod(group.shape[:axis])
    parts = [x for x in group.operands if shape_of(x)[axis] != 0]
    lengths = [math.prod(shape_of(x)[axis:]) for x in parts]
    if reason := _why_not(group, rows, lengths):
        return Declined(reason)
    if dims.greatest(math.prod(group.shape)) * _element_bytes(group) < _SMALLEST_CONCAT:
        return Declined("it is too small to gain")
    copies = [_copy(group, program, x, rows, n) for x, n in zip(parts, lengths, strict=True)]
    return Lowered([program.builder.emit(relax.op.concat(copies, axis=1))], "copy")


def _slice(group: Group, program: Program) -> Lowered | Declined:
    x, kept = group.operands[0], group.attributes["kept"]
    shape = shape_of(x)
    cut = [axis for axis, own in enumerate(kept) if own != run_of(shape[axis])]
    if len(cut) != 1 or (kept[cut[0]].step != 1 and count_of(kept[cut[0]]) != 1):
        return Declined("it keeps more than one run of one axis")
    (axis,), inner = cut, math.prod(shape[cut[0] + 1 :])
    rows, whole = math.prod(shape[:axis]), shape[axis] * inner
    start, length = kept[axis].start * inner, count_of(kept[axis]) * inner
    if reason := _why_not(group, rows, [whole, length]):
        return Declined(reason)
    matrix = program.view(group.arguments[x], (rows, whole))
    part = program.builder.emit(relax.op.strided_slice(matrix, [1], [start], [start + length], [1]))
    return Lowered([_copy(group, program, part, rows, length)], "copy")


def _element_bytes(group: Group) -> int:
    return np.dtype(dtype_of(group.results[0])).itemsize


def _why_not(group: Group, rows: Extent, lengths: Sequence[Extent]) -> str:
    if not dims.is_static(*lengths):
        return "the places of its parts depend on run-time sizes"
    if rows != 1 and min(map(int, lengths)) * _element_bytes(group) < _SHORTEST_ROW:
        return f"a part has rows of less than {_SHORTEST_ROW} bytes"
    return ""


def _copy(
    group: Group, program: Program, x: relax.Expr, rows: Extent, length: Extent
) -> relax.Expr:
    kernel = group.kernel(program, "copy")
    source = kernel.read(x, (rows, length))
    copy = compute((rows, length), lambda row, j: source(row, j), "copy")
    return kernel.call([copy], partial(_schedule, program.target, rows == 1))[0]


def _schedule(target: Target, is_one_row: bool, sch: s_tir.Schedule) -> None:
    block = sch.get_sblock("copy")
    if is_one_row:
        generic.schedule_block(sch, block, target)
    else:
        loops = sch.get_loops(block)
        generic.parallelize(sch, loops, 1, target)
        vectorize(sch, loops[1], generic.lanes_of(sch, block, target))
    sch.mod["main"] = sch.mod["main"].with_attr(COPY, True)
