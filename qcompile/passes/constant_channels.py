"""Moves the input channels that hold a constant into the bias of the layer that reads them.

    conv(x, w) + b == conv(x, w with zeros for channel c) + (b + v * sum(w[..., c]))

where channel c of x is v at every pixel, and the window sees no padding. Weight decay and pruning
leave filters that are all zero, and such a filter's channel is just its activated bias.
`prune_channels` then removes it. Bit-exact in integers; a float sum adds in another order.
"""

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import (
    attributes_of,
    constant,
    dtype_of,
    op_name,
    operands_of,
    shape_of,
    value_of,
    with_operands,
)
from qcompile.graph.evaluation import evaluate_op, is_foldable
from qcompile.graph.scalars import NotInterpretable
from qcompile.ops.registry import split_operands
from qcompile.passes.analysis.filters import Filters, filters_of
from qcompile.passes.rewrite import Rewriter, calls_of, function_pass, readers_of, rewrite

# The channels of a tensor that are constant, and their values.
_Constants = tuple[np.ndarray, np.ndarray]


def fold_constant_channels() -> tvm.transform.Pass:
    return function_pass("FoldConstantChannels", _fold_all)


def _fold_all(function: relax.Function) -> relax.Function:
    calls, readers = calls_of(function), readers_of(function)
    known = _constant_channels(calls)

    def rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
        if op_name(call) != "relax.add" or len(readers[call.args[0]]) > 1:
            return None
        source, bias = calls.get(call.args[0]), value_of(call.args[1])
        if source is None or bias is None or (filters := filters_of(source)) is None:
            return None
        if filters.is_depthwise or source.args[0] not in known:
            return None
        channels, values = known[source.args[0]]
        if (folded := _folded(source, filters, channels, values)) is None:
            return None
        weights, sums = folded
        layer = graph.producer(call.args[0])
        x, _, *zeros = operands_of(layer)
        product = with_operands(layer, [x, constant(weights), *zeros])
        total = (bias + sums).astype(bias.dtype)
        fits = np.isfinite(total).all() if sums.dtype.kind == "f" else (total == bias + sums).all()
        return relax.op.add(product, constant(total)) if fits else None

    return rewrite(function, rule) if known else function


def _constant_channels(calls: dict[relax.Var, relax.Call]) -> dict[relax.Expr, _Constants]:
    known: dict[relax.Expr, _Constants] = {}
    for var, call in calls.items():
        if (filters := filters_of(call)) is not None:
            if len(channels := np.flatnonzero(filters.zero_outputs)):
                known[var] = channels, np.zeros(len(channels), dtype_of(var))
        elif known.keys() & operands_of(call) and (found := _through(call, known)):
            known[var] = found
    return known


def _through(call: relax.Call, known: dict[relax.Expr, _Constants]) -> _Constants | None:
    """The constant channels of an elementwise op on one tensor and literal parameters."""
    definition = ops.DEFINITIONS.get(op_name(call))
    if definition is None or definition.element is None or not is_foldable(call):
        return None
    varying = {x for x in operands_of(call) if value_of(x) is None}
    if len(varying) > 1 or shape_of(x := varying.pop()) != shape_of(call):
        return None
    (mapped, whole), (channels, values) = split_operands(call), known[x]
    if x in whole:
        return None
    operands = []
    for value in map(value_of, mapped):
        if value is not None and any(extent != 1 for extent in value.shape[:-1]):
            return None
        spread = None if value is None else np.broadcast_to(value.ravel(), shape_of(x)[-1])
        operands.append(values if spread is None else spread[channels])
    tables = [value for value in map(value_of, whole) if value is not None]
    try:
        result = evaluate_op(op_name(call), *operands, *tables, **definition.arguments(call))
    except NotInterpretable:
        return None
    return channels, result


def _folded(
    layer: relax.Call, filters: Filters, channels: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The weights without those input channels, and what the channels add to each output."""
    zeros, wide = operands_of(layer)[2:], np.float64 if values.dtype.kind == "f" else np.int64
    x_zero = value_of(zeros[0]) if zeros else np.zeros(())
    if x_zero is None or x_zero.size > 1:
        return None
    centered = values.astype(wide) - x_zero.item()
    is_padded = any(attributes_of(layer).get("padding", ()))
    foldable = centered == 0 if is_padded else np.isfinite(centered)
    foldable &= ~filters.unread_inputs[channels]
    if not foldable.any():
        return None
    weights = filters.weights.copy()
    axes = (filters.output_axis, filters.input_axis), (0, -1)
    by_input, zero = np.moveaxis(weights, *axes), np.moveaxis(filters.zero, *axes)
    taps = by_input[..., channels[foldable]].astype(wide) - zero
    by_input[..., channels[foldable]] = zero
    return weights, (taps * centered[foldable]).reshape(len(taps), -1).sum(1)
