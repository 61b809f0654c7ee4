"""The instructions that multiply a block of channels, and the shuffles that feed them."""

import math
from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
from tvm import ir, tirx

from qcompile.ops.rounding import fenced
from qcompile.schedules.core.dot import Dot
from qcompile.schedules.cpu.blockwise.statements import as_type, once
from qcompile.schedules.cpu.instructions import dots_for
from qcompile.schedules.tir.vectors import element_of, joined, lane_count, pieces
from qcompile.targets import Target

_PAIR_LANES = 8


def _byte_pairs(name: str, multiply: str) -> Dot:
    """NEON multiplies bytes twice as fast as int16. This adds two products before it widens."""

    def emit(acc: ir.Expr, x: ir.Expr, w: ir.Expr) -> ir.Expr:
        pairs = zip(pieces(x, _PAIR_LANES), pieces(w, _PAIR_LANES), strict=True)
        products = (tirx.call_llvm_pure_intrin("int16x8", multiply, *pair) for pair in pairs)
        return acc + as_type("int32", reduce(add, products))

    return Dot(name, _PAIR_LANES, "int8", "int8", emit, 1, 2, 1, words=2, int16_products=2)


# By the instruction for int16 that each stands in for.
_BYTE_PAIRS = {
    "smlal": _byte_pairs("smlal.8h", "llvm.aarch64.neon.smull"),
    "vmlal": _byte_pairs("vmlal.s8", "llvm.arm.neon.vmulls"),
}


def dots_of(target: Target, x_type: str) -> list[Dot]:
    """The instructions for a layer, fastest first. The last takes any weights."""
    dots = [dot for dot in dots_for(target, x_type) if not dot.shuffles]
    return [_BYTE_PAIRS[dots[0].name], *dots] if dots[0].name in _BYTE_PAIRS else dots


def weight_parts(dot: Dot, weights: np.ndarray) -> int:
    """Into how many parts `dot` needs centered weights [channel, tap] split; 0 if it cannot."""
    limits = np.iinfo(dot.w_type)
    parts = math.ceil(max(1, weights.min() / limits.min, weights.max() / limits.max))
    if not dot.int16_products:
        return parts if parts <= 2 else 0
    # The only sum of two products that overflows int16 is twice -128 * -128.
    return int(parts == 1 and (weights == limits.min).sum(axis=1).max() < 2)


def words_of(dot: Dot, target: Target, rows: Sequence[ir.Expr]) -> ir.Expr:
    """A word for each channel, from up to `dot.depth` vectors of those channels.

    The last vector fills the rest of the word, where the weights are zero.
    """
    rows = [*rows, *[rows[-1]] * (dot.depth - len(rows))]
    count = lane_count(rows[0])
    if dot.depth == 1:
        return as_type(dot.word_type, rows[0])
    if dot.depth == 2:
        operands = as_type(dot.x_type, _zipped(*rows))
    elif target.vector_bytes == 16:
        pairs = (_as_lanes("int16", _zipped(*rows[n : n + 2])) for n in (0, 2))
        operands = _zipped(*map(once, pairs))
    else:
        # Wider registers shuffle bytes only within 16, so runs of four channels are gathered first.
        halves = (_kept_apart(side_by_side(rows[n : n + 2])) for n in (0, 2))
        order = np.arange(count).reshape(4, -1).T
        runs = tirx.Shuffle([_as_lanes("int32", half) for half in halves], order.ravel().tolist())
        runs = _kept_apart(_as_lanes(element_of(rows[0]), runs))
        within = np.arange(4 * count).reshape(-1, 4, 4).swapaxes(1, 2)
        operands = tirx.Shuffle([runs], within.ravel().tolist())
    return _as_lanes(dot.word_type, operands)


def _kept_apart(vector: ir.Expr) -> ir.Expr:
    """Stops LLVM from merging two shuffles into one, which takes it more instructions."""
    return _as_lanes(element_of(vector), fenced(_as_lanes("float32", vector)))


def _zipped(*vectors: ir.Expr) -> ir.Expr:
    order = np.arange(len(vectors) * lane_count(vectors[0])).reshape(len(vectors), -1).T
    return tirx.Shuffle(list(vectors), order.ravel().tolist())


def _as_lanes(element: str, vector: ir.Expr) -> ir.Expr:
    size = lane_count(vector) * np.dtype(element_of(vector)).itemsize
    return tirx.reinterpret(f"{element}x{size // np.dtype(element).itemsize}", vector)


def accumulated(dot: Dot, acc: ir.Expr, terms: Sequence[tuple[ir.Expr, ir.Expr]]) -> ir.Expr:
    """`acc` plus the products of up to `dot.words` pairs of words and weights."""

    def runs(vector: ir.Expr) -> list[ir.Expr]:
        return [vector] if lane_count(vector) == dot.lanes else pieces(vector, dot.lanes)

    x, w = (
        map(side_by_side, zip(*map(runs, each), strict=True)) for each in zip(*terms, strict=True)
    )
    return side_by_side(list(map(dot.emit, runs(acc), x, w)))


def side_by_side(vectors: Sequence[ir.Expr]) -> ir.Expr:
    return joined(vectors, sum(map(lane_count, vectors))) if vectors[1:] else vectors[0]
