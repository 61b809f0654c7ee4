"""The ops that a graph may hold: ours, which are declared here, and a set of Relax's own.

`DEFINITIONS` lists them all, each with its plain tensor expression.
"""

from qcompile.ops import (  # noqa: F401 (they fill DEFINITIONS)
    arithmetic,
    fixed_point,
    movement,
    reduction,
)
from qcompile.ops.convolution import CONV2D, FLOAT_CONV2D, conv2d
from qcompile.ops.matrix import FLOAT_MATMUL, MATMUL, matmul
from qcompile.ops.pooling import MAX_POOL, SUM_POOL, sum_pool
from qcompile.ops.quantization import (
    DEQUANTIZE,
    LOOKUP,
    QUANTIZE,
    REQUANTIZE,
    dequantize,
    lookup,
    quantize,
    quantize_away,
    requantize,
    widen_half,
)
from qcompile.ops.registry import DEFINITIONS
from qcompile.ops.resampling import RESAMPLE, resample

__all__ = [
    "CONV2D",
    "DEFINITIONS",
    "DEQUANTIZE",
    "FLOAT_CONV2D",
    "FLOAT_MATMUL",
    "LOOKUP",
    "MATMUL",
    "MAX_POOL",
    "QUANTIZE",
    "REQUANTIZE",
    "RESAMPLE",
    "SUM_POOL",
    "conv2d",
    "dequantize",
    "lookup",
    "matmul",
    "quantize",
    "quantize_away",
    "requantize",
    "resample",
    "sum_pool",
    "widen_half",
]
