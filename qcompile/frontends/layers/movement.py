"""Padding and look-ups."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from tvm import relax

from qcompile.errors import CompileError
from qcompile.frontends.layers.quantization import known_value
from qcompile.frontends.tensor import Tensor, concat
from qcompile.ops.window import Pair


def pad(x: Tensor, widths: Sequence[Pair], fill: Tensor) -> Tensor:
    """Adds the single value `fill` before and after each axis."""
    if not np.any(widths):
        return x
    value = known_value(fill.expect(x.dtype))
    if value is not None and x.size:
        flat = [width for pair in widths for width in pair]
        return x.call(relax.op.nn.pad, flat, "constant", float(value.item()))
    for axis, pair in enumerate(widths):
        before, after = (
            fill.reshape().broadcast_to((*x.shape[:axis], width, *x.shape[axis + 1 :]))
            for width in pair
        )
        x = concat([before, x, after], axis)
    return x


def pad_from_within(
    x: Tensor, widths: Sequence[Pair], mode: Literal["edge", "reflect", "symmetric", "wrap"]
) -> Tensor:
    """Pads with the tensor's own elements, as `numpy.pad` does in that mode."""
    for axis, pair in enumerate(widths):
        x = x.take(np.pad(np.arange(x.shape[axis]), pair, mode), axis)
    return x


def positions(indices: Tensor, extent: int) -> Tensor | np.ndarray:
    """`indices` counted from the front. One out of range fails the compile, or else the call."""
    indices.expect("int32", "int64")
    bounds = f"is outside [{-extent}, {extent - 1}]"
    if indices.value is not None:
        outside = indices.value[(indices.value < -extent) | (indices.value >= extent)]
        if outside.size:
            raise CompileError(f"the index {outside[0]} {bounds}")
        return np.where(indices.value < 0, indices.value + extent, indices.value)
    low, high = (indices.reduce(end, range(indices.rank), False) for end in ("min", "max"))
    inside = (low > -extent - 1).apply("logical_and", high < extent)
    indices.builder.require(inside.expr, f"an index for {indices.builder.name!r} {bounds}")
    return (indices < 0).select(indices + extent, indices)
