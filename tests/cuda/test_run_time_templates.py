"""Each fast template, compiled once for ranges of sizes and called at several."""

from dataclasses import replace

import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.codegen import write_library
from qcompile.graph import constant, dims
from qcompile.lowering.pipeline import lower
from qcompile.ops.attention import BY_TOKEN, attention
from qcompile.targets import find_target
from tests.cuda.conftest import TARGET
from tests.reference import evaluate
from tests.schedules.harness import side_by_side
from tests.schedules.sized_layers import SizedProblem, convolution, matmul
from tests.schedules.test_blockwise import BlockProblem

pytestmark = pytest.mark.xdist_group("cuda")

RANGES = {"n": (1, 3), "h": (1, 40), "w": (1, 300)}
SIZES = [(1, 1, 1), (1, 4, 33), (1, 5, 2), (3, 7, 19), (2, 2, 300)]


@pytest.fixture
def check_sizes(gpu, tmp_path):
    """Compares `build(rng, n, h, w)` with the reference at each size, and returns its methods."""

    def check(build, assert_same=np.testing.assert_array_equal, sizes=SIZES):
        def built(*size):
            return side_by_side(build(np.random.default_rng(0), *size))

        module, _ = built(*(dims.variable(name, *ends) for name, ends in RANGES.items()))
        target, layers, fixed = find_target(TARGET), [], [built(*size) for size in sizes]
        write_library([lower(module, target, 1, layers)], target, tmp_path / "gpu.so")
        found = gpu.run(tmp_path / "gpu.so", *(inputs for _, inputs in fixed))
        for size, outputs, (module, inputs) in zip(sizes, found, fixed, strict=True):
            for n, pair in enumerate(zip(outputs, evaluate(module, *inputs), strict=True)):
                assert_same(*pair, err_msg=f"output {n} at {size}", strict=True)
        # Registers that an index of run-time size keeps in memory would show as local.
        assert not any(b".local" in image.ptx for image in gpu.images)
        assert not any(layer.scalar for layer in layers)
        return [layer.method for layer in layers]

    return check


def of_shapes(function, *operands):
    """The problem that applies `function` to inputs of those shapes and types."""
    problem = SizedProblem(None)
    result = function(*(problem.given(*operand) for operand in operands))
    return problem.graph.module({"y": problem.graph.emit(result)}), problem.arrays


def test_integer_layers(check_sizes):
    def build(rng, n, h, w):
        return [
            convolution(rng, (n, h, w), 16, 24, strides=(1, 2), ending="residual"),
            matmul(rng, (n, 80), (80, 11)),
            convolution(rng, (n, h, w), 8, 8, groups=8, ending="residual"),
        ]

    assert check_sizes(build) == ["wmma", "dp4a", "depthwise"]


@pytest.mark.slow
def test_other_integer_layers(check_sizes):
    def build(rng, n, h, w):
        return [
            convolution(rng, (1, h, w), 3, 16, w_zero=5),
            convolution(rng, (n, 1, w), 32, 40, (1, 3), groups=2),
            matmul(rng, (n, 2, h, 32), (n, 2, 32, w), known=False),
            matmul(rng, (n, h, w), (n, w, 16), known=False),
            matmul(rng, (n, 2, w), (n, w, h), known=False),
            convolution(rng, (n, h, w), 4, 3),
            convolution(rng, (n, h, w), 3, 6, groups=3, strides=(2, 2)),
        ]

    assert check_sizes(build) == ["wmma"] * 4 + ["dp4a"] * 2 + ["depthwise"]


@pytest.mark.slow
def test_float_and_blockwise_layers(check_sizes):
    def build(rng, n, h, w):
        floats, table = {"dtype": "float32"}, BlockProblem(1, 24, 64)
        integers, reals = table.weights(rng), replace(table, quantized=False).weights(rng)
        return [
            convolution(rng, (n, h, w), 4, 9, ending="residual", **floats),
            matmul(rng, (n, h, w), (n, w, h), known=False, **floats),
            convolution(rng, (n, h, w), 4, 4, groups=4, **floats),
            of_shapes(lambda x: ops.block_matmul(x, integers, True), ((n, h, 64), "float32")),
            of_shapes(lambda x: ops.block_matmul(x, reals), ((h - 1, 64), "float32")),
        ]

    methods = "float_gemm", "float_gemm", "depthwise", "blocks", "block_dp4a", "block_floats"
    assert tuple(check_sizes(build)) == methods


@pytest.mark.slow
def test_attention(check_sizes):
    def attend(q, k, v):
        span = constant(0, "int32"), constant(250, "int32")
        return attention(q, k, v, *span, scale=0.01, layouts=(BY_TOKEN,) * 4)

    def build(_, n, h, w):
        shapes = (n, h, 4, 8), (n, w, 2, 8), (n, w, 2, 20)
        return [of_shapes(attend, *((shape, "float32") for shape in shapes))]

    def assert_close(*pair, **options):
        np.testing.assert_allclose(*pair, rtol=1e-5, atol=1e-5, **options)

    assert check_sizes(build, assert_close, [*SIZES, (2, 1, 290)]) == ["attention"]


@pytest.mark.slow
def test_lists_rows_and_ranges(check_sizes):
    def suppress(scores, corners):
        limits = constant(7, "int32"), constant(0.2, "float32"), constant(-5, "float32")
        return ops.suppress_each(scores, corners, *limits, most=9)

    def best(count):
        return lambda x: ops.top_positions(x, count, True)

    def build(_, n, h, w):
        return [
            of_shapes(best(dims.minimum(h * w, 50)), ((n, h * w), "int8")),
            of_shapes(best(w - 1), ((n - 1, w), "float32")),
            of_shapes(suppress, ((n - 1, 2, w), "float32"), ((n - 1, w, 4), "float32")),
            of_shapes(
                lambda x: ops.true_positions(op.astype(x, "bool")), ((h * w * 8 - 8,), "int8")
            ),
            of_shapes(lambda x: op.subtract(x, op.sum(x, -1, True)), ((n, h, w), "float32")),
            of_shapes(op.max, ((n, h, w, 8), "float32")),
        ]

    assert check_sizes(build) == ["ranking"] * 4 + ["rows", "tree"]
