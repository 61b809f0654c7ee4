"""The template for integer depthwise convolutions.

A thread takes a word of four channels, where they allow it, over a run of adjacent columns. So it
reads each weight once for the run, and adjacent threads read adjacent words.
"""

import math

from tvm import ir, relax, te, tirx
from tvm.script.ir_builder import tirx as T

from qcompile.ops.registry import compute
from qcompile.ops.serial import held, store
from qcompile.schedules.cuda import generic
from qcompile.schedules.cuda.matrices import DP4A, WORDS, tiles
from qcompile.schedules.cuda.threads import Finish, below, call, do, launch, registers, unrolled
from qcompile.schedules.group import Group
from qcompile.schedules.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.loops import unravel
from qcompile.schedules.operands import Operands
from qcompile.schedules.problem import Geometry, Problem, problem_of
from qcompile.targets import Gpu

_THREADS = 128
_UNROLLED_TAPS = 25


def default_run(geometry: Geometry, target: Gpu) -> int:
    """The columns that a thread takes: as many as leave the GPU enough threads."""
    words = geometry.images * geometry.rows * geometry.columns * geometry.outputs // WORDS
    runs = (n for n in (4, 2) if n <= geometry.columns and words >= n * target.resident_threads)
    return next(runs, 1)


def lower(group: Group, program: Program) -> Lowered | Declined:
    problem = problem_of(group)
    if problem is None or problem.is_float or not problem.geometry.is_depthwise:
        return Declined()
    geometry, window = problem.geometry, problem.geometry.window
    assert isinstance(program.target, Gpu)
    length = default_run(geometry, program.target)
    lanes = WORDS if geometry.group_outputs == 1 and geometry.outputs % WORDS == 0 else 1
    weights, kernel = _pack(group, program, problem), group.kernel(program, "depthwise")
    runs = tiles(geometry.columns, length)
    shape = geometry.images, geometry.rows, runs, geometry.outputs // lanes
    blocks = tiles(math.prod(shape), _THREADS)
    loop = T.unroll if window.taps <= _UNROLLED_TAPS else T.serial

    def write(block: ir.Expr, thread: ir.Expr, finish: Finish) -> None:
        number = block * _THREADS + thread
        with below((number, math.prod(shape), blocks * _THREADS)):
            image, row, part, word = unravel(number, shape)
            channel, sums, w = word * lanes, registers(length, lanes), registers(WORDS)
            zero = problem.x_zero(kernel, 0).astype("int32")
            with loop(0, window.size[0]) as r, loop(0, window.size[1]) as s:
                if lanes > 1:
                    do("copy_16_bytes", w[0], kernel.read(weights)(r, s, channel))
                else:
                    store(w, 0, kernel.read(weights)(r, s, channel))
                with unrolled(length) as (n,):
                    at = image, row, part * length + n, channel // geometry.group_outputs
                    codes = held(_codes(kernel, problem, at, (r, s), lanes))
                    with unrolled(lanes) as (k,):
                        x = DP4A.part(codes, k, problem.x_type)
                        store(sums, n, k, sums[n, k] + (x - zero) * w[k])
            with unrolled(length, lanes) as (n, k):
                column = part * length + n
                with below((column, geometry.columns, runs * length)):
                    pixel = (image * geometry.rows + row) * geometry.columns + column
                    finish(pixel, channel + k, sums[n, k])

    return Lowered(launch(group, kernel, blocks, _THREADS, write), "depthwise")


def _pack(group: Group, program: Program, problem: Problem) -> relax.Expr:
    """w - zw, as int32 [tap row, tap column, channel]."""
    kernel, operands = group.kernel(program, "pack"), Operands(problem, DP4A)
    weights = compute(
        (*problem.geometry.window.size, problem.geometry.outputs),
        lambda r, s, channel: operands.centered_weight(kernel, 0, channel, r, s, 0),
        "weights",
    )
    return kernel.call([weights], generic.schedule)[0]


def _codes(
    kernel: Kernel, problem: Problem, at: tuple[ir.Expr, ...], tap: tuple[ir.Expr, ...], lanes: int
) -> ir.Expr:
    """The word that a tap sees from an output: `lanes` codes, or zero points outside the input."""
    geometry, window = problem.geometry, problem.geometry.window
    image, *position, channel = at
    row, column = (
        position[a] * window.strides[a] + tap[a] * window.dilation[a] - window.padding[a]
        for a in (0, 1)
    )
    inside = tirx.all(row >= 0, row < geometry.height, column >= 0, column < geometry.width)
    code = problem.x(kernel, image, row, column * geometry.inputs + channel)
    word = call("load_word", code) if lanes > 1 else code.astype("int32")
    return te.if_then_else(inside, word, DP4A.word([problem.x_zero(kernel, 0)] * lanes))
