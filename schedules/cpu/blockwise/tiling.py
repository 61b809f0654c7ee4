"""The knobs of the blockwise matmul, and their defaults."""

from dataclasses import dataclass

from qcompile.ops.block_weights import PANEL
from qcompile.schedules.core.knobs import BOTH, Space
from qcompile.schedules.cpu.blockwise.products import ByteProducts, FloatProducts, NibbleProducts
from qcompile.targets import Target

# From this many weights on, even one row is worth sharing among threads.
_THREADED_WEIGHTS = 2**16


@dataclass(frozen=True)
class StripTiling:
    rows: int  # of a whole register tile
    columns: int  # output channels of a whole register tile
    row_columns: int  # output channels of the register tile of a single row
    threaded: bool

    @property
    def strip(self) -> int:
        """The output channels of one task."""
        return max(PANEL, self.columns, self.row_columns)


def strip_tilings(
    products: ByteProducts | FloatProducts, target: Target, weights: int
) -> Space[StripTiling]:
    lanes, per_register = products.dot.lanes, target.vector_bytes // 4
    rows, columns = 8 if target.vector_registers > 16 else 4, max(lanes, 2 * per_register)
    if isinstance(products, NibbleProducts):  # the registers hold a whole run of weights
        rows, columns = 8, lanes
    elif isinstance(products, ByteProducts) and per_register == PANEL:
        # Four rows are as quick as eight here, and their results compete less for a cache's sets.
        rows = 4
    elif isinstance(products, ByteProducts) and products.shares_units:
        rows = 4  # each result takes two registers: a block's accumulator, and the total
    # A single row is bound by memory, which is quickest to read one panel after another. Float
    # multiply-adds are one long chain, however, and need four at a time to hide their latency.
    row_columns = max(PANEL, 4 * lanes) if isinstance(products, FloatProducts) else PANEL
    free = {
        "rows": (2, 3, 4, 6, 8, 12),
        "columns": [lanes * count for count in (1, 2, 4)],
        "row_columns": [width for width in (PANEL, 2 * PANEL, 4 * PANEL) if width <= 8 * lanes],
        "threaded": BOTH,
    }
    return Space([StripTiling(rows, columns, row_columns, weights >= _THREADED_WEIGHTS)], free)
