"""From a template's raw dot products to its group's results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm import ir, relax, s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV

from qcompile import ops
from qcompile.graph import Shape, constant, op_name, operands_of, shape_of
from qcompile.graph.dims import is_static
from qcompile.ops.registry import compute, extents
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.cpu import generic
from qcompile.schedules.cpu.packing import Channels, Packed
from qcompile.schedules.tir.edge_blocks import mark_edge_blocks
from qcompile.schedules.tir.loops import has_long_polynomial, unravel
from qcompile.schedules.tir.strips import vectorize
from qcompile.schedules.tir.whole_tiles import mark_whole_tile
from qcompile.targets import Target


@dataclass(frozen=True)
class InitialAccumulators:
    """The accumulators' initial values, which spare the epilogue the bias and a correction.

    They are the bias less zx' times the sum of w'. Without them, accumulators start from zero.
    """

    values: np.ndarray | None = None  # int32, for each output channel
    bias_add: relax.Var | None = None  # the call that these values make unnecessary, if any
    of_ones: int = 0  # the value for a channel whose weights are all 1, and which has no bias

    def laid_out(self, channels: Channels) -> relax.Expr | None:
        """The values as [block, panel, position], repeated if there are more channels."""
        if self.values is None:
            return None
        blocks = np.resize(self.values, (channels.blocks, channels.block))
        padding = channels.panels * channels.panel - channels.block
        filler = self.of_ones if channels.sums_window else 0
        padded = np.pad(blocks, ((0, 0), (0, padding)), constant_values=filler)
        return constant(padded.reshape(channels.shape))


def initial_accumulators(group: Group, operands: Operands) -> InitialAccumulators:
    """The initial values, if the weights and zero points are constants that all pixels share."""
    known = [group.known_value(operand) for operand in group.operands[1:]]
    if operands.problem.is_float or operands.problem.geometry.weight_sets != 1:
        return InitialAccumulators()
    w, x_zero, w_zero = known
    if w is None or x_zero is None or w_zero is None or x_zero.size > 1:
        return InitialAccumulators()
    outputs, k = group.shape[-1], operands.problem.geometry.reduction_length
    by_output = w.reshape(outputs, k) if group.op == ops.CONV2D else w.reshape(k, outputs).T
    shifts = w_zero.ravel() if operands.centers_weights else _shift(w, operands.dot.w_type)
    w_sums = by_output.sum(1, np.int64) - k * np.asarray(shifts, np.int64)
    minus_zero = _shift(x_zero, operands.byte_type) - x_zero.item()
    bias_add, bias = _bias_of(group)
    values = (minus_zero * w_sums + bias).astype(np.int32)
    return InitialAccumulators(values, bias_add, minus_zero * k)


def _shift(quantized: np.ndarray, dtype: str) -> int:
    """The amount by which quantized values drop when they are shifted into that 8-bit type."""
    return np.iinfo(quantized.dtype).min - np.iinfo(dtype).min


def _bias_of(group: Group) -> tuple[relax.Var | None, np.ndarray | int]:
    readers = [var for var, call in group.calls.items() if group.anchor in operands_of(call)]
    if len(readers) != 1 or group.anchor in group.results:
        return None, 0
    call = group.calls[readers[0]]
    if op_name(call) != "relax.add" or call.args[1] in group.calls:
        return None, 0
    bias = group.known_value(call.args[1])
    if bias is None or any(extent > 1 for extent in bias.shape[:-1]):
        return None, 0
    return readers[0], bias.ravel()


def sum_from(first: ir.Expr | None, product: ir.Expr, axes: Sequence[tirx.IterVar]) -> ir.Expr:
    """`te.sum`, starting from `first` if there is one."""
    if first is None:
        return te.sum(product, axes)
    return te.comm_reducer(lambda a, b: a + b, lambda _: first, "sum")(product, axes)


def store_tiles(dots: te.Tensor, pixels: Shape = (), *, flat: bool = False) -> te.Tensor:
    """`dots` with a block's panels side by side: the copy from registers to memory.

    `pixels` replaces the leading extents, to leave out their padding. With `flat`, each block has
    one panel, and it is the blocks that go side by side.
    """
    *leading, panels, width = *pixels, *extents(dots)[len(pixels) :]
    if flat:
        panels = leading.pop()
    return compute(
        (*leading, panels * width),
        lambda *i: dots(*i[:-1], i[-1] // width, *[0] * flat, i[-1] % width),
        "accumulators",
    )


def zero_point_correction(
    kernel: Kernel, operands: Operands, packed: Packed, pixel: ir.Expr | int, *column: ir.Expr | int
) -> ir.Expr:
    """The correction zx' times the sum of w', for a weight set and an index of the channels."""
    sets, blocks, panels, width = shape_of(packed.weight_sums)
    channels = (blocks, panels * width) if column[2:] else (blocks * panels * width,)
    weight_sums = kernel.read(packed.weight_sums, (sets, *channels))
    return operands.x_zero(kernel, pixel).astype("int32") * weight_sums(*column)


def index_of(group: Group, pixel: ir.Expr, channel: ir.Expr) -> list[ir.Expr]:
    return [*unravel(pixel, group.shape[:-1]), channel]


def by_flat_pixel(shape: Shape, result: Shape) -> Shape:
    """An operand's shape for an index that has the flat pixel before the result's own axes.

    An operand with a value for each pixel is then found without dividing by run-time sizes.
    """
    pixels = math.prod(result[:-1])
    if math.prod(shape[:-1]) != pixels or pixels == 1:
        return shape
    return pixels, *[1] * (len(result) - 1), shape[-1]


def attach_results(
    sch: s_tir.Schedule, count: int, loop: LoopRV, target: Target, *, unrolled: bool = False
) -> None:
    """Runs the epilogue on each tile of accumulators, while the tile is in the L1 cache.

    `unrolled` leaves no loop over the tile, so that the accumulators can stay in registers.
    """
    for n in range(count):
        block = sch.get_sblock(f"result{n}")
        sch.reverse_compute_at(block, loop, preserve_unit_loops=True)
        *outer, last = sch.get_loops(block)[
            len(sch.get_loops(block)) - len(sch.get(block).iter_vars) :
        ]
        lanes = generic.lanes_of(sch, block, target)
        if not is_static(extents(sch.get(block).writes[0].source)[-1]):
            mark_edge_blocks(sch, outer[-1])
        vectorize(sch, last, lanes)
        for each in outer if unrolled else ():
            sch.unroll(each)


def vectorize_tiles(sch: s_tir.Schedule, count: int, last: int = 0) -> None:
    """Has the attached epilogue take whole tiles. `last` is the pixels of one that is not full."""
    for n in range(count):
        if not has_long_polynomial(sch.get(sch.get_sblock(f"result{n}")).body):
            mark_whole_tile(sch, sch.get_loops(f"result{n}")[-3], last)


def unroll_tile(sch: s_tir.Schedule, loops: Sequence[LoopRV], lanes: int) -> None:
    """Unrolls loops down to single vectors, so that the tile they cover can live in registers."""
    *outer, inner = loops
    vectors, lane = sch.split(inner, [None, lanes])
    for loop in (*outer, vectors):
        sch.unroll(loop)
    sch.vectorize(lane)
