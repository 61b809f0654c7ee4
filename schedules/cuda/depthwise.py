"""The template for depthwise convolutions, and float ones in groups with few outputs.

A thread takes a word, which is a float or up to four quantized channels, over a run of adjacent
columns. So it reads each weight once for the run, and adjacent threads read adjacent words.
"""

from dataclasses import dataclass
from functools import partial

from tvm import ir, relax, s_tir, te, tirx

from qcompile.graph import dims
from qcompile.ops.registry import compute
from qcompile.schedules.core.group import Group
from qcompile.schedules.core.kernel import Declined, Kernel, Lowered, Program
from qcompile.schedules.core.knobs import BOTH, Space
from qcompile.schedules.core.operands import Operands
from qcompile.schedules.core.problem import Geometry, Problem, problem_of
from qcompile.schedules.cuda import generic
from qcompile.schedules.cuda.epilogue import by_pixel, pixel_index
from qcompile.schedules.cuda.float_weights import FloatLayer, float_layer_of
from qcompile.schedules.cuda.intrinsics import DP4A, WORDS, word_at
from qcompile.schedules.cuda.threads import attach_results, own_loops, place, share_out, unroll
from qcompile.schedules.tir.loops import round_up
from qcompile.targets import Gpu

_UNROLLED_TAPS = 25
# Float groups with fewer outputs would leave most of a GEMM's tile empty.
_FEWEST_GEMM_COLUMNS = 8


@dataclass(frozen=True)
class CudaDepthwiseKnobs:
    run: int  # the columns that a thread takes
    unrolled: bool  # whether the loops over the window are unrolled


def _space(geometry: Geometry, per_word: int, target: Gpu) -> Space[CudaDepthwiseKnobs]:
    """The search space. The default is the longest run that leaves the GPU enough threads."""
    columns, taps = dims.typical(geometry.columns), int(geometry.reduction_length)
    words = dims.typical(geometry.images * geometry.rows * geometry.outputs) * columns // per_word
    runs = (n for n in (4, 2) if n <= columns and words >= n * target.resident_threads)
    free = {
        "run": [n for n in (1, 2, 3, 4, 7, 8) if n <= columns],
        "unrolled": BOTH if taps <= 2 * _UNROLLED_TAPS else (),
    }
    return Space([CudaDepthwiseKnobs(next(runs, 1), taps <= _UNROLLED_TAPS)], free)


def _suits(problem: Problem) -> bool:
    geometry = problem.geometry
    if geometry.is_depthwise:
        return True
    grouped = problem.is_float and geometry.groups > 1 and geometry.group_inputs > 0
    return grouped and geometry.group_outputs < _FEWEST_GEMM_COLUMNS


def lower(group: Group, program: Program) -> Lowered | Declined:
    floats = float_layer_of(group)
    problem = floats.problem if floats else problem_of(group)
    if problem is None or not _suits(problem):
        return Declined()
    geometry = problem.geometry
    assert isinstance(program.target, Gpu)
    per_word = 1 if problem.is_float else WORDS
    knobs = program.choose(_space(geometry, per_word, program.target))
    lanes = per_word if geometry.group_outputs == 1 and geometry.outputs % WORDS == 0 else 1
    weights, kernel = _pack(group, program, problem, floats), group.kernel(program, "depthwise")
    outputs = _declare(group, kernel, problem, weights, knobs.run, lanes)
    schedule = partial(_schedule, knobs, lanes, len(outputs))
    return Lowered(kernel.call(outputs, schedule, knobs), "depthwise")


def _taps(geometry: Geometry) -> tuple[int, int]:
    """The axes of the reduction: the window's rows, and its columns with their input channels."""
    return geometry.window.size[0], geometry.window.size[1] * int(geometry.group_inputs)


def _declare(
    group: Group, kernel: Kernel, problem: Problem, packed: relax.Expr, run: int, lanes: int
) -> list[te.Tensor]:
    geometry, taps = problem.geometry, _taps(problem.geometry)
    words = geometry.outputs // lanes
    shape = geometry.images, geometry.rows, round_up(geometry.columns, run), words

    def seen(*index: ir.Expr) -> ir.Expr:
        *pixel, word, r, s = index
        depth = geometry.group_inputs
        at = *pixel, word * lanes // geometry.group_outputs * depth + s % depth
        return _input_word(kernel, problem, at, (r, s // depth), lanes)

    def accumulate(*index: ir.Expr) -> ir.Expr:
        *pixel, word, lane = index
        r, s = (te.reduce_axis((0, n)) for n in taps)
        if problem.is_float:
            return te.sum(inputs(*pixel, word, r, s) * weights(r, s, word, lane), [r, s])
        x = DP4A.part(inputs(*pixel, word, r, s), lane, problem.x_type)
        zero = problem.x_zero(kernel, 0).astype("int32")
        return te.sum((x - zero) * weights(r, s, word, lane), [r, s])

    def locate(*index: ir.Expr) -> list[ir.Expr]:
        image, row, column, word, lane = index
        pixel = (image * geometry.rows + row) * geometry.columns + column
        return pixel_index(group, pixel, word * lanes + lane)

    inputs = compute((*shape, *taps), seen, "inputs")
    weights = compute(
        (*taps, words, lanes),
        lambda r, s, word, lane: kernel.read(packed)(r, s, word * lanes + lane),
        "weights",
    )
    acc = compute((*shape, lanes), accumulate, "accumulators")
    view = geometry.images, geometry.rows, geometry.columns, words, lanes
    return group.finish(kernel, view, acc, locate, by_pixel(group))


def _schedule(knobs: CudaDepthwiseKnobs, lanes: int, results: int, sch: s_tir.Schedule) -> None:
    acc = sch.get_sblock("accumulators")
    image, row, column, word, lane, r, s = own_loops(sch, acc)
    part, column = sch.split(column, [None, knobs.run])
    sch.reorder(word, r, s, column, lane)
    thread = share_out(sch, image, row, part, word)
    sch.set_scope(acc, 0, "local")
    place(sch, "inputs", column)
    loads = place(sch, "weights", s)
    if lanes > 1:
        sch.vectorize(loads[-1])
    attach_results(sch, results, thread)
    unroll(sch, column, lane)
    sch.decompose_reduction(acc, r)
    if knobs.unrolled:
        unroll(sch, r, s)


def _pack(
    group: Group, program: Program, problem: Problem, floats: FloatLayer | None
) -> relax.Expr:
    """w - zw, as int32 or float32: the two axes of `_taps`, and the output channel."""
    kernel, operands = group.kernel(program, "pack"), Operands(problem, DP4A)
    depth = problem.geometry.group_inputs

    def weight(r: ir.Expr, s: ir.Expr, output: ir.Expr) -> ir.Expr:
        value = operands.centered_weight(kernel, 0, output, r, s // depth, s % depth)
        return floats.widened(value) if floats else value

    weights = compute((*_taps(problem.geometry), problem.geometry.outputs), weight, "weights")
    return kernel.call([weights], generic.schedule)[0]


def _input_word(
    kernel: Kernel, problem: Problem, at: tuple[ir.Expr, ...], tap: tuple[ir.Expr, ...], lanes: int
) -> ir.Expr:
    """The word that a tap reads for an output: `lanes` values, or zero points in the padding."""
    geometry, window = problem.geometry, problem.geometry.window
    image, *position, channel = at
    row, column = (
        position[a] * window.strides[a] + tap[a] * window.dilation[a] - window.padding[a]
        for a in (0, 1)
    )
    inside = tirx.all(row >= 0, row < geometry.height, column >= 0, column < geometry.width)
    x = problem.x(kernel, image, row, column * geometry.inputs + channel)
    zero = problem.x_zero(kernel, 0)
    if problem.is_float:
        return te.if_then_else(inside, x, zero)
    word = word_at(x) if lanes > 1 else x.astype("int32")
    return te.if_then_else(inside, word, DP4A.word([zero] * lanes))
