"""Removes the channels that meet only zero weights, from every layer that computes them.

    conv(f(conv(x, u)), w) == conv(f(conv(x, u[kept])), w[..., kept])

where w is zero for the other input channels, and f keeps channels apart: it may have elementwise
ops, depthwise convolutions, pools and residual adds. Bit-exact in integers. In floats, an infinity
in a removed channel no longer gives NaN, and a layer with fewer channels may take another method.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import tvm
from tvm import relax

from qcompile import ops
from qcompile.graph import constant, op_name, operands_of, shape_of, value_of, with_operands
from qcompile.ops.movement import RESHAPE, reshaped
from qcompile.ops.registry import split_operands
from qcompile.passes.analysis.axes import PADS, axes_of, padding_of
from qcompile.passes.analysis.filters import Filters, filters_of
from qcompile.passes.rewrite import Rewriter, calls_of, function_pass, readers_of, rebuilt, rewrite

# Kernels are fastest on whole vectors of channels and, beyond one register tile, on whole tiles.
_VECTOR, _WIDEST_TILE, _TILES = 16, 128, (48, 64)


@dataclass
class _ChannelSet:
    """Tensors whose last axes are the same channels."""

    tensors: set[relax.Expr] = field(default_factory=set)
    readers: list[Filters] = field(default_factory=list)  # the layers that mix those channels


def prune_channels() -> tvm.transform.Pass:
    return function_pass("PruneChannels", _prune_all)


def _prune_all(function: relax.Function) -> relax.Function:
    calls, readers = calls_of(function), readers_of(function)
    filters = {var: each for var, call in calls.items() if (each := filters_of(call))}
    dense = {var: each for var, each in filters.items() if not each.is_depthwise}
    kept: dict[relax.Expr, np.ndarray] = {}
    for var, each in dense.items():
        x = calls[var].args[0]
        if x not in kept and each.unread_inputs.any():
            found = _channel_set(x, calls, readers, dense)
            if found and not (mask := _kept(found.readers)).all():
                kept |= dict.fromkeys(found.tensors, mask)
    # A narrow tensor has another type, so it lives beside the wide one until nothing reads that.
    narrow: dict[relax.Expr, relax.Expr] = {}

    def rule(graph: Rewriter, call: relax.Call) -> relax.Expr | None:
        var, operands = graph.var, [narrow.get(x, x) for x in operands_of(call)]
        if var in filters and (var in kept or call.args[0] in kept):
            result = _layer(call, operands, filters[var], kept.get(call.args[0]), kept.get(var))
        elif var in kept:
            result = _channelwise(call, operands, kept[var])
        else:
            return None
        if var not in kept:
            return result
        narrow[var] = graph.emit(result)
        return None

    return rewrite(function, rule) if kept else function


def _channel_set(
    start: relax.Expr,
    calls: dict[relax.Var, relax.Call],
    readers: defaultdict[relax.Expr, set[relax.Var]],
    dense: dict[relax.Var, Filters],
) -> _ChannelSet | None:
    """None unless the channels of `start` begin and end only in dense layers."""
    found, pending = _ChannelSet(), [start]
    while pending:
        if (tensor := pending.pop()) in found.tensors:
            continue
        found.tensors.add(tensor)
        if tensor not in dense:
            if tensor not in calls or not (sources := _same_channels(calls[tensor])):
                return None
            pending += sources
        for reader in readers[tensor]:
            if reader in dense and tensor not in operands_of(calls[reader])[1:]:
                found.readers.append(dense[reader])
            elif reader in calls and tensor in _same_channels(calls[reader]):
                pending.append(reader)
            else:
                return None
    return found


def _same_channels(call: relax.Call) -> list[relax.Expr]:
    """The operands whose channel c is all that the result's channel c needs of them, if any are."""
    name, operands = op_name(call), operands_of(call)
    if name not in ops.DEFINITIONS or not operands or not shape_of(call):
        return []
    channels, last = shape_of(call)[-1:], len(shape_of(operands[0])) - 1
    if ops.DEFINITIONS[name].element is not None:
        mapped, whole = split_operands(call)
        varying = [x for x in mapped if value_of(x) is None and shape_of(x)[-1:] not in ((), (1,))]
        alike = all(shape_of(x)[-1:] == channels and x not in whole for x in varying)
        return varying if alike else []
    if shape_of(operands[0])[-1:] != channels:
        return []
    if name in PADS:
        apart = padding_of(call)[-1] == (0, 0)
    elif name in ("relax.sum", "relax.max"):
        apart = last not in axes_of(call)
    elif filters := filters_of(call):
        apart = filters.is_depthwise
    else:
        apart = name in (RESHAPE, ops.SUM_POOL, ops.MAX_POOL)
    return operands[:1] if apart else []


def _kept(readers: list[Filters]) -> np.ndarray:
    """The channels that are read, and as many others as fill up the last vector or tile."""
    kept = ~np.logical_and.reduce([each.unread_inputs for each in readers])
    count = max(1, int(kept.sum()))
    count += min(-count % step for step in (_TILES if count > _WIDEST_TILE else [_VECTOR]))
    kept[np.flatnonzero(~kept)[: count - kept.sum()]] = True
    return kept


def _part(value: np.ndarray, axis: int, kept: np.ndarray | None) -> np.ndarray:
    if kept is None or not value.ndim or value.shape[axis] == 1:
        return value
    return value.compress(kept, axis)


def _layer(
    call: relax.Call,
    operands: list[relax.Expr],
    filters: Filters,
    inputs: np.ndarray | None,
    outputs: np.ndarray | None,
) -> relax.Call:
    weights = _part(filters.weights, filters.output_axis, outputs)
    if operands[2:]:
        operands[3] = constant(_part(filters.zero, filters.output_axis, outputs))
    if filters.is_depthwise:
        return rebuilt(call, operands[0], constant(weights), *operands[2:], groups=len(weights))
    operands[1] = constant(_part(weights, filters.input_axis, inputs))
    return with_operands(call, operands)


def _channelwise(call: relax.Call, operands: list[relax.Expr], kept: np.ndarray) -> relax.Expr:
    if op_name(call) == RESHAPE:
        return reshaped(operands[0], (*shape_of(call)[:-1], int(kept.sum())))
    if ops.DEFINITIONS[op_name(call)].element is not None:
        for n, operand in enumerate(split_operands(call)[0]):
            if (value := value_of(operand)) is not None:
                operands[n] = constant(_part(value, -1, kept))
    return with_operands(call, operands)
