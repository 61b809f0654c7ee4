"""The template for softmax, layer norm and the like.

A block of threads takes one row through all the ops, in shared memory. A short row needs only one
thread, and its registers.
"""

import math

import numpy as np
from tvm import s_tir

from qcompile.graph import dims, shape_of
from qcompile.ops.reduction import LONG_ROW
from qcompile.ops.registry import extents
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Lowered, Program
from qcompile.schedules.cpu.reductions import rows
from qcompile.schedules.cuda import generic
from qcompile.schedules.cuda.threads import SHARED_BYTES


def lower(group: Group, program: Program) -> Lowered | Declined:
    if not group.op or not rows.reduces_rows(group.calls[group.anchor]):
        return Declined()
    kernel = group.kernel(program, "rows")
    short = dims.greatest(shape_of(group.operands[0])[-1]) < LONG_ROW and len(group.results) == 1
    schedule = _thread_per_row if short else _block_per_row
    return Lowered(kernel.call(rows.declare(group, kernel), schedule), "rows")


def _thread_per_row(sch: s_tir.Schedule) -> None:
    *stages, last = sch.get_child_blocks(sch.get_sblock("root"))
    row = sch.get_loops(last)[0]
    for stage in reversed(stages):
        sch.set_scope(stage, 0, "local")
        sch.compute_at(stage, row, preserve_unit_loops=True)
    sch.parallel(row)
    for stage in *stages, last:
        if sch.get(stage).init is not None:
            sch.decompose_reduction(stage, sch.get_loops(stage)[-1])


def _block_per_row(sch: s_tir.Schedule) -> None:
    root = sch.get_sblock("root")
    passed_on = [stage for stage in sch.get_child_blocks(root) if sch.get_consumers(stage)]
    buffers = [sch.get(stage).writes[0].source for stage in passed_on]
    row_bytes = sum(
        32 + dims.greatest(math.prod(extents(b)[1:])) * np.dtype(str(b.dtype)).itemsize
        for b in buffers
    )
    if row_bytes <= SHARED_BYTES:  # otherwise each stage is a launch
        results = set(sch.mod["main"].params)
        for stage, buffer in zip(passed_on, buffers, strict=True):
            if buffer in results:
                sch.cache_write(stage, 0, "shared", sch.get_consumers(stage))
            else:
                sch.set_scope(stage, 0, "shared")
        loops = [sch.get_loops(stage)[0] for stage in sch.get_child_blocks(root)]
        sch.bind(sch.merge(*loops) if loops[1:] else loops[0], "blockIdx.x")
    for stage in sch.get_child_blocks(root):
        generic.thread_per_element(sch, stage)
