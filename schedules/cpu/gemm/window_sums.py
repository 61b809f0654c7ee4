"""Each window's sum of x - zx: the zero-point correction for weights that are not centered.

A kernel of its own finds them, unless one more channel of the layer does so for less.
"""

from functools import partial

from tvm import ir, relax, s_tir, te, tirx

from qcompile.ops.registry import compute
from qcompile.ops.rounding import centered
from qcompile.ops.window import Window
from qcompile.schedules.core.kernel import Kernel
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.core.problem import Problem
from qcompile.schedules.cpu import generic
from qcompile.schedules.cpu.epilogue import InitialAccumulators
from qcompile.schedules.cpu.gemm.runs import k_blocks_of
from qcompile.schedules.cpu.gemm.tiling import MOST_VECTORS
from qcompile.targets import Target

# Up to this many K blocks, one more vector of accumulators costs less than a pass over the input.
_FEW_K_BLOCKS = 10


def has_summing_channel(operands: Operands, initial: InitialAccumulators) -> bool:
    """Whether the layer is to sum its windows in a channel whose weights are 1."""
    geometry, dot = operands.problem.geometry, operands.dot
    if operands.centers_weights or initial.values is None or not geometry.is_static:
        return False
    has_spare_lane = geometry.group_outputs % dot.lanes > 0
    # NEON's blocks are so narrow that each would grow by half.
    is_short = not dot.held_words and k_blocks_of(geometry, dot) <= _FEW_K_BLOCKS
    return geometry.group_outputs < MOST_VECTORS * dot.lanes and (has_spare_lane or is_short)


def window_sums(kernel: Kernel, problem: Problem) -> relax.Expr:
    """The sums as [image, row, column, group]: over each pixel's channels, then over the window."""
    geometry, window = problem.geometry, problem.geometry.window

    def over_channels(image: ir.Expr, row: ir.Expr, column: ir.Expr, group: ir.Expr) -> ir.Expr:
        c = te.reduce_axis((0, geometry.group_inputs), "c")
        start = column * geometry.inputs + group * geometry.group_inputs
        zero = problem.x_zero(kernel, image * geometry.height + row)
        return te.sum(centered(problem.x(kernel, image, row, start + c), zero), c)

    def over_window(*at: ir.Expr) -> ir.Expr:
        r, s = (te.reduce_axis((0, extent)) for extent in window.size)
        return te.sum(window.read(of_pixels, at, (r, s), tirx.const(0, "int32")), [r, s])

    shape = geometry.images, geometry.height, geometry.width, geometry.groups
    sums = of_pixels = compute(shape, over_channels, "of_pixels")
    if window != Window((1, 1)):
        shape = geometry.images, geometry.rows, geometry.columns, geometry.groups
        sums = compute(shape, over_window, "of_windows")
    return kernel.call([sums], partial(_schedule, kernel.program.target))[0]


def _schedule(target: Target, sch: s_tir.Schedule) -> None:
    """Integer sums have no order to keep, so LLVM vectorizes the run of channels by itself."""
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        loops = sch.get_loops(block)
        generic.parallelize(sch, loops, 2, target)
        sch.decompose_reduction(block, loops[4])
