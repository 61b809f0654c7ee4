"""A few long float sums whose order is fixed, such as those of a matmul with one row.

The additions cannot be shared out, but the terms can, and those hold all the traffic to memory. So
a block's first warp only adds, with a thread for each sum. The other warps, the *loaders*,
meanwhile put the next round of terms into the other half of a buffer in shared memory.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.graph import Extent, dims
from qcompile.ops.rounding import f32
from qcompile.ops.serial import Variable, held, when
from qcompile.schedules.cuda.intrinsics import WORDS
from qcompile.schedules.cuda.statements import (
    BlockThreads,
    barrier,
    expression,
    shared,
    store_piece,
    unrolled,
)
from qcompile.schedules.cuda.threads import WARP

SUMS = 16  # that a block takes
_PIECES = SUMS // WORDS
_TERMS_PER_WARP = WARP // _PIECES
LOADERS, TURNS = (1, 2, 4, 8), (1, 2, 4)  # the values of these knobs

# Takes a term's number and the first of four adjacent sums, and gives that term of each. Its
# statements make the loads, and should leave to the expressions whatever waits for those.
Terms = Callable[[ir.Expr, ir.Expr], Sequence[ir.Expr]]


def loaders_and_turns(terms: Extent) -> tuple[int, int]:
    """The default knobs: the fewest that take all terms in one round, or else the most."""
    warps = math.ceil(dims.typical(terms) / _TERMS_PER_WARP)
    loaders = next((n for n in LOADERS if n >= warps), LOADERS[-1])
    return loaders, next((n for n in TURNS if n * loaders >= warps), TURNS[-1])


def threads_for(loaders: int) -> int:
    return (1 + loaders) * WARP


class OrderedSums:
    """Each loading thread has `turns` terms of four sums in flight."""

    def __init__(self, threads: BlockThreads, turns: int) -> None:
        self._thread, self._turns = threads.index, turns
        self._per_turn = (threads.count - WARP) // _PIECES
        self._round = turns * self._per_turn
        self._terms = shared("float32", 2, self._round, SUMS)

    def add(self, count: Any, terms: Terms) -> ir.Expr:
        """Adds `count` terms. Each of the block's first `SUMS` threads gets its own sum."""
        end, total = expression(count), Variable(f32(0))
        rounds = (end + self._round - 1) // self._round
        with T.serial(0, rounds + 1) as number:
            with when(self._thread >= WARP, number < rounds):
                self._load(number, end, terms)
            with (
                when(self._thread < SUMS, number > 0),
                T.serial(0, self._round // _TERMS_PER_WARP) as run,
                unrolled(_TERMS_PER_WARP) as n,
            ):
                term = self._terms[(number + 1) % 2, run * _TERMS_PER_WARP + n, self._thread]
                total.set(total.value + term)
            barrier()
        return total.value

    def _load(self, number: ir.Expr, end: ir.Expr, terms: Terms) -> None:
        """Terms past the end are zeros, which change no sum that starts at +0.

        They repeat the last term's loads, so that no branch keeps a thread's loads apart.
        """
        own, first = tirx.max(self._thread - WARP, 0) // _PIECES, self._thread % _PIECES * WORDS
        places, start = [n * self._per_turn + own for n in range(self._turns)], number * self._round
        found = [terms(tirx.min(start + at, end - 1), first) for at in places]
        for at, values in zip(places, found, strict=True):
            kept = [tirx.Select(start + at < end, held(value), f32(0)) for value in values]
            store_piece(self._terms, number % 2, at, first, values=kept)
