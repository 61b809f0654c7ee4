"""Weights in the order in which a template reads them.

Packing is a kernel like any other, so constant weights are packed when the library is loaded and
stored in it only as the model has them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from tvm import ir, relax, s_tir, te, tirx

from qcompile.graph import Shape
from qcompile.graph.dims import Extent, ceil_div, is_static
from qcompile.ops.registry import compute
from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel, Program
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.cpu import generic
from qcompile.schedules.tir.loops import cuts_of, unravel
from qcompile.schedules.tir.strips import vectorize
from qcompile.targets import Target


@dataclass(frozen=True)
class Channels:
    """Output channels in equal blocks, each padded to whole panels of one register tile's width.

    If their number is given at run time, a block is one panel, and the last may not be full.
    """

    total: Extent
    block: int
    panel: int
    # Whether the padding is at least one channel, whose weights are 1 so that it sums the window.
    sums_window: bool = False

    @property
    def blocks(self) -> Extent:
        return ceil_div(self.total, self.block)

    @property
    def is_flat(self) -> bool:
        """Whether the results have one axis of channels, since the blocks do not divide it."""
        return not is_static(self.total)

    @property
    def view(self) -> Shape:
        """The results' axes of channels."""
        return (self.total,) if self.is_flat else (self.blocks, self.block)

    def channel(self, *index: ir.Expr) -> ir.Expr:
        """The channel at an index of `view`."""
        return index[0] if self.is_flat else index[0] * self.block + index[1]

    @property
    def panels(self) -> int:
        return math.ceil((self.block + self.sums_window) / self.panel)

    @property
    def shape(self) -> Shape:
        return self.blocks, self.panels, self.panel

    def output(self, block: ir.Expr, position: ir.Expr) -> ir.Expr:
        """The channel at a position in a block. The padding repeats the last one."""
        if self.block % self.panel or self.sums_window:
            position = te.min(position, self.block - 1)
        return block * self.block + position


@dataclass(frozen=True)
class Packed:
    words: relax.Expr  # [weight set, block, panel, *reduction words, position in the panel]
    weight_sums: relax.Expr | None  # [weight set, block, panel, position]; None if not needed


# Gives one weight, from the kernel, a weight set, an output channel, the index of a word along the
# reduction, and a position in that word.
WeightAt = Callable[[Kernel, ir.Expr, ir.Expr, Sequence[ir.Expr], int], ir.Expr]


def pack(
    group: Group,
    program: Program,
    operands: Operands,
    channels: Channels,
    reduction_words: Shape,
    weight: WeightAt,
    *,
    with_weight_sums: bool = True,
    padding: WeightAt | None = None,
) -> Packed:
    """Packs the weights. The channels that fill up a block get `padding`, if it is given."""
    kernel, dot = group.kernel(program, "pack"), operands.dot
    leading = operands.problem.geometry.weight_sets, channels.blocks, channels.panels

    if channels.is_flat:
        weight = _padded(kernel, leading[0], channels, (*reduction_words, dot.depth), weight)

    def word(weight_set: ir.Expr, block: ir.Expr, panel: ir.Expr, *rest: ir.Expr) -> ir.Expr:
        position = panel * channels.panel + rest[-1]
        at = kernel, weight_set, channels.output(block, position), rest[:-1]
        own = dot.word([weight(*at, k) for k in range(dot.depth)])
        if padding is None:
            return own
        filler = dot.word([padding(*at, k) for k in range(dot.depth)])
        return tirx.Select(position < channels.block, own, filler)

    words = compute((*leading, *reduction_words, channels.panel), word, "words")
    outputs = [words]
    if with_weight_sums and not operands.problem.is_float:
        outputs.append(_weight_sums(words, (*leading, channels.panel), reduction_words, dot))
    # A matrix of run-time shape is packed in every call, and its channels are contiguous.
    vectorized = (
        not is_static(channels.total, *reduction_words) and not channels.block % channels.panel
    )
    packed = kernel.call(outputs, partial(_schedule, program.target, vectorized))
    return Packed(packed[0], packed[1] if packed[1:] else None)


def _padded(
    kernel: Kernel, sets: Extent, channels: Channels, reduction: Shape, weight: WeightAt
) -> WeightAt:
    """The weights by way of a copy with whole panels, so that packing them needs no test."""

    def element(weight_set: ir.Expr, *rest: ir.Expr) -> ir.Expr:
        *word, k, output = rest
        return zero_beyond(output, channels.total, weight(kernel, weight_set, output, word, k))

    shape = sets, *reduction, channels.total + channels.block  # a fixed padding is whole vectors
    copy = compute(shape, element, "padded", cuts=[[-1, channels.total]])
    return lambda _, weight_set, output, word, k: copy(weight_set, *word, k, output)


def zero_beyond(position: ir.Expr, end: Extent, value: ir.Expr) -> ir.Expr:
    """`value`, or zero from `end` on, to pad a last word that the reduction does not fill."""
    return te.if_then_else(position < end, value, tirx.const(0, str(value.ty)))


def _weight_sums(words: te.Tensor, shape: Shape, reduction_words: Shape, dot: Dot) -> te.Tensor:
    # One loop, since LLVM unrolls a nest of short ones into code that takes it long to compile.
    word_index = te.reduce_axis((0, math.prod(reduction_words)), "word")

    def total(*i: ir.Expr) -> ir.Expr:
        word = words(*i[:-1], *unravel(word_index.var, reduction_words), i[-1])
        return te.sum(
            reduce(add, (dot.part(word, k, dot.w_type) for k in range(dot.depth))), word_index
        )

    return compute(shape, total, "weight_sums")


def _schedule(target: Target, vectorized: bool, sch: s_tir.Schedule) -> None:
    blocks = sch.get_child_blocks(sch.get_sblock("root"))
    weight_sums = [block for block in blocks if sch.get(block).init is not None]
    for block in blocks[: len(blocks) - len(weight_sums)]:
        loops = sch.get_loops(block)
        # Otherwise LLVM decides: the source's layout says if the innermost loop is contiguous.
        if vectorized:
            vectorize(sch, loops[-1], generic.lanes_of(sch, block, target), cuts_of(sch, block, -1))
        generic.parallelize(sch, loops, 3, target)
    for block in weight_sums:
        generic.schedule_block(sch, block, target)
