"""Ranking floats as their quantized values would rank, with only the best one quantized.

A quantize never decreases, so the best float has the best quantized value. The floats that tie with
it are those up to a *bar*, the worst float with that value, which a table gives.
"""

from dataclasses import dataclass

import numpy as np
from tvm import relax

from qcompile import ops
from qcompile.graph import dtype_of, op_name
from qcompile.ops.on_arrays import dequantized
from qcompile.ops.quantization import BYTES
from qcompile.ops.thresholds import thresholds_of
from qcompile.schedules.core.group import Group


@dataclass(frozen=True)
class QuantizedTies:
    floats: relax.Var
    quantized: relax.Var
    bars: np.ndarray  # by the bits of a quantized value


def ties_of(group: Group, compared: relax.Var, largest: bool) -> QuantizedTies | None:
    """None unless `compared` is an 8-bit quantize, or a dequantize of one that keeps its order."""
    if known := _parameters(group, compared, ops.DEQUANTIZE):
        values = (np.iinfo(known[1].dtype).min + np.arange(256)).astype(known[1].dtype)
        reals = dequantized(values, *known)
        if (reals[1:] > reals[:-1]).all():
            compared = group.calls[compared].args[0]
    known = _parameters(group, compared, ops.QUANTIZE, ops.REQUANTIZE)
    if not known or not 0 < known[0] < np.inf:
        return None
    call = group.calls[compared]
    if dtype_of(call.args[0]) != "float32":
        return None
    below, reaching = thresholds_of(op_name(call), *known)
    # If the largest has the lowest quantized value, all tie, and no match leaves the first class.
    bars = np.array([np.nan, *reaching] if largest else [*below, np.inf], np.float32)
    by_bits = np.roll(bars, np.iinfo(known[1].dtype).min)
    return QuantizedTies(call.args[0], compared, by_bits)


def _parameters(group: Group, var: relax.Var, *names: str) -> list[np.ndarray]:
    """The scale and the 8-bit zero point of such an op, if each is one known number."""
    if op_name(group.calls.get(var)) not in names:
        return []
    values = (group.known_value(x) for x in group.calls[var].args[1:] if x not in group.calls)
    known = [x.reshape(()) for x in values if x is not None and x.size == 1]
    return known if len(known) == 2 and known[1].dtype.name in BYTES else []
