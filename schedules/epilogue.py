"""From a template's raw dot products to its group's results."""

from collections.abc import Sequence

from tvm import ir, s_tir, te
from tvm.s_tir.schedule import LoopRV

from qcompile.graph import shape_of
from qcompile.ops.registry import compute, extents
from qcompile.schedules import generic
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Kernel
from qcompile.schedules.loops import unravel
from qcompile.schedules.operands import Operands
from qcompile.schedules.packing import Channels, Packed
from qcompile.schedules.problem import Geometry
from qcompile.schedules.strips import vectorize
from qcompile.targets import Target


def store_tiles(dots: te.Tensor) -> te.Tensor:
    """`dots` with a block's panels side by side: the copy from registers to memory."""
    *leading, panels, width = extents(dots)
    return compute(
        (*leading, panels * width),
        lambda *i: dots(*i[:-1], i[-1] // width, i[-1] % width),
        "sums",
    )


def zero_point_term(
    kernel: Kernel, operands: Operands, packed: Packed, pixel: ir.Expr | int, *column: ir.Expr | int
) -> ir.Expr:
    """zx' times the sum of w' for a weight set, a block and a channel in it."""
    sets, blocks, panels, width = shape_of(packed.sums)
    sums = kernel.read(packed.sums, (sets, blocks, panels * width))
    return operands.x_zero(kernel, pixel).astype("int32") * sums(*column)


def index_of(group: Group, pixel: ir.Expr, channel: ir.Expr) -> list[ir.Expr]:
    return [*unravel(pixel, group.shape[:-1]), channel]


def index_in_band(
    geometry: Geometry, rows: int, channels: Channels, *index: ir.Expr
) -> list[ir.Expr]:
    """The NHWC index of a band, a row in it, a column, a block and a channel in it."""
    band, row, column, block, c = index
    image, band = unravel(band, (geometry.images, geometry.rows // rows))
    return [image, band * rows + row, column, block * channels.block + c]


def attach_results(sch: s_tir.Schedule, count: int, loop: LoopRV, target: Target) -> None:
    """Computes the results from each tile of sums, while it is in the nearest cache."""
    for n in range(count):
        block = sch.get_sblock(f"result{n}")
        sch.reverse_compute_at(block, loop, preserve_unit_loops=True)
        vectorize(sch, sch.get_loops(block)[-1], generic.lanes_of(sch, block, target))


def unroll_tile(sch: s_tir.Schedule, loops: Sequence[LoopRV], lanes: int) -> None:
    """Unrolls loops down to single vectors, so that the tile they cover can live in registers."""
    *outer, inner = loops
    vectors, lane = sch.split(inner, [None, lanes])
    for loop in (*outer, vectors):
        sch.unroll(loop)
    sch.vectorize(lane)
