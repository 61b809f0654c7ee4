"""Which rows, columns and channels a sliding window takes together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from qcompile.ops.window import Window
from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.problem import Geometry
from qcompile.targets import Target

# Registers left to the epilogue's constants and to temporaries.
_SPARE_REGISTERS = 6
_MOST_COLUMNS = 8


@dataclass(frozen=True)
class WindowSweep:
    """One way of sliding the window along a band, for a block of channels.

    A word holds `dot.depth` successive rows of the band's input. Its output rows, the *phases*,
    share those words, and each has its weights shifted to where its window starts in them.
    """

    window: Window
    dot: Dot
    block: int
    phases: int
    target: Target
    # 1, or 2 if the weights overflow the instruction's type: w = w // 2 + (w + 1) // 2.
    weight_parts: int = 1

    @property
    def input_rows(self) -> int:
        return (self.phases - 1) * self.window.strides[0] + self.window.size[0]

    @property
    def word_rows(self) -> int:
        return math.ceil(self.input_rows / self.dot.depth)

    def weight_rows(self, phase: int) -> dict[int, int]:
        """For each row of words that a phase reads, the row of the window at which it starts."""
        first, depth = phase * self.window.strides[0], self.dot.depth
        rows = range(first // depth, (first + self.window.size[0] - 1) // depth + 1)
        return {row: row * depth - first for row in rows}

    @property
    def shifts(self) -> list[int]:
        """The rows of the window at which a word starts. Each has a row of packed weights."""
        return sorted({r for phase in range(self.phases) for r in self.weight_rows(phase).values()})

    def _registers(self, lane_bytes: int) -> float:
        # ARMv7 has two registers of 8 bytes for each of 16.
        halves = 2 if self.target.architecture == "armv7" else 1
        return math.ceil(halves * self.block * lane_bytes / self.target.vector_bytes) / halves

    @property
    def _word_registers(self) -> float:
        return self.word_rows * self.window.size[1] * self._registers(self.dot.word_bytes)

    @property
    def _weight_registers(self) -> float:
        words = len(self.shifts) * self.window.size[1] * self.weight_parts
        return words * self._registers(self.dot.word_bytes)

    @property
    def _room(self) -> float:
        return self.target.vector_registers - _SPARE_REGISTERS - self.dot.temporaries

    @property
    def finished_together(self) -> int:
        """The pixels that go through the epilogue at once, so that their bytes fill a register."""
        return 1 if self.dot.x_type == "float32" else max(1, self.target.vector_bytes // self.block)

    @property
    def carries_words(self) -> bool:
        """Whether all of the window's words stay in registers from one column to the next."""
        return self._word_registers + 2 * self._registers(4) <= self._room

    @property
    def columns(self) -> int:
        """The columns of a register tile. Several share the words that cannot be carried."""
        if self.carries_words:
            return max(1, self.finished_together // self.phases)
        room = self._room - self.window.size[1] * self._registers(self.dot.word_bytes)
        return max(1, min(_MOST_COLUMNS, int(room / self.phases / self._registers(4))))

    @property
    def holds_weights(self) -> bool:
        """Whether the weights stay in registers too."""
        others = self._word_registers + 2 * self._registers(4)
        return self.carries_words and others + self._weight_registers <= self._room

    @property
    def unrolled_tiles(self) -> int:
        """The tiles in a loop's body: so many that no carried word has to change its register.

        x86 cores copy a register by renaming it, at no cost.
        """
        if not self.carries_words or self.target.architecture == "x86_64":
            return 1
        return math.ceil(self.window.size[1] / (self.columns * self.window.strides[1]))


@dataclass(frozen=True)
class Fields:
    """Successive fields of a row that are alike.

    With a dilation d, a *field* is every d-th column, along which the window slides as if it had no
    dilation. Its *positions* count such columns of the padded input.
    """

    first: int
    count: int
    columns: int  # of the output, in each
    inside: range  # the positions that are no padding


def fields_of(geometry: Geometry) -> Iterator[Fields]:
    dilation, left = geometry.window.dilation[1], geometry.window.padding[1]

    def extents(field: int) -> tuple[int, range]:
        low, high = (math.ceil((edge + left - field) / dilation) for edge in (0, geometry.width))
        return len(range(field, geometry.columns, dilation)), range(low, high)

    for (columns, inside), run in groupby(range(min(dilation, geometry.columns)), extents):
        alike = list(run)
        yield Fields(alike[0], len(alike), columns, inside)


def bands_of(geometry: Geometry, phases: int) -> int:
    """With a dilation d, a band has every d-th row, and d bands are interleaved."""
    dilation = geometry.window.dilation[0]
    whole, rest = divmod(geometry.rows, phases * dilation)
    return whole * dilation + min(rest, dilation)


def block_starts(channels: int, block: int, least: int) -> list[tuple[int, int]]:
    """Each block's width and first channel. The last may be narrower, and reach back."""
    whole, rest = divmod(channels, block)
    blocks = [(block, n * block) for n in range(whole)]
    last = least if rest <= least else block
    return blocks + [(last, channels - last)] * bool(rest)
