"""From a scheduled function to the loop nests that are launched one after another."""

import math

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from qcompile.graph import dims
from qcompile.ops.registry import extents
from qcompile.schedules.tir.compaction import compact_buffers


def lower_function(function: tirx.PrimFunc) -> tuple[list[ir.Var], list[tirx.Stmt]]:
    """The buffers that the nests share, and the nests.

    Nothing here simplifies a value, so no rounding can change and no nested `Let` is expanded.
    """
    transform = s_tir.transform
    passes = [transform.ConvertBlocksToOpaque()]
    if function.body.block.alloc_buffers:
        passes = [
            transform.PlanAndUpdateBufferAllocationLocation(),
            *passes,
            transform.UnifyThreadBinding(),
            compact_buffers,
            transform.LowerMatchBuffer(),
            transform.InjectSoftwarePipeline(),
        ]
    root = tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"].body.block
    buffers = list(root.alloc_buffers)
    parts = tirx.stmt_list(root.body)
    buffers += [part.buffer for part in parts if isinstance(part, tirx.AllocBuffer)]
    nests = [part for part in parts if not isinstance(part, tirx.AllocBuffer)]
    return buffers, [_move_arrays(nest, buffers) for nest in nests]


def _move_arrays(nest: tirx.Stmt, buffers: list[ir.Var]) -> tirx.Stmt:
    """Adds to `buffers` the arrays of a nest that runs on one thread.

    The driver would reserve a local array for every thread that the GPU can hold, and refuses
    one of more than 512 KB.
    """
    kinds: set[int] = set()
    tvm_ffi.structural_walk(nest, [(tirx.For, lambda loop: kinds.add(loop.kind))])
    if kinds & {tirx.ForKind.PARALLEL, tirx.ForKind.THREAD_BINDING}:
        return nest

    def move(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        if dims.greatest(math.prod(extents(allocation.buffer))) <= 1:
            return allocation
        buffers.append(allocation.buffer)
        return tirx.Evaluate(0)

    return tvm_ffi.structural_map(nest, [(tirx.AllocBuffer, move)])
