"""The ways to multiply a register tile's activations and weights, for a run of one block.

A vector of weights is one stored word for each of its channels. It is unpacked in registers, and
each row's activations are broadcast against it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import ClassVar

from tvm import ir, tirx

from qcompile.ops.rounding import f32, fenced
from qcompile.schedules import arm
from qcompile.schedules.arm.peepholes import AARCH64
from qcompile.schedules.core.dot import Dot, float_dot
from qcompile.schedules.cpu.blockwise.statements import VectorVariable, as_type, once
from qcompile.schedules.cpu.instructions import DOTS, int16_accumulating_dots
from qcompile.schedules.tir.vectors import joined, lane_count, pieces
from qcompile.targets import Target

# Products of 4-bit weights that an int16 lane adds up in pairs: 16 * 15 * 128 is below 2**15.
LONGEST_RUN = 32

Vectors = list[ir.Expr]


@dataclass(frozen=True)
class TileRun:
    """A run of the reduction, for one register tile."""

    length: int  # a multiple of 8, up to LONGEST_RUN
    bits: int
    accumulators: Sequence[Sequence[VectorVariable]]  # by row, and then by vector of channels
    # Takes a row, a position in the run and a count. It gives a vector if the count is above 1.
    # Positions count floats, or words of four quantized values.
    x: Callable[[int, int, int], ir.Expr]
    w: Callable[[int, int], ir.Expr]  # takes a vector of channels, and a word of the run
    prepared: bool = False  # whether `w` gives what `ByteProducts.prepare` did, not stored words

    @property
    def vectors(self) -> range:
        return range(len(self.accumulators[0]))

    @property
    def stored_words(self) -> int:
        return self.length * self.bits // 32


def _bytewise(words: ir.Expr, function: Callable[[ir.Expr], ir.Expr]) -> ir.Expr:
    as_bytes = tirx.reinterpret(f"uint8x{4 * lane_count(words)}", words)
    return tirx.reinterpret(str(words.ty), function(as_bytes))


def lowered_by(amount: int, words: ir.Expr) -> ir.Expr:
    """The words with each signed byte less `amount`."""
    amounts = tirx.Broadcast(tirx.const(amount, "int8"), 4 * lane_count(words))
    return _bytewise(words, lambda b: tirx.reinterpret(str(amounts.ty), b) - amounts)


def _nibbles(words: ir.Expr) -> list[ir.Expr]:
    """The low and the high nibbles, as bytes."""
    return [once(_bytewise(words, lambda b: b & 15)), once(_bytewise(words, lambda b: b >> 4))]


@dataclass(frozen=True)
class ByteProducts:
    """With an instruction that adds four products of bytes to each int32 lane."""

    dot: Dot
    accumulator_type: ClassVar[str] = "int32"

    @property
    def shares_units(self) -> bool:
        """Whether unpacking and converting hold up the instruction, as on NEON's two units."""
        return self.dot.name == "sdot"

    def weight_offset(self, bits: int) -> int:
        """How much less than the stored weights it multiplies by."""
        return 128 if bits == 8 and self.dot.x_type == "int8" else 0

    def unpacked(self, words: ir.Expr, bits: int) -> list[ir.Expr]:
        if bits == 4:
            return _nibbles(words)
        return [once(_bytewise(words, lambda b: b ^ self.weight_offset(bits)))]

    def emit(self, accumulator: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
        """The weights are the unsigned operand of an instruction that has one."""
        unsigned = self.dot.x_type == "uint8"
        return self.dot.emit(accumulator, w, x) if unsigned else self.dot.emit(accumulator, x, w)

    def prepare(self, w: Callable[[int], ir.Expr], length: int, bits: int, rows: int) -> Vectors:
        """A run of one vector of channels, as the instruction takes it for tiles of `rows`."""
        return [part for n in range(length * bits // 32) for part in self.unpacked(w(n), bits)]

    def _weights(self, run: TileRun, v: int, word: int) -> Vectors:
        stored = run.w(v, word)
        return [once(stored)] if run.prepared else self.unpacked(stored, run.bits)

    def add(self, run: TileRun) -> None:
        lanes, per_word = self.dot.lanes, 1 if run.prepared else 8 // run.bits
        held = 1 if not self.dot.held_words else 2 if run.length % 16 else 4
        rows = range(len(run.accumulators))
        for first in range(0, run.length // 4, max(held, per_word)):
            loaded = [once(run.x(row, first, held)) for row in rows] if held > 1 else []
            for word in range(first, first + max(held, per_word), per_word):
                weights = [self._weights(run, v, word // per_word) for v in run.vectors]
                for part in range(per_word):
                    for row, accumulators in enumerate(run.accumulators):
                        if loaded:
                            x = tirx.Shuffle([loaded[row]], [word + part - first])
                            x = tirx.Broadcast(x, lanes)
                        else:
                            x = once(tirx.Broadcast(run.x(row, word + part, 1), lanes))
                        for each, w in zip(accumulators, weights, strict=True):
                            each.set(self.emit(each.value, x, w[part]))


@dataclass(frozen=True)
class MatrixProducts(ByteProducts):
    """With an instruction that multiplies two rows by two channels, eight bytes deep."""

    matrix: Dot

    def prepare(self, w: Callable[[int], ir.Expr], length: int, bits: int, rows: int) -> Vectors:
        """Each vector holds both operands of two channels, for 16 elements of the run."""
        if rows % 2 or length % 16:
            return super().prepare(w, length, bits, rows)
        places = product(range(0, length // 4, 4), range(0, self.dot.lanes, 2))
        return [_row(self._operands(w, bits, c, first)) for first, c in places]

    def add(self, run: TileRun) -> None:
        if not run.prepared or len(run.accumulators) % 2 or run.length % 16:
            super().add(run)
            return
        pairs = list(zip(run.accumulators[::2], run.accumulators[1::2], strict=True))
        lanes = self.dot.lanes
        squares = [(v, c) for v in run.vectors for c in range(0, lanes, 2)]

        def square(upper: VectorVariable, lower: VectorVariable, c: int) -> VectorVariable:
            corners = [c, c + 1, lanes + c, lanes + c + 1]
            return VectorVariable(tirx.Shuffle([upper.value, lower.value], corners))

        totals = [{(v, c): square(a[v], b[v], c) for v, c in squares} for a, b in pairs]
        for first in range(0, run.length // 4, 4):
            # Words 0 and 2 of the four make one operand, and words 1 and 3 the other.
            weights = {(v, c): pieces(once(run.w(v, first + c // 2)), 4) for v, c in squares}
            for pair, own in enumerate(totals):
                both = [once(run.x(2 * pair + row, first, 4)) for row in range(2)]
                for half in range(2):
                    x = once(tirx.Shuffle(both, list(range(half, 8, 2))))
                    for at, total in own.items():
                        total.set(self.matrix.emit(total.value, x, weights[at][half]))
        for pair_of_rows, own in zip(pairs, totals, strict=True):
            for row, accumulators in enumerate(pair_of_rows):
                order = [2 * (c - c % 2) + 2 * row + c % 2 for c in range(lanes)]
                for v, each in enumerate(accumulators):
                    each.set(tirx.Shuffle([own[v, c].value for c in range(0, lanes, 2)], order))

    def _operands(self, w: Callable[[int], ir.Expr], bits: int, c: int, first: int) -> Vectors:
        lanes, start, apart = self.dot.lanes, first * bits // 8, bits // 4
        zipped = (
            tirx.Shuffle([w(n), w(n + apart)], [c, lanes + c, c + 1, lanes + c + 1])
            for n in range(start, start + apart)
        )
        return [operand for words in zipped for operand in self.unpacked(words, bits)]


class NibbleProducts(ByteProducts):
    """With an instruction that adds a whole run in int16, which only nibbles keep from overflowing.

    An 8-bit weight is multiplied as two of them.
    """

    def weight_offset(self, bits: int) -> int:
        return 0

    def add(self, run: TileRun) -> None:
        lanes = self.dot.lanes
        count = LONGEST_RUN // 8  # stored words, whose nibbles stay in registers for all rows
        for v in run.vectors:
            for start in range(0, run.stored_words, count):
                words = range(start, min(start + count, run.stored_words))
                split = [_nibbles(run.w(v, word)) for word in words]
                positions = range(start * 8 // run.bits, words.stop * 8 // run.bits)
                for row, accumulators in enumerate(run.accumulators):
                    x = _row([once(tirx.Broadcast(run.x(row, n, 1), lanes)) for n in positions])
                    each = accumulators[v]
                    if run.bits == 4:
                        each.set(self.emit(each.value, x, _row([w for two in split for w in two])))
                        continue
                    low, high = (_row(half) for half in zip(*split, strict=True))
                    upper = self.emit(tirx.Broadcast(tirx.const(0, "int32"), lanes), x, high)
                    each.set(self.emit(each.value + (upper << 4), x, low))


def _row(vectors: Sequence[ir.Expr]) -> ir.Expr:
    return joined(vectors, sum(map(lane_count, vectors)))


@dataclass(frozen=True)
class FloatProducts:
    """With float multiply-adds. Each weight is widened, less its zero point, in a register."""

    dot: Dot
    accumulator_type: ClassVar[str] = "float32"

    def add(self, run: TileRun, zeros: Sequence[ir.Expr], whole: bool) -> None:
        """`whole` says that the zero points are integers."""
        lanes = self.dot.lanes
        widened = [self.widened(run, v, zero, whole) for v, zero in enumerate(zeros)]
        for k, weights in enumerate(zip(*widened, strict=True)):
            for row, accumulators in enumerate(run.accumulators):
                x = once(tirx.Broadcast(run.x(row, k, 1), lanes))
                for each, w in zip(accumulators, weights, strict=True):
                    each.set(self.dot.emit(each.value, x, w))

    def widened(self, run: TileRun, v: int, zero: ir.Expr, whole: bool) -> Iterator[ir.Expr]:
        """A vector of channels' weights in the order of K. Each is emitted when it is asked for."""
        for word in range(run.stored_words):
            words = once(run.w(v, word))
            for k in range(32 // run.bits):
                shift = k % 4 * 8 + k // 4 * 4
                yield once(as_type("float32", (words >> shift) & (2**run.bits - 1)) - zero)


class NeonFloatProducts(FloatProducts):
    """Widens in two instructions: one moves a byte into the low bits of 2**23, one subtracts."""

    def widened(self, run: TileRun, v: int, zero: ir.Expr, whole: bool) -> Iterator[ir.Expr]:
        if not whole:
            yield from super().widened(run, v, zero, whole)
            return
        base = tirx.Broadcast(f32(2**23), 4)
        raised, offset = VectorVariable(tirx.reinterpret("uint8x16", base)), once(base + zero)
        for word in range(run.stored_words):
            words = once(run.w(v, word))
            for part in _nibbles(words) if run.bits == 4 else [words]:
                for k in range(4):
                    # A byte whose index is out of range stays as it is. LLVM would turn indices
                    # that it can see into a slower shuffle.
                    hidden = fenced(tirx.reinterpret("float32x4", tirx.Ramp(k - 256, 4, 4)))
                    places = tirx.reinterpret("uint8x16", hidden)
                    table = tirx.reinterpret("uint8x16", part)
                    raised.set(AARCH64.call("tbx1", "uint8x16", raised.value, table, places))
                    yield once(tirx.reinterpret("float32x4", raised.value) - offset)


def products_for(target: Target, quantized: bool) -> ByteProducts | FloatProducts:
    """The target's best way, for activations that are `quantized` or float."""
    if not quantized:
        kind = NeonFloatProducts if target.architecture == "aarch64" else FloatProducts
        return kind(float_dot(target.vector_bytes // 4))
    named = [DOTS[name] for name in target.instructions]
    exact = (dot for dot in named if dot.depth == 4 and not dot.int16_products)
    matrix = next((dot for dot in named if dot.pixels == 2 and dot.x_type == "int8"), None)
    if dot := next(exact, None):
        return MatrixProducts(dot, matrix) if matrix else ByteProducts(dot)
    if target.architecture in arm.NIBBLE_DOTS:
        return NibbleProducts(arm.NIBBLE_DOTS[target.architecture])
    return NibbleProducts([*int16_accumulating_dots(target), DOTS["pmaddubsw.128"]][0])
