"""Two pixels in each vector, for layers whose channels would leave half of their last one empty.

With 16 lanes, 24 channels take two vectors for each pixel, but only three for a pair: each has
8 channels of both pixels. The weights are loaded into both halves, and a blend of two broadcasts
gives each half its pixel's activations. Each accumulator adds the same products in the same order.
"""

from dataclasses import replace
from functools import cache

from qcompile.graph.dims import ceil_div, greatest, is_static
from qcompile.schedules.core.dot import Dot
from qcompile.schedules.core.operands import Operands

# Only AVX-512 blends as it loads.
_LANES = 16
# With fewer half vectors the loads set the pace, and with more the blends cost what is saved.
HALF_VECTORS = 3
# With fewer pixels a tile has too few accumulators to hide the instruction's latency.
_FEWEST_PIXELS = 16


@cache
def paired(dot: Dot) -> Dot:
    """The instruction, with half of its lanes for each of two pixels."""
    return replace(dot, lanes=dot.lanes // 2, pixels=2, held_words=1, paired=True)


def pays(operands: Operands) -> bool:
    geometry, dot = operands.problem.geometry, operands.dot
    return (
        dot.lanes == _LANES
        and is_static(geometry.inputs, geometry.outputs)
        and ceil_div(2 * geometry.group_outputs, dot.lanes) == HALF_VECTORS
        and greatest(geometry.rows * geometry.columns) >= _FEWEST_PIXELS
    )
