"""Scheduling helpers that the GPU's templates share. codegen/cuda/kernels.py reads their marks."""

from tvm import s_tir, tirx
from tvm.s_tir.schedule import LoopRV, SBlockRV

WARP = 32
BLOCK_THREADS = 128  # the threads of a block, unless the schedule sets them
SHARED_BYTES = 48 * 1024  # what a block may declare, on any GPU
FETCH_CYCLES = 600  # the latency of global memory: a round figure, which nothing has refined yet

BARRIER = "qcompile.barrier"  # marks a loop before which a block's threads wait for each other


def place(sch: s_tir.Schedule, name: str, loop: LoopRV, scope: str = "local") -> list[LoopRV]:
    """Computes what an iteration of `loop` needs of a stage, and returns the stage's new loops."""
    block = sch.get_sblock(name)
    sch.set_scope(block, 0, scope)
    sch.compute_at(block, loop, preserve_unit_loops=True)
    return own_loops(sch, block)


def share_out(sch: s_tir.Schedule, *loops: LoopRV) -> LoopRV:
    """Gives each iteration of adjacent loops a thread, and returns the loop around its work."""
    # With run-time extents TVM may fail on a fused loop's indices, so the code generator fuses.
    if all(isinstance(sch.get(loop).extent, tirx.IntImm) for loop in loops):
        loops = (sch.fuse(*loops),)
    for loop in loops:
        sch.parallel(loop)
    return loops[-1]


def own_loops(sch: s_tir.Schedule, block: SBlockRV) -> list[LoopRV]:
    return list(sch.get_loops(block))[-len(sch.get(block).iter_vars) :]


def unroll(sch: s_tir.Schedule, *loops: LoopRV) -> None:
    """A local tensor stays in registers only if all loops that index it are unrolled."""
    for loop in loops:
        sch.unroll(loop)


def attach_results(sch: s_tir.Schedule, count: int, thread: LoopRV) -> None:
    """Has each thread run the epilogue on the accumulators that it holds."""
    for n in range(count):
        block = sch.get_sblock(f"result{n}")
        sch.reverse_compute_at(block, thread, preserve_unit_loops=True)
        unroll(sch, *own_loops(sch, block))
