"""Attention for a single query, in two launches.

The first has a thread for each head and key, and stores one row of scores for each head. In the
second, a block takes a few channels of one head, whose weighted values are ordered sums.
"""

import math

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent
from qcompile.graph.dims import ceil_div
from qcompile.ops.attention import LOWEST, PARTS, by_halving
from qcompile.ops.rounding import f32, product
from qcompile.ops.serial import Variable, held, store, when
from qcompile.schedules.cuda.attention.operands import AttentionOperands, QueryIndex, weight_of
from qcompile.schedules.cuda.collectives import across_block
from qcompile.schedules.cuda.intrinsics import WORDS
from qcompile.schedules.cuda.ordered_sums import SUMS, OrderedSums, threads_for
from qcompile.schedules.cuda.statements import (
    Words,
    barrier,
    grid,
    shared,
    thread_each,
    unrolled,
    workspace,
)
from qcompile.schedules.tir.loops import unravel

_PIECES_IN_FLIGHT = 8


def write_decoding(operands: AttentionOperands, loaders: int, turns: int, runs: Extent) -> None:
    problem = operands.problem
    scores = workspace("float32", problem.batch, problem.heads, problem.keys)
    with thread_each(problem.batch, problem.heads, problem.keys, runs=runs) as (batch, head, key):
        query = QueryIndex(batch, head, 0)
        first, end = operands.span(query)
        with when(key >= first, key < end):
            store(scores, batch, head, key, operands.score(query, key, _dot(operands, query, key)))

    counts = problem.batch, problem.heads, ceil_div(problem.value_channels, SUMS)
    with grid(runs * math.prod(counts), threads_for(loaders)) as (block, threads):
        batch, head, panel = map(held, unravel(block, counts))
        query, sums = QueryIndex(batch, head, 0), OrderedSums(threads, turns)
        first, end = operands.span(query)
        own_peak, count = Variable(f32(LOWEST)), held(tirx.max(end - first, 0))
        with threads.share(count) as n:
            # This order of the operands skips a score that is NaN.
            own_peak.set(tirx.Max(scores[batch, head, first + n], own_peak.value))
        peak = across_block(threads, own_peak.value, tirx.Max)

        def weight(key: ir.Expr) -> ir.Expr:
            """That of a key that the query sees, and otherwise 0."""
            seen = held(tirx.max(tirx.min(key, end - 1), first))
            return tirx.Select(
                key == seen, weight_of(held(scores[batch, head, seen]), peak), f32(0)
            )

        def weights(n: ir.Expr, part: ir.Expr) -> Words:
            return [weight((first // PARTS + n) * PARTS + part + i) for i in range(WORDS)]

        def weighted_values(n: ir.Expr, channel: ir.Expr) -> Words:
            at = batch, head // problem.group, first + n, panel * SUMS + channel
            score = held(scores[batch, head, first + n])
            return [product(weight_of(score, peak), value) for value in operands.value_piece(*at)]

        # There are as many sums as the op has parts, so each thread that adds takes one part.
        part = sums.add(tirx.Select(count > 0, (end - 1) // PARTS - first // PARTS + 1, 0), weights)
        weighted, parts = sums.add(count, weighted_values), shared("float32", PARTS)
        with when(threads.index < PARTS):
            store(parts, threads.index, part)
        barrier()
        channel = panel * SUMS + threads.index
        with when(threads.index < SUMS, channel < problem.value_channels):
            total = held(by_halving([parts[n] for n in range(PARTS)]))
            operands.store(query, channel, weighted, total)


def _dot(operands: AttentionOperands, query: QueryIndex, key: ir.Expr) -> ir.Expr:
    problem, dot = operands.problem, Variable(f32(0))
    pieces = math.ceil(problem.key_channels / WORDS)
    together = math.gcd(pieces, _PIECES_IN_FLIGHT)
    with T.serial(0, pieces // together) as run, unrolled(together) as piece:
        first = (run * together + piece) * WORDS
        k = operands.key_piece(query.batch, query.head // problem.group, key, first)
        for pair in zip(operands.query_piece(query, first), k, strict=True):
            dot.set(dot.value + product(*pair))
    return dot.value
