"""Reductions and prefix sums across the threads of a block. All of them must make each call."""

from collections.abc import Callable
from operator import add

from tvm import ir, tirx

from qcompile.ops.serial import Variable, held, store, when
from qcompile.schedules.cuda.statements import BlockThreads, barrier, shared, unrolled

_FAN_IN = 16

# Takes the next value, and the result so far.
Combine = Callable[[ir.Expr, ir.Expr], ir.Expr]


def folded(count: int, value: Callable[[ir.Expr | int], ir.Expr], combine: Combine) -> ir.Expr:
    """Combines `count` values in one thread."""
    result = Variable(value(0))
    with unrolled(count - 1) as n:
        result.set(combine(value(n + 1), result.value))
    return result.value


def across_block(threads: BlockThreads, value: ir.Expr, combine: Combine) -> ir.Expr:
    """Combines the threads' values, in no promised order, and gives each thread the result."""
    values, parts = (shared(str(value.ty), n) for n in (threads.count, _FAN_IN))
    store(values, threads.index, value)
    barrier()
    with when(threads.index < _FAN_IN):
        count = threads.count // _FAN_IN
        part = folded(count, lambda n: values[n * _FAN_IN + threads.index], combine)
        store(parts, threads.index, part)
    barrier()
    return folded(_FAN_IN, lambda n: parts[n], combine)


def sum_of_earlier(threads: BlockThreads, value: ir.Expr) -> ir.Expr:
    """The sum of the int32 values of the threads before this one."""
    teams, team, own = threads.count // _FAN_IN, threads.index // _FAN_IN, threads.index % _FAN_IN
    values, totals = shared("int32", threads.count), shared("int32", teams)
    store(values, threads.index, value)
    barrier()
    within = folded(_FAN_IN, lambda n: tirx.Select(n < own, values[team * _FAN_IN + n], 0), add)
    with when(own == _FAN_IN - 1):
        store(totals, team, within + value)
    barrier()
    return held(within + folded(teams, lambda n: tirx.Select(n < team, totals[n], 0), add))
