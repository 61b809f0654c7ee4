"""Vectorizing a loop of any length.

TVM makes a whole loop scalar if a split leaves a remainder, or if it holds a condition on the lane.
So a schedule only marks the loop, and afterwards it is cut into strips: runs of whole vectors, and
shorter ones before each cut and at the end. A stretch whose length is known only at run time gets a
loop for each of up to three vector lengths, of which the shorter ones take what is left.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import tvm
import tvm_ffi
from tvm import ir, s_tir, sym, tirx
from tvm.s_tir.schedule import LoopRV

from qcompile.graph import Extent, dims
from qcompile.graph.dim_expressions import (
    extent_from,
    extents_as_text,
    extents_in,
    kernel_expression,
)
from qcompile.schedules.tir.accesses import accesses_of, accumulated_in, variables_in
from qcompile.schedules.tir.loops import power_of_two

_LANES = "qcompile.lanes"
_CUTS = "qcompile.cuts"
_RUNS_ON = "qcompile.runs_on"
_PERIOD = "qcompile.period"
SHORT_VECTOR = 8  # lanes; a shorter vector is no quicker
_FEWEST_RUN_TIME_LANES = 4  # of a tile, however short its loop typically is


def vectorize(
    sch: s_tir.Schedule,
    loop: LoopRV,
    lanes: int,
    cuts: Iterable[Extent] = (),
    runs_on: bool = False,
) -> None:
    """Marks an innermost loop. If it is parallel, so are the loops over its whole vectors.

    With `runs_on`, it is merged with the loops inside it, if their rows are contiguous in all
    buffers. Cuts that depend on run-time sizes are given in their usual order. At sizes that put
    them in another, as in an image narrower than its window, the loop is scalar.
    """
    if runs_on:
        sch.annotate(loop, _RUNS_ON, 1)
    positions = list(dict.fromkeys(cuts))
    positions = sorted(positions) if dims.is_static(*positions) else positions
    sch.annotate(loop, _LANES, lanes)
    if positions:
        sch.annotate(loop, _CUTS, extents_as_text(positions))


def runs_on(loop: tirx.For) -> bool:
    """Whether the loop is marked to be merged with those inside it."""
    return _RUNS_ON in loop.annotations


def lanes_marked(loop: tirx.For) -> int:
    """The lanes that `vectorize` has asked for; 0 for any other loop."""
    return int(loop.annotations.get(_LANES, 0))


def with_period(loop: tirx.For, period: int) -> tirx.For:
    """The marked loop, with no vector across a multiple of `period` from the start of a stretch."""
    period = math.gcd(period, int(loop.annotations.get(_PERIOD, 0)))
    marks = {**loop.annotations, _PERIOD: period}
    return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, loop.body, None, marks)


def cuts_in(loop: tirx.For) -> list[Extent]:
    return list(extents_in(loop.annotations.get(_CUTS, "[]")))


@tirx.transform.prim_func_pass(opt_level=0, name="CutIntoStrips")
def cut_into_strips(function: tirx.PrimFunc, _: tvm.IRModule, __: object) -> tirx.PrimFunc:
    """Runs once blocks are lowered. Without it, marked loops are plain scalar ones."""

    return function.with_body(tvm_ffi.structural_map(function.body, [(tirx.For, _in_strips)]))


def _in_strips(loop: tirx.For) -> tirx.Stmt:
    if _LANES not in loop.annotations:
        return loop
    if _RUNS_ON in loop.annotations and _has_gaps(loop):
        marks = {_LANES: loop.annotations[_LANES], _RUNS_ON: 1}
        row = loop.body
        row = tirx.For(row.loop_var, row.min, row.extent, row.kind, row.body, None, marks)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, _in_strips(row))
    strips, cuts = tirx.stmt_seq(*_strips(loop)), cuts_in(loop)
    in_order = [kernel_expression(b - a) >= 0 for a, b in pairwise(cuts) if dims.least(b - a) < 0]
    if not in_order:
        return strips
    scalar = tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, one_by_one(loop.body))
    return tirx.IfThenElse(tirx.all(*in_order), strips, scalar)


def _has_gaps(loop: tirx.For) -> bool:
    """Whether a buffer has longer rows than the inner loops, as compaction or a view may give it.

    Strides are compared with the innermost loop's. In a view several loops share the last axis, and
    those before the innermost have no plain stride.
    """
    if not isinstance(loop.body, tirx.For):
        return False
    innermost, length = loop.body, extent_from(loop.body.extent)
    while isinstance(innermost.body, tirx.For):
        innermost = innermost.body
        length *= extent_from(innermost.extent)
    for access in accesses_of(loop.body):
        outer, inner = access.stride(loop.loop_var), access.stride(innermost.loop_var)
        if outer and inner and outer != inner * length:
            return True
    return _has_gaps(loop.body)


def _stretches(loop: tirx.For) -> Iterator[tuple[Any, Any, tirx.Stmt]]:
    """The start, end and body of each part between the cuts. Fixed ends are integers."""
    cuts, ends = cuts_in(loop), [0]
    for cut in cuts:
        ends.append(_clamped(kernel_expression(cut), ends[-1], loop.extent))
    fixed = dims.is_static(*cuts) and isinstance(loop.extent, tirx.IntImm)
    for passed, (start, end) in enumerate(pairwise([*ends, _plain(loop.extent)])):
        if not tvm_ffi.structural_equal(start, end):
            yield start, end, loop.body if fixed else _decided(loop, cuts[:passed], cuts[passed:])


def _decided(loop: tirx.For, before: list[Extent], after: list[Extent]) -> tirx.Stmt:
    """The body between two cuts, without its tests of those, which TVM cannot decide by itself."""

    def decide(test: ir.Expr) -> ir.Expr:
        if variables_in(test) != {loop.loop_var} or str(test.a.ty) != "int32":
            return test
        # The test is `difference < 0` or its negation.
        flipped, negated = isinstance(test, tirx.GT | tirx.LE), isinstance(test, tirx.GE | tirx.LE)
        difference = test.b - test.a if flipped else test.a - test.b
        line = sym.detect_linear_equation(difference, [loop.loop_var])
        if not line or not isinstance(line[0], tirx.IntImm) or abs(int(line[0])) != 1:
            return test
        rising = int(line[0]) == 1
        cut = -extent_from(line[1]) if rising else extent_from(line[1]) + 1
        if cut not in before and cut not in after:
            return test
        return tirx.const(((cut in after) == rising) != negated, "bool")

    tests = tirx.LT, tirx.LE, tirx.GT, tirx.GE
    return tvm_ffi.structural_map(loop.body, [(kind, decide) for kind in tests])


def _clamped(value: Any, low: Any, high: Any) -> Any:
    for bound, outside, choose in (low, -1, tirx.max), (high, 1, tirx.min):
        least, greatest = _bounds((value - bound) * outside)
        value = value if greatest <= 0 else bound if least >= 0 else choose(value, bound)
    return _plain(value)


def _plain(value: Any) -> Any:
    return int(value) if isinstance(value, tirx.IntImm) else value


def _bounds(value: Any) -> tuple[float, float]:
    if not isinstance(value, int) and variables_in(value):
        return -math.inf, math.inf
    return dims.least(extent_from(value)), dims.greatest(extent_from(value))


def _strips(loop: tirx.For) -> Iterator[tirx.Stmt]:
    lanes, repeatable = int(loop.annotations[_LANES]), not accumulated_in(loop.body)
    for start, end, body in _stretches(loop):
        var = loop.loop_var
        while _RUNS_ON in loop.annotations and isinstance(body, tirx.For):
            # The inner index goes past its row's end, which is right once buffers are flat.
            first = tirx.const(start, "int32") if isinstance(start, int) else start
            start, end = 0, (end - start) * _plain(body.extent)
            body, var = substitute(body.body, var, first), body.loop_var
        cover = partial(_covering, partial(as_vector, body, var), lanes, repeatable)
        if _PERIOD not in loop.annotations:
            yield from cover(start, end - start, loop.kind)
            continue
        period, row = int(loop.annotations[_PERIOD]), tirx.Var("row", "int32")
        rows = (end - start) // period
        if _bounds(rows)[1] > 0:
            own = tirx.stmt_seq(*cover(start + row * period, period, tirx.ForKind.SERIAL))
            yield tirx.For(row, 0, rows, loop.kind, own)
        yield from cover(start + rows * period, (end - start) % period, tirx.ForKind.SERIAL)


def _covering(
    vector: Callable[[ir.Expr, int], tirx.Stmt],
    lanes: int,
    repeatable: bool,
    start: Any,
    length: Any,
    kind: int,
) -> Iterator[tirx.Stmt]:
    """The vectors over `length` positions."""
    least, greatest = _bounds(length)
    if least != greatest:
        yield from _run_time_strips(vector, start, length, lanes, kind, repeatable)
        return
    whole, rest = divmod(int(least), lanes)
    if whole:
        strip = tirx.Var("strip", "int32")
        kind = kind if whole > 1 else tirx.ForKind.SERIAL
        yield tirx.For(strip, 0, whole, kind, vector(start + strip * lanes, lanes))
    for offset, count in _tails(0, int(least), rest, repeatable):
        yield vector(start + offset, count)


def _run_time_strips(
    vector: Callable[[ir.Expr, int], tirx.Stmt],
    start: Any,
    length: ir.Expr,
    lanes: int,
    kind: int,
    repeatable: bool,
) -> Iterator[tirx.Stmt]:
    """Where doing a position twice is harmless, only the widest vector that fits is used."""
    least, greatest = _bounds(length)
    divisor = 1 if variables_in(length) else dims.known_divisor(extent_from(length))
    narrowest = math.gcd(divisor, lanes)
    widths = sorted({lanes, min(lanes, max(narrowest, SHORT_VECTOR)), narrowest}, reverse=True)
    widths = [width for width in widths if width <= greatest]
    for wider, width in pairwise([0, *widths]):
        strip = tirx.Var("strip", "int32")
        if not repeatable:
            left = length % wider if wider else length
            count, offset = left // width, length - left + strip * width
        elif wider and least >= wider:
            return
        else:
            count, offset = (length + width - 1) // width, strip * width
            if width > narrowest:
                offset = tirx.min(offset, length - width)
            fits = [length >= width] * (least < width) + [length < wider] * bool(wider)
            count = tirx.Select(tirx.all(*fits), count, 0) if fits else count
        if wider:  # which tells LLVM that the loop is too short to unroll or vectorize
            count = tirx.min(count, wider // width)
        own_kind = tirx.ForKind.SERIAL if wider else kind
        yield tirx.For(strip, 0, count, own_kind, vector(start + offset, width))


def vectors_over(length: int, lanes: int) -> list[tuple[int, int]]:
    """The starts and lengths of vectors that cover `length` positions, some of them twice."""
    whole = [(start, lanes) for start in range(0, length - lanes + 1, lanes)]
    return [*whole, *_tails(0, length, length % lanes, repeatable=True)]


def _tails(start: int, end: int, rest: int, repeatable: bool) -> Iterator[tuple[int, int]]:
    """The starts and lengths of vectors over the last `rest` positions.

    Lengths are powers of two, since LLVM may take others apart lane by lane. Where doing a position
    twice is harmless, the last vector reaches back in place of several short ones.
    """
    while rest:
        length = power_of_two(rest)
        pays = rest > 1.5 * length or length < SHORT_VECTOR
        if repeatable and length < rest and 2 * length <= end - start and pays:
            length *= 2
        yield min(end - rest, end - length), length
        rest = max(0, rest - length)


def as_vector(body: tirx.Stmt, var: ir.Var, start: ir.Expr | int, length: int) -> tirx.Stmt:
    """`body` for `length` values of `var`, as one vector.

    Values that a `Let` names go through small buffers, which LLVM keeps in registers. TVM's
    analyzer would expand each name into its value, in time exponential in the depth of nesting.
    """
    lane = tirx.Var("lane", "int32")
    allocations: list[tirx.Stmt] = []

    def without_names(store: tirx.BufferStore) -> tirx.Stmt:
        stores = []

        def spill(let: tirx.Let) -> ir.Expr:
            buffer = tirx.decl_buffer([length], str(let.var.ty), "named", layout=None)
            allocations.append(tirx.AllocBuffer(buffer))
            stores.append(tirx.BufferStore(buffer, visit(let.value), [lane]))
            return visit(substitute(let.body, let.var, tirx.BufferLoad(buffer, [lane])))

        def visit(node: Any) -> Any:
            return tvm_ffi.structural_map(node, [(tirx.Let, spill)], order="pre")

        last = visit(store)
        return tirx.stmt_seq(*stores, last)

    body = substitute(body, var, start + lane)
    body = tvm_ffi.structural_map(body, [(tirx.BufferStore, without_names)])
    kind = tirx.ForKind.VECTORIZED if length > 1 else tirx.ForKind.SERIAL
    return tirx.stmt_seq(*allocations, tirx.For(lane, 0, length, kind, body))


def one_by_one(body: tirx.Stmt) -> tirx.Stmt:
    """`body` in scalar code, for sizes that fill no tile."""
    unused = tirx.Var("unused", "int32")
    return as_vector(body, unused, 0, 1)


def least_extent(loop: tirx.For) -> float:
    return _bounds(loop.extent)[0]


def widest_vector(loop: tirx.For, lanes: int) -> int:
    """The most lanes, up to `lanes`, that the loop fills: always, or at its typical size."""
    extent = loop.extent
    while variables_in(extent):
        if not isinstance(extent, tirx.Min):
            return min(lanes, SHORT_VECTOR)
        extent = extent.a  # `partial_tiles.py` makes it the minimum of a whole tile and the rest
    length = extent_from(extent)
    fewest = 1 if isinstance(length, int) else _FEWEST_RUN_TIME_LANES
    return min(lanes, power_of_two(max(fewest, dims.typical(length))))


def substitute(node: Any, var: ir.Var, value: ir.Expr) -> Any:
    return tvm_ffi.structural_map(
        node, [(ir.Var, lambda seen: value if seen.same_as(var) else seen)]
    )


def annotations(lanes: int) -> dict[str, object]:
    """What `vectorize` puts on a loop without cuts."""
    return {_LANES: lanes}
