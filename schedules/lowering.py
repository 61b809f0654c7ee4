"""From a scheduled function to flat, vectorized loops for one target."""

import tvm
from tvm import s_tir, tirx

from qcompile.schedules.arm.armv7_floats import exact_floats
from qcompile.schedules.partial_tiles import shorten_partial_tiles
from qcompile.schedules.strips import cut_into_strips
from qcompile.schedules.transposes import transpose_tiles
from qcompile.schedules.x86.narrowing import pack_saturations
from qcompile.schedules.x86.tables import shuffle_tables
from qcompile.targets import Target


def lowering(target: Target) -> tvm.transform.Pass:
    """The CPU's part of TVM's default pipeline, up to the entry point, with our passes in it.

    `StorageRewrite` and `CommonSubexprElim` are left out: they hoist buffers and values out of
    their stage, and LLVM does their work anyway.
    """
    x86 = target.triple.startswith("x86_64")
    return tvm.transform.Sequential(
        [
            s_tir.transform.CanonicalizeLoop(),
            s_tir.transform.LowerInitBlock(),
            s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
            s_tir.transform.ConvertBlocksToOpaque(),
            s_tir.transform.CompactBufferAllocation(),
            s_tir.transform.LowerMatchBuffer(),
            s_tir.transform.LowerOpaqueBlock(),
            shorten_partial_tiles,
            transpose_tiles,
            cut_into_strips,
            tirx.transform.StmtSimplify(),
            tirx.transform.FlattenBuffer(),
            tirx.transform.NarrowDataType(32),
            tirx.transform.VectorizeLoop(),
            s_tir.transform.HoistIfThenElse(),
            tirx.transform.UnrollLoop(),
            s_tir.transform.RenormalizeSplitPattern(),
            tirx.transform.StmtSimplify(),
            tirx.transform.RemoveNoOp(),
            s_tir.transform.RewriteUnsafeSelect(),
            *([exact_floats] if target.architecture == "armv7" else []),
            tirx.transform.LowerIntrin(),
            *(
                [pack_saturations(target.vector_bytes), shuffle_tables(target.vector_bytes)]
                if x86
                else []
            ),
        ]
    )
