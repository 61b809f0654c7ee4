"""Relax's reductions, each with one order of operations for every target."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from tvm import ir, te, tirx

from qcompile.ops import rounding
from qcompile.ops.registry import DEFINITIONS, Definition, compute, extents

# A long last axis is reduced as this many interleaved parts, and then across them. That fills a
# vector on any CPU, and being part of the definition it gives the same bits on all of them.
_PARTS = 16


def lowest(dtype: str) -> ir.Expr:
    return rounding.f32(-math.inf) if dtype == "float32" else _limit(dtype, "min")


def highest(dtype: str) -> ir.Expr:
    return rounding.f32(math.inf) if dtype == "float32" else _limit(dtype, "max")


def _limit(dtype: str, end: str) -> ir.Expr:
    value = end == "max" if dtype == "bool" else int(getattr(np.iinfo(dtype), end))
    return tirx.const(value, dtype)


def _one(dtype: str) -> ir.Expr:
    return tirx.const(1, dtype)


def _zero(dtype: str) -> ir.Expr:
    return tirx.const(0, dtype)


reduce_max = te.comm_reducer(lambda a, b: tirx.Max(a, b), lambda dtype: lowest(str(dtype)), "max")
reduce_min = te.comm_reducer(lambda a, b: tirx.Min(a, b), lambda dtype: highest(str(dtype)), "min")
reduce_product = te.comm_reducer(lambda a, b: a * b, lambda dtype: _one(str(dtype)), "product")


def _over_axes(
    shape: Sequence[int],
    axes: Sequence[int],
    keepdims: bool,
    total: Callable[[list[ir.Expr], list[ir.Expr], list[tirx.IterVar]], ir.Expr],
    extra: tuple[int, ...] = (),
) -> te.Tensor:
    """A reduction whose `total` gets the input's index, `extra` indices and the reduced axes."""
    reduced = {axis: te.reduce_axis((0, shape[axis]), f"k{axis}") for axis in axes}
    kept = [axis for axis in range(len(shape)) if keepdims or axis not in reduced]

    def body(*i: ir.Expr) -> ir.Expr:
        index = dict(zip(kept, i)) | {axis: k.var for axis, k in reduced.items()}
        return total(
            [index[a] for a in range(len(shape))], list(i[len(kept) :]), [*reduced.values()]
        )

    return compute([1 if a in reduced else shape[a] for a in kept] + list(extra), body, "reduce")


def _reduce(
    reducer: Callable[..., ir.Expr],
    identity: Callable[[str], ir.Expr],
    x: te.Tensor,
    axis: Sequence[int] | None,
    keepdims: bool,
) -> te.Tensor:
    shape = extents(x)
    axes = sorted({a % len(shape) for a in (range(len(shape)) if axis is None else axis)})
    if not axes:
        return compute(shape, lambda *i: x(*i), "reduce")
    length = shape[-1]
    if axes[-1] != len(shape) - 1 or length < 2 * _PARTS:
        return _over_axes(shape, axes, keepdims, lambda i, _, k: reducer(x(*i), k))

    def padded(*i: ir.Expr) -> ir.Expr:
        return te.if_then_else(i[-1] < length, x(*i), identity(str(x.dtype)))

    rounds = math.ceil(length / _PARTS)
    whole = x
    if length % _PARTS:
        whole = compute((*shape[:-1], rounds * _PARTS), padded, "whole", cuts=[[-1, length]])
    parts = _over_axes(
        (*shape[:-1], rounds),
        axes,
        keepdims,
        lambda i, part, k: reducer(whole(*i[:-1], i[-1] * _PARTS + part[0]), k),
        extra=(_PARTS,),
    )
    k = te.reduce_axis((0, _PARTS), "part")
    return compute(extents(parts)[:-1], lambda *i: reducer(parts(*i, k), k), "across_parts")


def reads_by_element(op: str, shape: Sequence[int], axis: Sequence[int] | int | None) -> bool:
    """Whether a reduction runs along the last axis without taking it a vector at a time."""
    axes = range(len(shape)) if axis is None else np.atleast_1d(axis) % len(shape)
    if len(shape) - 1 not in axes or shape[-1] == 1:
        return False
    return shape[-1] < 2 * _PARTS or op in ("relax.argmax", "relax.argmin")


def _position(
    reducer: Callable[..., ir.Expr],
    identity: Callable[[str], ir.Expr],
    x: te.Tensor,
    axis: int,
    keepdims: bool,
) -> te.Tensor:
    """The first position of the extreme value; the last position if NaN leaves none equal to it."""
    shape = extents(x)
    axis %= len(shape)
    extreme = _reduce(reducer, identity, x, [axis], True)

    def first(i: list[ir.Expr], _: object, k: list[tirx.IterVar]) -> ir.Expr:
        found = x(*i) == extreme(*i[:axis], 0, *i[axis + 1 :])
        return te.min(tirx.Select(found, i[axis], shape[axis] - 1), k)

    position = _over_axes(shape, [axis], keepdims, first)
    return compute(extents(position), lambda *i: position(*i).astype("int64"), "position")


DEFINITIONS.update(
    {
        "relax.sum": Definition(partial(_reduce, te.sum, _zero)),
        "relax.prod": Definition(partial(_reduce, reduce_product, _one)),
        "relax.max": Definition(partial(_reduce, reduce_max, lowest)),
        "relax.min": Definition(partial(_reduce, reduce_min, highest)),
        "relax.argmax": Definition(partial(_position, reduce_max, lowest)),
        "relax.argmin": Definition(partial(_position, reduce_min, highest)),
    }
)
