"""The template for integer products too narrow for tensor cores, such as a classifier at batch 1.

A few adjacent threads share out one result's terms, and the first of them adds up their sums.
"""

from functools import reduce
from operator import add

from tvm import ir, te
from tvm.script.ir_builder import tirx as T

from qcompile.ops.serial import store, when
from qcompile.schedules.cuda.intrinsics import DP4A, PIECE, WORDS
from qcompile.schedules.cuda.matrices import add_bytes, matrices_of, tiles
from qcompile.schedules.cuda.threads import (
    WARP,
    Finish,
    barrier,
    do,
    launch,
    registers,
    shared_words,
    unrolled,
)
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Declined, Lowered, Program
from qcompile.schedules.loops import round_up, unravel
from qcompile.targets import Gpu

_THREADS = 128


def default_sharers(results: int, terms: int, target: Gpu) -> int:
    """The threads for one result, a power of two up to 32: a piece each, until the GPU is full."""
    sharers = 1
    while sharers < min(WARP, terms // PIECE) and results * sharers < target.resident_threads:
        sharers *= 2
    return sharers


def lower(group: Group, program: Program) -> Lowered | Declined:
    matrices = matrices_of(group)
    if isinstance(matrices, Declined):
        return matrices
    sizes = matrices.sizes
    results = sizes.rows * sizes.products * sizes.columns
    assert isinstance(program.target, Gpu)
    count = default_sharers(results, sizes.terms, program.target)
    terms = round_up(sizes.terms, PIECE * count)
    weights = matrices.pack(group, program, sizes.columns, terms)
    kernel = group.kernel(program, "dp4a")

    def write(block: ir.Expr, thread: ir.Expr, finish: Finish) -> None:
        number, sharer = block * (_THREADS // count) + thread // count, thread % count
        # Spare threads repeat the last result, since all must reach the barrier.
        shape = sizes.rows, sizes.products, sizes.columns
        row, product, column = unravel(te.min(number, results - 1), shape)
        x, w, sums = registers(1, WORDS), registers(WORDS), registers(2)
        with T.serial(0, terms // (PIECE * count)) as step:
            piece = step * count + sharer
            matrices.fetch(kernel, x, 0, product, row, piece * PIECE, padded=terms > sizes.terms)
            word = kernel.read(weights.words)(matrices.weights_of(product), column, piece * WORDS)
            do("copy_16_bytes", w[0], word)
            with unrolled(WORDS) as (k,):
                store(sums, 0, DP4A.emit(sums[0], matrices.signed(x[0, k]), w[k]))
                if not matrices.operands.centers_weights:
                    store(sums, 1, add_bytes(sums[1], matrices.signed(x[0, k])))
        dots, x_sums = [sums[0]], [sums[1]]
        if count > 1:
            shared = shared_words(2 * _THREADS)
            store(shared, thread, sums[0])
            store(shared, _THREADS + thread, sums[1])
            barrier()
            dots, x_sums = ([shared[at + thread + k] for k in range(count)] for at in (0, _THREADS))
        with when(sharer == 0, number < results):
            at = product, row, column
            total = matrices.total(kernel, weights, at, reduce(add, dots), x_sums, terms)
            finish(matrices.pixel(product, row), matrices.channel(product, column), total)

    return Lowered(launch(group, kernel, tiles(results * count, _THREADS), _THREADS, write), "dp4a")
