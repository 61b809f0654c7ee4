"""The template for convolutions and matrix products, on any dot-product instruction.

    for each band of output rows:                          threads
        copy its input into a padded staging buffer
        for each tile of pixels and block of channels:     in either order
            for each panel of the block:
                accumulate a register tile over the whole reduction
            run the epilogue on the tile

A *band* is a run of output rows, a *block* the output channels that go through the epilogue
together, and a *panel* the channels of one register tile. That tile is MR x NR in XNNPACK's terms:
`tiling.pixels` by one panel. Where one band is the whole image, the threads share its staging and
then its tiles. `bands.py` has the loops over pixels, for fixed sizes and for run-time ones.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tvm import ir, s_tir, te, tirx
from tvm.s_tir.schedule import LoopRV

from qcompile.graph import Shape
from qcompile.graph.dims import Extent, is_static, known_divisor
from qcompile.ops.registry import compute, extents
from qcompile.schedules.core.group import Group, Index
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.core.knobs import Space
from qcompile.schedules.core.layouts import WeightLayout
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.core.problem import Geometry, problem_of
from qcompile.schedules.cpu import epilogue, joining
from qcompile.schedules.cpu.gemm import pixel_pairs, register_tile, staging
from qcompile.schedules.cpu.gemm.bands import Bands, FixedBands, RunTimeBands
from qcompile.schedules.cpu.gemm.run_time_tiling import run_time_tilings
from qcompile.schedules.cpu.gemm.runs import Runs, needs_staging, runs_of
from qcompile.schedules.cpu.gemm.tiling import Tiling, is_small_tile, register_tiles, tilings
from qcompile.schedules.cpu.gemm.window_sums import has_summing_channel, window_sums
from qcompile.schedules.cpu.instructions import dots_for
from qcompile.schedules.cpu.packing import Channels, Packed, pack, zero_beyond
from qcompile.schedules.cpu.winograd.floats import needs_winograd
from qcompile.schedules.tir.edge_tiles import mark_edge_tiles, tile_count, trim
from qcompile.schedules.tir.loops import extent_of
from qcompile.schedules.tir.prefetch import prefetch
from qcompile.schedules.tir.tasks import share_out


def lower(group: Group, program: Program) -> Lowered | Declined:
    problem = problem_of(group)
    if problem is None:
        return Declined()
    if not problem.geometry.reduction_length:
        return Declined("its reduction length is 0")
    if needs_winograd(problem):
        return Declined("it would round differently from Winograd's method")
    operands = Operands(problem, dots_for(program.target, problem.x_type)[0])
    initial, joined = (
        epilogue.initial_accumulators(group, operands),
        joining.pixels_to_join(group, operands),
    )
    group = joining.joined_group(group, joined)
    operands = Operands(joining.joined_problem(problem, joined), operands.dot)
    operands = _cheapest(operands, program)
    sums_window = has_summing_channel(operands, initial)
    pairs = None if sums_window else _paired_tilings(operands, program)
    tiling = program.choose(pairs or tilings_of(operands, program, spare=int(sums_window)))
    if tiling.paired:
        operands = replace(operands, dot=pixel_pairs.paired(operands.dot))
    return Contraction(
        group, program, operands, tiling, initial, joined=joined, sums_window=sums_window
    ).lower()


def _cheapest(operands: Operands, program: Program) -> Operands:
    """The operands with their instruction's form for symmetric weights, if the layer allows it."""
    problem, symmetric = operands.problem, operands.dot.symmetric
    if symmetric is None or not operands.centers_weights or problem.weight_range[0] < -127:
        return operands
    # That form needs more registers, and would spill a tile that was tuned without it.
    tile = program.knobs and (program.knobs.get("pixels"), program.knobs.get("vectors"))
    if tile and all(tile) and tile not in register_tiles(symmetric, program.target):
        return operands
    words = runs_of(operands).words
    return Operands(problem, symmetric) if known_divisor(words) % symmetric.words == 0 else operands


def _paired_tilings(operands: Operands, program: Program) -> Space[Tiling] | None:
    """The tilings with two pixels in a vector, if those pay or another variant has chosen them."""
    if program.knobs and not program.knobs.get("paired"):  # that record counts whole vectors
        return None
    if not (pixel_pairs.pays(operands) if program.layout is None else program.layout.paired):
        return None
    space = tilings_of(replace(operands, dot=pixel_pairs.paired(operands.dot)), program)
    vectors = program.layout.vectors if program.layout else pixel_pairs.HALF_VECTORS
    fitting = (each for each in space.ranked if each.vectors == vectors)
    return replace(space, ranked=[replace(each, paired=True) for each in fitting])


def tilings_of(operands: Operands, program: Program, spare: int = 0) -> Space[Tiling]:
    geometry = operands.problem.geometry
    search = partial(tilings, spare=spare) if geometry.is_static else run_time_tilings
    space = search(geometry, operands.dot, needs_staging(operands), program.target, program.threads)
    shared = program.layout
    if shared is None or shared.block not in space.free["block"]:
        return space
    alike = partial(replace, vectors=shared.vectors, block=shared.block)
    ranked = [alike(each) for each in space.ranked if each.vectors == shared.vectors]
    return replace(space, ranked=ranked or [alike(space.default, pixels=shared.pixels)])


def channels_of(operands: Operands, tiling: Tiling) -> Channels:
    outputs, panel = operands.problem.geometry.outputs, tiling.vectors * operands.dot.lanes
    return Channels(outputs, tiling.block if is_static(outputs) else panel, panel)


# Maps (line, pixel, block, window row, run, offset in the run) to an activation, shifted to the
# instruction's signedness.
Windows = Callable[..., ir.Expr]


@dataclass(frozen=True)
class Contraction:
    """One layer's kernels. A subclass may reorder the reduction."""

    group: Group
    program: Program
    operands: Operands
    tiling: Tiling
    initial: epilogue.InitialAccumulators
    joined: int = field(default=1, kw_only=True)  # adjacent output pixels that count as one
    sums_window: bool = field(default=False, kw_only=True)  # see `Channels`

    @property
    def geometry(self) -> Geometry:
        return self.operands.problem.geometry

    @property
    def runs(self) -> Runs:
        return runs_of(self.operands)

    @property
    def channels(self) -> Channels:
        return replace(channels_of(self.operands, self.tiling), sums_window=self.sums_window)

    @property
    def bands(self) -> Bands:
        kind = FixedBands if self.geometry.is_static else RunTimeBands
        return kind(self.operands, self.tiling)

    @property
    def reduction_words(self) -> tuple[int, int, Extent]:
        """The reduction's extents in words: rows of the window, runs in a row, words in a run."""
        return self.runs.reduction_words

    def weight(
        self, kernel: Kernel, weight_set: ir.Expr, output: ir.Expr, word: Sequence[ir.Expr], k: int
    ) -> ir.Expr:
        """Operand `k` of the word of weights at `word`, an index within `reduction_words`."""
        runs, inputs = self.runs, self.geometry.group_inputs
        row, run, position = word[0], word[1], word[2] * runs.depth + k
        tap = row, run + position // inputs, position % inputs
        return zero_beyond(
            position, runs.length, self.operands.weight(kernel, weight_set, output, *tap)
        )

    def _one(
        self, _: Kernel, __: ir.Expr, ___: ir.Expr, word: Sequence[ir.Expr], k: int
    ) -> ir.Expr:
        """Like `weight`, for the channel that sums the window."""
        one = tirx.const(1, self.operands.dot.w_type)
        return zero_beyond(word[2] * self.runs.depth + k, self.runs.length, one)

    def activations(self, kernel: Kernel, x: Windows) -> Callable[..., ir.Expr]:
        """An accessor of the activations like `x`, with a panel's index after the block's."""
        rows, runs, words = self.reduction_words
        length = words * self.operands.dot.depth
        # Instructions that multiply by lane want them loaded into registers first.
        *lines, pixels = self.bands.shape
        held = register_tile.held(
            self.operands.dot,
            (*lines, self.channels.blocks, rows, runs, pixels, length),
            lambda *i: x(i[:-5], i[-2], *i[-5:-2], i[-1]),
        )
        return lambda line, p, block, _, r, s, position: held(*line, block, r, s, p, position)

    def place_activations(self, sch: s_tir.Schedule, panel: LoopRV) -> None:
        """Schedules any block that `activations` has declared."""
        register_tile.hold(sch, self.operands.dot)

    def activation_pixels(self, sch: s_tir.Schedule) -> list[LoopRV]:
        """The loops over a tile's pixels that `place_activations` has added."""
        return [sch.get_loops("held")[-2]] if self.operands.dot.held_words else []

    def lower(self) -> Lowered:
        group, program, operands = self.group, self.program, self.operands
        order = self.channels, self.reduction_words, self.weight
        packed = pack(
            group,
            program,
            operands,
            *order,
            with_weight_sums=self.initial.values is None,
            padding=self._one if self.sums_window else None,
        )
        kernel = group.kernel(program, "contraction")
        outputs = self._finish(kernel, self._dots(kernel, packed), packed)
        schedule = partial(self._schedule, len(outputs), kernel.read(packed.words).name)
        tiling, dot = self.tiling, operands.dot
        layout = WeightLayout(
            dot.name, tiling.pixels, tiling.vectors, tiling.block, paired=dot.paired
        )
        results = kernel.call(outputs, schedule, (tiling, dot))
        cropped = joining.cropped(group, program, results, self.joined, self.geometry.columns)
        return Lowered(cropped, dot.name, layout=layout)

    def _group_of(self, block: ir.Expr) -> ir.Expr | int:
        groups = self.geometry.groups
        return block // (self.channels.blocks // groups) if groups > 1 else 0

    def _windows(self, kernel: Kernel) -> Windows:
        read, runs = self.bands.input(kernel), self.runs

        def x(line: Index, p: ir.Expr, block: ir.Expr, *at: ir.Expr) -> ir.Expr:
            tap_row, run, position = at
            group = self._group_of(block)
            return read(line, p, tap_row, lambda column: runs.start(column, group, run) + position)

        return x

    def _dots(self, kernel: Kernel, packed: Packed) -> te.Tensor:
        dot, activations = self.operands.dot, self.activations(kernel, self._windows(kernel))
        initial, (rows, runs, words) = self.initial.laid_out(self.channels), self.reduction_words
        k_block_size = dot.words * dot.depth

        def dots(*index: ir.Expr) -> ir.Expr:
            *line, p, block, panel, lane = index
            extents = rows, runs, words // dot.words, k_block_size
            r, s, k_block, k = axes = [te.reduce_axis((0, n)) for n in extents]
            at, part = dot.place_of(k)
            weight_set = self.operands.problem.weight_set(self.bands.image(line))
            word = kernel.read(packed.words)(
                weight_set, block, panel, r, s, k_block * dot.words + at, lane
            )
            xq = activations(line, p, block, panel, r, s, k_block * k_block_size + k)
            product = xq.astype(dot.accumulator_type) * dot.part(word, part, dot.w_type)
            first = None if initial is None else kernel.read(initial)(block, panel, lane)
            return epilogue.sum_from(first, product, axes)

        channels = self.channels
        blocks = tile_count(channels.total, channels.block)
        return compute((*self.bands.shape, blocks, *channels.shape[1:]), dots, "dots")

    def _finish(self, kernel: Kernel, dots: te.Tensor, packed: Packed) -> list[te.Tensor]:
        group, operands, channels, bands = self.group, self.operands, self.channels, self.bands
        problem, rank = operands.problem, len(bands.shape)
        acc = epilogue.store_tiles(dots, bands.stored, flat=channels.is_flat)
        if self.sums_window:
            summed = compute(extents(acc)[:-1], lambda *i: acc(*i, channels.block), "summed")
        elif not operands.centers_weights:
            activation_sums = window_sums(group.kernel(self.program, "window_sums"), problem)

        def corrected(*index: ir.Expr) -> ir.Expr:
            (*line, p), channel = index[:rank], index[rank:]
            weight_set, pixel = problem.weight_set(bands.image(line)), bands.pixel(line, p)
            value = acc(*index)
            if packed.weight_sums is not None:
                value -= epilogue.zero_point_correction(
                    kernel, operands, packed, pixel, weight_set, *channel
                )
            if operands.centers_weights:
                return value
            if self.sums_window:
                of_pixel = summed(*index[:-1])
            else:
                shape = math.prod(bands.view), self.geometry.groups
                of_pixel = kernel.read(activation_sums, shape)(pixel, self._group_of(channel[0]))
            w_zero = operands.w_zero(kernel, weight_set, channels.channel(*channel))
            return value - w_zero.astype("int32") * of_pixel

        def locate(*index: ir.Expr) -> list[ir.Expr]:
            pixel = bands.position(index[: rank - 1], index[rank - 1], joined(group.shape))
            return [*pixel, channels.channel(*index[rank:])]

        def reshape(shape: Shape) -> Shape:
            return bands.operand_shape(joined(shape), joined(group.shape))

        joined, view = partial(joining.joined_shape, self.joined), (*bands.view, *channels.view)
        return group.finish(kernel, view, corrected, locate, reshape, self.initial.bias_add)

    def _schedule(self, result_count: int, weights: str, sch: s_tir.Schedule) -> None:
        target, dot, tiling = self.program.target, self.operands.dot, self.tiling
        dots, acc, bands = sch.get_sblock("dots"), sch.get_sblock("accumulators"), self.bands
        loops, rank = sch.get_loops(dots), len(bands.shape)
        block, panel, position, *k_loops, k = loops[rank:]
        nest = bands.nest(sch, loops[:rank], block)
        sch.reorder(*nest.outer, panel, *k_loops, nest.pixel, position, k)
        self.place_activations(sch, panel)
        sch.reverse_compute_at(acc, panel, preserve_unit_loops=True)
        if self.sums_window:
            sch.reverse_compute_at("summed", nest.outer[-1], preserve_unit_loops=True)
            sch.unroll(sch.get_loops("summed")[-2])
        epilogue.attach_results(sch, result_count, nest.outer[-1], target)
        if self.geometry.is_static and is_small_tile(tiling.pixels, tiling.block, target):
            epilogue.vectorize_tiles(sch, result_count, bands.view[-1] % tiling.pixels)
        if needs_staging(self.operands):
            staging.schedule(sch, nest.tasks[-1] if tiling.banded else None, target)
        if tiling.threaded and all(extent_of(sch, loop) == 1 for loop in nest.outer):
            sch.parallel(panel)  # with one tile and one block, only the panels are left to share
        elif tiling.threaded:
            share_out(sch, nest.tasks)
        if tiling.prefetched and tiling.blocks_outermost:
            tiles = bands.shape[-1] // tiling.pixels
            *_, tile, _ = sch.get_loops(acc)[: -len(sch.get(acc).iter_vars)]
            prefetch(sch, tile, weights, tiles)
        stored = sch.get_loops(acc)[-2 if self.channels.is_flat else -3 :]
        epilogue.unroll_tile(sch, stored, dot.lanes)
        pixel_loops = register_tile.schedule(sch, dot, len(k_loops), tiling.unroll)
        if not self.geometry.is_static:
            pixel_loops += [stored[0], *self.activation_pixels(sch)]
            short = register_tile.short_tile(dot, tiling.pixels, tiling.vectors)
            mark_edge_tiles(sch, panel, pixel_loops, tiling.pixels, short)
            trim(sch, [loop for loop in nest.outer[len(nest.tasks) :] if loop is not block])
