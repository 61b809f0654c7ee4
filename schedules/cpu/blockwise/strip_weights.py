"""A strip's weights as register tiles read them: in place, or unpacked once for all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent
from qcompile.graph.dim_expressions import kernel_expression
from qcompile.ops.block_weights import PANEL
from qcompile.ops.serial import Position, when
from qcompile.schedules.cpu.blockwise.products import ByteProducts, lowered_by
from qcompile.schedules.cpu.blockwise.statements import counted, store_vector, vector
from qcompile.schedules.cpu.blockwise.tiling import StripTiling
from qcompile.schedules.tir.prefetch import hint

# The cache lines of weights by which prefetching leads, to cover the latency of memory.
_PREFETCHED_LINES = 64


@dataclass(frozen=True)
class StripWeights:
    words: ir.Var
    bits: int
    zero: int | None  # the zero point, if it is one known integer
    tiling: StripTiling
    strip: ir.Expr
    lanes: int
    run_length: int
    prepared: ir.Var | None = None  # [register tile, word, channel], from `ByteProducts.prepare`

    def offset(self, products: ByteProducts) -> int:
        """How much less than the stored weights the tiles multiply by."""
        centered = self.prepared is not None and self.bits == 4 and self.zero in range(16)
        return (self.zero or 0) if centered else products.weight_offset(self.bits)

    def prepare(self, products: ByteProducts, tiles: Extent) -> "StripWeights":
        """Unpacks the strip for a signed instruction, unless there are no `tiles` to read it."""
        tiling, words = self.tiling, self.run_length // 4
        runs = int(self.words.shape[1]) // self._stored
        shape = tiling.strip // tiling.columns, runs * words, tiling.columns
        prepared = T.alloc_buffer(shape, "int32", layout=None)
        own = replace(self, prepared=prepared)
        more = own.offset(products) - self.offset(products)
        for start in range(0, tiling.strip, self.lanes):
            with when(kernel_expression(tiles) > 0), counted(runs) as run:
                self.prefetch_run(0, [start], run)
                read = partial(self.read, 0, start, run)
                tile, column = divmod(start, tiling.columns)
                parts = products.prepare(read, self.run_length, self.bits, tiling.rows)
                for n, part in enumerate(parts):
                    store_vector(prepared, lowered_by(more, part), tile, run * words + n, column)
        return own

    def place(self, skipped: Position, channel: int) -> tuple[ir.Expr, int]:
        """The panel and lane of a channel, counted from `skipped` panels into the strip."""
        panels, width = int(self.words.shape[0]), self.tiling.strip
        panel = self.strip * (width // PANEL) + skipped + channel // PANEL
        # A last strip that is not full repeats a panel.
        return tirx.min(panel, panels - 1) if panels * PANEL % width else panel, channel % PANEL

    def read(self, skipped: Position, channel: int, run: Position, word: int) -> ir.Expr:
        """A word of a run, for the vector of channels that starts there."""
        if self.prepared is None:
            panel, lane = self.place(skipped, channel)
            return vector(self.words, panel, run * self._stored + word, lane, lanes=self.lanes)
        width = self.tiling.columns
        common = math.gcd(PANEL, width)  # `skipped` panels are whole register tiles
        tile = skipped * (PANEL // common) // (width // common) + channel // width
        position = run * (self.run_length // 4) + word
        return vector(self.prepared, tile, position, channel % width, lanes=self.lanes)

    def prefetch_run(self, skipped: Position, channels: Sequence[int], run: Position) -> None:
        for word in range(self._stored) if self.prepared is None else ():
            self.prefetch(self.words, skipped, channels, run * self._stored + word)

    def prefetch(
        self, buffer: ir.Var, skipped: Position, channels: Sequence[int], line: Position
    ) -> None:
        """Fetches ahead of each panel's `line`. The hardware would stop at the end of each page."""
        panels = [self.place(skipped, channel)[0] for channel in channels if not channel % PANEL]
        per_panel = int(buffer.shape[1])
        ahead = len(panels) * per_panel
        if len(panels) == 1:  # it reads one stream, which runs on into the next panel
            ahead = -(-_PREFETCHED_LINES * per_panel // int(self.words.shape[1]))
        for panel in panels:
            T.add_to_parent(hint(buffer, panel, line + ahead, 0))

    @property
    def _stored(self) -> int:
        """The stored words of a run."""
        return self.run_length * self.bits // 32
