"""From a template's raw dot products to its group's results."""

from collections.abc import Sequence

from tvm import ir, s_tir
from tvm.s_tir.schedule import LoopRV

from qcompile.schedules import generic
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Kernel
from qcompile.schedules.loops import unravel
from qcompile.schedules.operands import Operands
from qcompile.schedules.packing import Packed
from qcompile.schedules.strips import vectorize
from qcompile.targets import Target


def zero_point_term(
    kernel: Kernel, operands: Operands, packed: Packed, pixel: ir.Expr | int, *column: ir.Expr | int
) -> ir.Expr:
    """zx' times the sum of w' in one column of the packed weights."""
    return operands.x_zero(kernel, pixel).astype("int32") * kernel.read(packed.sums)(*column)


def index_of(group: Group, pixel: ir.Expr, channel: ir.Expr) -> list[ir.Expr]:
    return [*unravel(pixel, group.shape[:-1]), channel]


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
