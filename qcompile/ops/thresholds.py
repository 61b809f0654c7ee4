"""The floats at which a quantized value changes.

A quantize with a positive scale never decreases, so 255 thresholds describe it on every float.
"""

import numpy as np

from qcompile.graph.evaluation import evaluate_op

_INFINITY = int(np.float32("inf").view(np.int32))


def thresholds_of(op: str, scale: np.ndarray, zero: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each 8-bit value but the lowest, the last float below it and the first that reaches it.

    `op` is `QUANTIZE` or `REQUANTIZE`. Its scale is one positive, finite number.
    """
    wanted = np.iinfo(zero.dtype).min + np.arange(1, 256)
    below, reaching = np.full(255, -_INFINITY, np.int64), np.full(255, _INFINITY, np.int64)
    while (reaching - below > 1).any():
        middle = (below + reaching) // 2
        reaches = evaluate_op(op, _float_at(middle), scale, zero) >= wanted
        below, reaching = np.where(reaches, below, middle), np.where(reaches, middle, reaching)
    return _float_at(below), _float_at(reaching)


def _float_at(rank: np.ndarray) -> np.ndarray:
    """The floats in their order, counted from zero."""
    magnitude = np.abs(rank).astype(np.int32).view(np.float32)
    return np.where(rank < 0, -magnitude, magnitude)
