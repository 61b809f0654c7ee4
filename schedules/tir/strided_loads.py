"""Reads a vector of nearby, evenly spaced elements by whole loads and shuffles.

TVM would load each lane by itself. No load leaves the span from the first element to the last.
"""

from tvm import ir, tirx

from qcompile.schedules.tir.vectors import element_of, lane_count, peephole

LONGEST_STRIDE = 4


def _replace(load: ir.TensorLoad) -> ir.Expr:
    ramp, lanes = load.indices[0], lane_count(load)
    if not isinstance(ramp, tirx.Ramp) or not isinstance(ramp.stride, tirx.IntImm):
        return load
    stride = int(ramp.stride)
    if stride in (0, 1) or abs(stride) > min(LONGEST_STRIDE, lanes // 2):
        return load
    if element_of(load) == "bool" or lanes != int(ramp.lanes):
        return load
    offsets = [lane * stride for lane in range(lanes)]
    lowest = min(offsets)
    last = max(offsets) + 1 - lanes  # the last load reaches back
    starts = [*range(lowest, last, lanes), last]
    loads = [tirx.BufferLoad(load.source, [tirx.Ramp(ramp.base + at, 1, lanes)]) for at in starts]
    parts = [(offset - lowest) // lanes for offset in offsets]
    order = [n * lanes + offset - starts[n] for n, offset in zip(parts, offsets, strict=True)]
    return tirx.Shuffle(loads, order)


shuffle_strided_loads = peephole("ShuffleStridedLoads", ir.TensorLoad, _replace)
