"""From a scheduled function to flat, vectorized loops for one target."""

from collections.abc import Callable

import tvm
from tvm import s_tir, tirx
from tvm.tirx.transform import LowerIntrin

from qcompile.schedules.arm.armv7_floats import exact_floats
from qcompile.schedules.arm.long_epilogues import roll_long_epilogues
from qcompile.schedules.arm.peepholes import (
    AARCH64,
    ARMV7,
    peepholes,
    round_by_adding,
    round_by_converting,
)
from qcompile.schedules.arm.quotients import multiply_by_reciprocals
from qcompile.schedules.tir.compaction import compact_buffers
from qcompile.schedules.tir.edge_blocks import version_edge_blocks
from qcompile.schedules.tir.edge_tiles import version_edge_tiles
from qcompile.schedules.tir.guards import drop_idle_guards
from qcompile.schedules.tir.independent_loops import mark_independent_loops
from qcompile.schedules.tir.integer_division import divide_as_floats
from qcompile.schedules.tir.interleaving import interleave_words
from qcompile.schedules.tir.partial_tiles import shorten_partial_tiles
from qcompile.schedules.tir.planes import split_into_planes
from qcompile.schedules.tir.prefetch import prefetch_panels
from qcompile.schedules.tir.size_ranges import assume_size_ranges
from qcompile.schedules.tir.strided_loads import shuffle_strided_loads
from qcompile.schedules.tir.strips import cut_into_strips
from qcompile.schedules.tir.tasks import fuse_tasks
from qcompile.schedules.tir.transposes import transpose_tiles
from qcompile.schedules.tir.unsigned import wrap_unsigned
from qcompile.schedules.tir.whole_tiles import vectorize_whole_tiles
from qcompile.schedules.tir.zeros import fold_reinterpreted_zeros
from qcompile.schedules.x86.high_products import interleave_high_products
from qcompile.schedules.x86.narrowing import pack_saturations
from qcompile.schedules.x86.tables import shuffle_tables
from qcompile.targets import Target

# Each architecture's last passes, given the size of a vector register in bytes.
_FINISHING: dict[str, Callable[[int], list[tvm.transform.Pass]]] = {
    "x86_64": lambda size: [
        LowerIntrin(),
        interleave_high_products,
        pack_saturations(size),
        shuffle_tables(size),
    ],
    "aarch64": lambda _: [LowerIntrin(), *peepholes(AARCH64), round_by_converting],
    "armv7": lambda _: [exact_floats, LowerIntrin(), *peepholes(ARMV7)],
}


def lowering(target: Target) -> tvm.transform.Pass:
    """The CPU's part of TVM's default pipeline, up to the entry point, with our passes in it.

    `StorageRewrite` and `CommonSubexprElim` are left out: they hoist buffers and values out of
    their stage, and LLVM does their work anyway.
    """
    return tvm.transform.Sequential(
        [
            s_tir.transform.CanonicalizeLoop(),
            s_tir.transform.LowerInitBlock(),
            s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
            s_tir.transform.ConvertBlocksToOpaque(),
            compact_buffers,
            s_tir.transform.LowerMatchBuffer(),
            s_tir.transform.LowerOpaqueBlock(),
            *[round_by_adding] * (target.architecture == "armv7"),
            drop_idle_guards,
            version_edge_tiles,
            version_edge_blocks,
            vectorize_whole_tiles,
            shorten_partial_tiles,
            transpose_tiles,
            split_into_planes,
            mark_independent_loops(target.vector_bytes),
            *[multiply_by_reciprocals, roll_long_epilogues] * (target.architecture == "aarch64"),
            cut_into_strips,
            assume_size_ranges,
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
            prefetch_panels,
            fuse_tasks,
            shuffle_strided_loads,
            *[divide_as_floats] * (target.architecture != "armv7"),
            interleave_words(target.vector_bytes),
            *_FINISHING[target.architecture](target.vector_bytes),
            wrap_unsigned,
            fold_reinterpreted_zeros,
        ]
    )
