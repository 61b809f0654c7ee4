"""The kernel that resamples a tensor and finds each pixel's best class, with a pixel in each lane.

    for each strip of columns:                                             threads
        copy the strip of the input, with a plane for each class
        for each band of output rows:
            leave out the classes that cannot be the best there, if bounds can tell
            for each row and class: interpolate, and keep the best value
            for each row and class, last to first: note the class where it ties with the best

*Rows* are the resampled axis, and *columns* the longest other one. Each pass over a row is one long
chain of dependent instructions, so it runs on a whole band, whose rows the CPU overlaps.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

from tvm import ir, relax, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Shape, constant, dims, dtype_of, operands_of, shape_of
from qcompile.graph.dim_expressions import extent_from, kernel_expression
from qcompile.ops import rounding
from qcompile.ops.reduction import highest, lowest
from qcompile.ops.resampling import source_of, weighted_taps
from qcompile.ops.serial import held, lanes, scratch, store
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Kernel, Program
from qcompile.schedules.cpu import generic
from qcompile.schedules.cpu.blockwise.statements import Buffers, across_lanes, written_by
from qcompile.schedules.cpu.reductions.contenders import (
    BAND,
    Contenders,
    band_inputs,
    find_contenders,
)
from qcompile.schedules.cpu.reductions.quantized_ties import QuantizedTies, ties_of
from qcompile.schedules.tir.loops import power_of_two, unravel
from qcompile.schedules.tir.transposes import transposing

# A strip is two vectors of floats and at least this wide, to hide the latency of keeping the best.
_NARROWEST_STRIP = 16
_BAND_VALUES = 2**12  # which stay in the L1 cache from one pass to the next
_UNROLLED_CLASSES = 32


@dataclass(frozen=True)
class RankingAxes:
    rows: int
    classes: int
    columns: int


@dataclass(frozen=True)
class StripRanking:
    """Writes the positions in a narrow type, as [other axes, row, column]."""

    group: Group
    program: Program
    axes: RankingAxes
    compared: relax.Var
    largest: bool

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.group.anchor)

    @cached_property
    def outer(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in vars(self.axes).values()]

    @cached_property
    def width(self) -> int:
        widest = max(self.program.target.vector_bytes // 2, _NARROWEST_STRIP)
        return min(widest, power_of_two(dims.typical(self.shape[self.axes.columns])))

    @cached_property
    def ties(self) -> QuantizedTies | None:
        return ties_of(self.group, self.compared, self.largest)

    def lower(self) -> relax.Expr:
        group, axes, shape, target = self.group, self.axes, self.shape, self.program.target
        kernel = group.kernel(self.program, "ranking")
        tensors = {var: group.tensor(kernel, var) for var in (*group.operands, *self._params())}
        bars = [kernel.read(constant(self.ties.bars))] if self.ties else []
        plain = (self.ties.floats if self.ties else self.compared) == group.anchor
        inputs = band_inputs(group, axes.rows, axes.classes) if plain else None
        tables = [] if inputs is None else [kernel.read(constant(inputs))]
        leading, columns = [shape[axis] for axis in self.outer], shape[axes.columns]
        strips = dims.ceil_div(columns, self.width)
        loop = T.parallel if generic.worth_threads(math.prod(shape), target) else T.serial

        def write(sources: Buffers, results: Buffers) -> None:
            buffers = dict(zip(tensors, sources, strict=False))
            with loop(0, kernel_expression(math.prod(leading) * strips)) as task:
                *at, strip = unravel(task, (*leading, strips))
                # A last strip that is not full overlaps the one before.
                last = kernel_expression(dims.maximum(columns - self.width, 0))
                start = tirx.min(strip * self.width, last)
                index = dict(zip(self.outer, at, strict=True))
                planes = self._planes(buffers[group.operands[0]], index, start)
                listed = sources[len(tensors)] if tables else None
                found = _Strip(self, kernel, buffers, sources[-1], listed, planes, index)
                found.rank(lambda row, n, c: tirx.BufferStore(results[0], c, [*at, row, start + n]))

        stored = *leading, shape[axes.rows], dims.maximum(columns, self.width)
        outputs = written_by(
            "ranking", [*tensors.values(), *tables, *bars], [(stored, self.dtype)], write
        )
        reads_memory = group.calls.keys().isdisjoint(group.operands)
        schedule = partial(generic.schedule, target)
        return kernel.call(outputs, (lambda _: None) if reads_memory else schedule)[0]

    @property
    def dtype(self) -> str:
        return "uint8" if dims.greatest(self.shape[self.axes.classes]) <= 256 else "int32"

    def _params(self) -> list[relax.Var]:
        """The parameters of the elementwise ops from the resample to the compared tensor."""
        needed = {self.compared: None}
        for each, call in reversed(self.group.calls.items()):
            if each in needed and each != self.group.anchor:
                needed |= dict.fromkeys(operands_of(call))
        return [each for each in needed if each not in self.group.calls]

    def _planes(self, x: ir.Var, index: dict[int, ir.Expr], start: ir.Expr) -> ir.Var:
        """A strip of the input as [row, class, column]."""
        axes, shape, dtype = self.axes, shape_of(self.group.operands[0]), str(x.dtype)
        extents = [kernel_expression(shape[axis]) for axis in (axes.rows, axes.classes)]
        planes = T.alloc_buffer([*extents, self.width], dtype, layout=None)
        count, last = dims.minimum(shape[axes.columns], self.width), len(shape) - 1
        if count != self.width:
            with T.grid(*extents) as (row, c), lanes(self.width) as n:
                store(planes, row, c, n, tirx.const(0, dtype))
        first, second = sorted((axes.rows, axes.classes))
        marks = None if axes.columns == last else transposing(dtype, self.width)
        with (
            T.serial(0, kernel_expression(shape[first])) as i,
            T.serial(0, kernel_expression(shape[second]), annotations=marks) as j,
            T.serial(0, kernel_expression(count)) if marks else lanes(count) as n,
        ):
            at = index | {first: i, second: j, axes.columns: start + n}
            value = tirx.BufferLoad(x, [at[axis] for axis in range(len(shape))])
            store(planes, at[axes.rows], at[axes.classes], n, value)
        return planes


@dataclass(frozen=True)
class _Strip:
    """The statements that rank one strip."""

    ranking: StripRanking
    kernel: Kernel
    buffers: Mapping[relax.Var, ir.Var]
    bars: ir.Var  # the table of `ranking.ties`
    band_inputs: ir.Var | None
    planes: ir.Var
    index: dict[int, ir.Expr]  # along the other axes

    def rank(self, result: Callable[[ir.Expr, ir.Expr, ir.Expr], tirx.Stmt]) -> None:
        """`result` stores a position, given the row, the lane and the class."""
        ranking, width = self.ranking, self.ranking.width
        rows, count = (ranking.shape[axis] for axis in (ranking.axes.rows, ranking.axes.classes))
        band = max(_BAND_VALUES // (dims.typical(count) * width), 2)
        band = band if self.band_inputs is None else BAND
        with T.serial(0, kernel_expression(dims.ceil_div(rows, band))) as number:
            top, height = number * band, tirx.min(band, kernel_expression(rows) - number * band)

            def write(position: Callable[[ir.Expr, ir.Expr], ir.Expr]) -> None:
                with T.serial(0, height) as i:
                    across_lanes(
                        0, width, lambda n: result(top + i, n, position(i, n).astype(ranking.dtype))
                    )

            def rank_among(classes: Contenders | None) -> None:
                found = self._rank_band(top, height, band, classes)
                # In the loop before, LLVM would narrow each selection, and join masks to do so.
                write(lambda i, n: found[i, n])

            if self.band_inputs is None:
                rank_among(None)
                return
            inputs = [
                held(self.band_inputs[number, n]) for n in range(int(self.band_inputs.shape[1]))
            ]
            to_bar = partial(self._to_bars, height=1)
            few = find_contenders(self.planes, inputs, ranking.largest, self._better, to_bar)
            with T.If(few.count == 1):
                with T.Then():
                    write(lambda *_: few.classes[0])
                with T.Else():
                    rank_among(few)

    def _rank_band(
        self, top: ir.Expr, height: ir.Expr, band: int, among: Contenders | None
    ) -> ir.Var:
        """A buffer with the positions of `height` rows, as [row, column]."""
        ranking, width = self.ranking, self.ranking.width
        count = kernel_expression(ranking.shape[ranking.axes.classes])
        dtype = dtype_of(ranking.ties.floats if ranking.ties else ranking.compared)
        values = T.alloc_buffer([band, count, width], dtype, layout=None)
        bars, found = (T.alloc_buffer([band, width], own, layout=None) for own in (dtype, "int32"))
        with T.serial(0, height) as i:
            self._interpolate(top + i, among, values, bars, i)
        self._to_bars(bars, height)
        with T.serial(0, height) as i:
            self._first_to_reach(among, bars, values, found, i)
        return found

    def _to_bars(self, best: ir.Var, height: ir.Expr | int) -> None:
        """Replaces each value of `best` by the worst that ties with it."""
        if not (ties := self.ranking.ties):
            return
        bits = T.alloc_buffer(list(best.shape), "uint8", layout=None)
        quantize = partial(self._evaluate, ties.quantized, ties.floats, self.index)
        with T.serial(0, height) as i:
            self._fill(bits, lambda n: quantize(best[i, n]).astype("uint8"), i)
        with T.serial(0, height) as i, T.serial(0, self.ranking.width) as n:
            # The fence keeps LLVM from using gathers, which are slower than plain loads.
            store(best, i, n, rounding.fenced(self.bars[bits[i, n].astype("int32")]))

    def _fill(self, buffer: ir.Var, element: Callable[[ir.Expr], ir.Expr], *row: ir.Expr) -> None:
        width = self.ranking.width
        across_lanes(0, width, lambda n: tirx.BufferStore(buffer, element(n), [*row, n]))

    @contextmanager
    def _classes(
        self, among: Contenders | None, backwards: bool = False
    ) -> Iterator[tuple[ir.Expr, ir.Expr]]:
        """A loop over all classes or those contenders, which gives each one's place and class."""
        extent = self.ranking.shape[self.ranking.axes.classes]
        few = not among and dims.is_static(extent) and extent <= _UNROLLED_CLASSES
        count = among.count if among else kernel_expression(extent)
        with (T.unroll if few else T.serial)(0, count) as step:
            place = count - 1 - step if backwards else step
            yield place, held(among.classes[place]) if among else place

    def _evaluate(
        self, var: relax.Var, given: relax.Var, index: Mapping[int, ir.Expr], value: ir.Expr
    ) -> ir.Expr:
        """The element of `var` at `index`, where that of `given` is `value`."""
        rank = len(self.ranking.shape)
        return self.ranking.group.evaluate(
            self.kernel, var, {given: value}, lambda x: _element(self.buffers[x], index, rank)
        )

    def _interpolate(
        self, row: ir.Expr, among: Contenders | None, values: ir.Var, result: ir.Var, i: ir.Expr
    ) -> None:
        """Fills `values[i]` with that output row, and `result[i]` with the best of each column."""
        ranking, axes, dtype = self.ranking, self.ranking.axes, str(values.dtype)
        x, sources, weights = ranking.group.operands
        taps, height = range(int(shape_of(sources)[1])), shape_of(x)[axes.rows]
        rows = [held(source_of(self.buffers[sources][row, tap], height)) for tap in taps]
        shares = [held(self.buffers[weights][row, tap]) for tap in taps]

        def ranked(c: ir.Expr, lane: ir.Expr) -> ir.Expr:
            total = weighted_taps([self.planes[source, c, lane] for source in rows], shares)
            var = ranking.ties.floats if ranking.ties else ranking.compared
            index = self.index | {axes.rows: row, axes.classes: c}
            own = self._evaluate(var, ranking.group.anchor, index, total)
            # NaN has the lowest quantized value, so it is not skipped as it is among floats.
            counts_nan = ranking.ties and not ranking.largest
            return rounding.larger(lowest(dtype), own) if counts_nan else own

        best = scratch(ranking.width, dtype)
        self._fill(best, lambda _: lowest(dtype) if ranking.largest else highest(dtype))
        with self._classes(among) as (place, c):
            self._fill(values, partial(ranked, c), i, place)
            self._fill(best, lambda n: self._better(best[n], values[i, place, n]))
        self._fill(result, lambda n: best[n], i)

    def _first_to_reach(
        self, among: Contenders | None, bars: ir.Var, values: ir.Var, result: ir.Var, i: ir.Expr
    ) -> None:
        found = scratch(self.ranking.width, "int32")
        reaches = tirx.GE if self.ranking.largest else tirx.LE
        self._fill(found, lambda _: tirx.const(0, "int32"))
        with self._classes(among, backwards=True) as (place, c):
            self._fill(
                found, lambda n: tirx.Select(reaches(values[i, place, n], bars[i, n]), c, found[n])
            )
        self._fill(result, lambda n: found[n], i)

    def _better(self, so_far: ir.Expr, x: ir.Expr) -> ir.Expr:
        """The larger or the smaller of the two, in one instruction. NaN is skipped."""
        if str(x.ty) == "float32" and self.ranking.program.target.architecture == "aarch64":
            name = "llvm.maxnum" if self.ranking.largest else "llvm.minnum"
            return tirx.call_llvm_pure_intrin("float32", name, so_far, x)
        return (tirx.Max if self.ranking.largest else tirx.Min)(x, so_far)


def _element(buffer: ir.Var, index: Mapping[int, ir.Expr], rank: int) -> ir.Expr:
    """The element of an operand that broadcasts to that rank."""
    axes = enumerate(map(extent_from, buffer.shape), rank - len(buffer.shape))
    return tirx.BufferLoad(buffer, [0 if extent == 1 else index[axis] for axis, extent in axes])
