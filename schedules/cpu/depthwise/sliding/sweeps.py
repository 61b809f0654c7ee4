"""The statements that slide the window along one band, for one block of channels."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import product

from tvm import ir, tirx

from qcompile.ops.serial import Position, when
from qcompile.schedules.cpu.blockwise.statements import VectorVariable, once, vector
from qcompile.schedules.cpu.depthwise.sliding.control import BlockEnds, buffer_from, unrolled_loop
from qcompile.schedules.cpu.depthwise.sliding.layout import Fields, WindowSweep
from qcompile.schedules.cpu.depthwise.sliding.products import accumulated, words_of
from qcompile.schedules.tir.loops import round_up

# An output's phase, its column in its field, and its accumulators.
Finished = tuple[int, Position, ir.Expr]
# Words by their row and their position.
_Words = dict[tuple[int, int], ir.Expr]


@dataclass(frozen=True)
class SweepWriter:
    sweep: WindowSweep
    shifts: Sequence[int]  # of the packed weights, which also serve bands with more phases
    read: Callable[[int, Position], ir.Expr]  # the block's input, by row of the band and position
    padding: ir.Expr  # the same, outside the image
    weights: ir.TensorLoad  # the block's first packed weight
    initial: ir.TensorLoad | None  # its first initial accumulator; None for zeros
    finish: Callable[[Sequence[Finished]], None]
    _ends: BlockEnds = field(default_factory=BlockEnds)

    def write(self, fields: Fields, span: ir.Expr, spans: int) -> None:
        """One span of a field: a loop over its share of the tiles that read no padding.

        The first span also has the tiles before those, and the last one the tiles after them.
        """
        sweep, inside, width = self.sweep, fields.inside, self.sweep.columns
        size, stride = sweep.window.size[1], sweep.window.strides[1]
        carried = max(0, size - stride) * sweep.carries_words
        head = round_up(max(0, math.ceil((inside.start - carried) / stride)), width)
        count = max(0, (min(fields.columns, (inside.stop - size) // stride + 1) - head) // width)
        spans = max(1, min(spans, count // size))  # so that no later span starts in the padding
        first, end = ((span + n) * count // spans for n in (0, 1))
        nothing = tirx.Broadcast(tirx.const(0, sweep.dot.word_type), sweep.block)
        places = product(range(sweep.word_rows), range(carried))
        kept = {place: VectorVariable(nothing) for place in places}

        def start(offset: Position, column: int, inside: range) -> None:
            for (row, n), each in kept.items():
                each.set(self._word(offset, inside, {}, row, column * stride + n))

        def tile(offset: Position, column: int) -> None:
            columns = range(column, min(column + width, fields.columns))
            words = {(row, column * stride + n): once(x.value) for (row, n), x in kept.items()}
            self._tile(offset, columns, inside, words)
            for (row, n), each in kept.items():
                each.set(words[row, columns.stop * stride + n])

        with when(span < spans):
            with when(span < 1):
                start(0, 0, inside)
                for column in range(0, min(head, fields.columns), width):
                    tile(0, column)
            if spans > 1:
                with when(span >= 1):
                    start(first * width, head, range(inside.stop))
            if count:
                extent = count if spans == 1 else end - first
                unrolled_loop(
                    extent, sweep.unrolled_tiles, lambda n: tile((first + n) * width, head)
                )
            with when(span >= spans - 1):
                for column in range(head + count * width, fields.columns, width):
                    tile(0, column)

    def _word(self, offset: Position, inside: range, words: _Words, row: int, at: int) -> ir.Expr:
        """The word at a position, `offset` output columns further on. It is made only once."""
        sweep, depth = self.sweep, self.sweep.dot.depth
        if (row, at) not in words:
            rows = range(row * depth, min(sweep.input_rows, (row + 1) * depth))
            position = offset * sweep.window.strides[1] + at
            values = [self.read(r, position) if at in inside else self.padding for r in rows]
            words[row, at] = once(words_of(sweep.dot, sweep.target, values))
        return words[row, at]

    def _tile(self, offset: Position, columns: range, inside: range, words: _Words) -> None:
        sweep, phases, waiting = self.sweep, range(self.sweep.phases), []
        # Carried words are at hand for each phase in turn, which then needs fewer accumulators.
        for turn in [range(p, p + 1) for p in phases] if sweep.carries_words else [phases]:
            waiting += self._accumulate(offset, turn, columns, inside, words)
            while len(waiting) >= sweep.finished_together:
                self.finish(waiting[: sweep.finished_together])
                del waiting[: sweep.finished_together]
                if sweep.carries_words and not sweep.holds_weights:
                    self._ends.end_block()
        for each in waiting:
            self.finish([each])
        if not sweep.carries_words:
            self._ends.end_block()

    def _accumulate(
        self, offset: Position, phases: range, columns: range, inside: range, words: _Words
    ) -> list[Finished]:
        """Each accumulator takes its taps row by row, as in any schedule of a float layer."""
        sweep, dot, block = self.sweep, self.sweep.dot, self.sweep.block
        size, stride = sweep.window.size[1], sweep.window.strides[1]
        weights = buffer_from(self.weights, reloaded=not sweep.holds_weights)
        pixels = enumerate(product(phases, columns), phases.start * len(columns))
        totals = {pixel: VectorVariable(self._initial(n)) for n, pixel in pixels}
        terms: dict[tuple[int, int], list[tuple[ir.Expr, ir.Expr]]] = {each: [] for each in totals}

        @cache
        def weight(shift: int, tap: int, part: int) -> ir.Expr:
            word = (self.shifts.index(shift) * size + tap) * sweep.weight_parts + part
            return vector(weights, word * block, lanes=block)

        def add(pixel: tuple[int, int]) -> None:
            totals[pixel].set(accumulated(dot, totals[pixel].value, terms[pixel]))
            terms[pixel].clear()

        positions = range(columns[0] * stride, columns[-1] * stride + size)
        parts = range(sweep.weight_parts)
        for row, at, part, pixel in product(range(sweep.word_rows), positions, parts, totals):
            shift, tap = sweep.weight_rows(pixel[0]).get(row), at - pixel[1] * stride
            if shift is not None and 0 <= tap < size:
                word = self._word(offset, inside, words, row, at)
                terms[pixel].append((word, weight(shift, tap, part)))
                if len(terms[pixel]) == dot.words:
                    add(pixel)
        for pixel in totals:
            if terms[pixel]:
                add(pixel)
        return [(phase, offset + column, each.value) for (phase, column), each in totals.items()]

    def _initial(self, pixel: int) -> ir.Expr:
        """Loaded for each pixel, since a copy of a register would take a vector unit's time."""
        block = self.sweep.block
        if self.initial is None:
            return tirx.Broadcast(tirx.const(0, "float32"), block)
        copy = pixel % self.sweep.finished_together
        return vector(buffer_from(self.initial, reloaded=True), copy * block, lanes=block)
