"""Lists that start with their length and end in -1s, put together from a part for each block."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import add

from tvm import ir, te, tirx

from qcompile.graph import Extent, dims, shape_of
from qcompile.ops.serial import Variable, store, when
from qcompile.schedules.cuda.collectives import across_block, folded, sum_of_earlier
from qcompile.schedules.cuda.epilogue import Epilogue
from qcompile.schedules.cuda.statements import (
    BlockThreads,
    expression,
    grid,
    unrolled,
    workspace,
)

_THREADS = 256
_FLAGS_PER_THREAD = 8


def put(epilogue: Epilogue, place: ir.Expr | int, entry: ir.Expr | int) -> None:
    """Stores an entry of the list, whose place -1 is the length."""
    epilogue.store(expression(0), expression(place + 1), expression(entry))


@contextmanager
def joined_parts(
    epilogue: Epilogue, counts: ir.Var, parts: Extent, room: Extent
) -> Iterator[tuple[ir.Expr, BlockThreads, ir.Expr]]:
    """A launch with a block for each part, which has `counts[part]` entries of at most `room`.

    It gives the part, its threads and its place in the list, and stores all but the entries.
    """
    with grid(dims.maximum(parts, 1), _THREADS) as (part, threads):
        earlier, every = Variable(0), Variable(0)
        with threads.share(parts) as other:
            earlier.set(earlier.value + tirx.Select(other < part, counts[other], 0))
            every.set(every.value + counts[other])
        start, length = (across_block(threads, each.value, add) for each in (earlier, every))
        with when(part == 0, threads.index == 0):
            put(epilogue, -1, length)
        with threads.share(room) as n:
            place = part * room + n
            with when(place >= length, place < epilogue.group.shape[0] - 1):
                put(epilogue, place, -1)
        with when(part < parts):
            yield part, threads, start


def write_true_positions(epilogue: Epilogue) -> None:
    (size,), room = shape_of(epilogue.group.operands[0]), _THREADS * _FLAGS_PER_THREAD
    parts = dims.ceil_div(size, room)
    counts = workspace("int32", parts)

    def position(part: ir.Expr, threads: BlockThreads, n: ir.Expr | int) -> ir.Expr:
        return part * room + threads.index * _FLAGS_PER_THREAD + n

    def flag(at: ir.Expr) -> ir.Expr:
        return te.if_then_else(at < size, epilogue.operand(0, at).astype("int32"), 0)

    def own_count(part: ir.Expr, threads: BlockThreads) -> ir.Expr:
        return folded(_FLAGS_PER_THREAD, lambda n: flag(position(part, threads, n)), add)

    with grid(parts, _THREADS) as (part, threads):
        count = across_block(threads, own_count(part, threads), add)
        with when(threads.index == 0):
            store(counts, part, count)
    with joined_parts(epilogue, counts, parts, room) as (part, threads, start):
        place = Variable(start + sum_of_earlier(threads, own_count(part, threads)))
        with unrolled(_FLAGS_PER_THREAD) as n, when(flag(position(part, threads, n)) > 0):
            put(epilogue, place.value, position(part, threads, n))
            place.set(place.value + 1)
