"""From a scheduled function to the loop nests that are launched one after another."""

import tvm
from tvm import ir, s_tir, tirx


def lower_function(function: tirx.PrimFunc) -> tuple[list[ir.Var], list[tirx.Stmt]]:
    """The buffers that the nests share, and the nests.

    Nothing here simplifies a value, so no rounding can change and no chain of names is expanded.
    """
    transform = s_tir.transform
    passes = [transform.ConvertBlocksToOpaque()]
    if function.body.block.alloc_buffers:
        passes = [
            transform.PlanAndUpdateBufferAllocationLocation(),
            *passes,
            transform.UnifyThreadBinding(),
            transform.CompactBufferAllocation(),
            transform.LowerMatchBuffer(),
            transform.InjectSoftwarePipeline(),
        ]
    root = tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"].body.block
    return list(root.alloc_buffers), tirx.stmt_list(root.body)
