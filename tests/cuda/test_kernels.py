"""The GPU's rules under emulation, bit for bit."""

import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.graph import GraphBuilder, constant
from qcompile.lowering.pipeline import lower
from qcompile.targets import find_target
from tests.cuda.conftest import TARGET
from tests.devices import test_same_bits as edges
from tests.frontends.test_narrow_types import conversions
from tests.ops import problems
from tests.ops.test_overflow import overflows
from tests.schedules import harness, test_generic, test_indexed
from tests.schedules.layers import convolution, of_arrays
from tests.schedules.test_generic import bytes_, floats
from tests.schedules.test_random_problems import ROUNDS

pytestmark = pytest.mark.xdist_group("cuda")


@pytest.mark.slow
@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize(
    "makers",
    [*([make] for make in problems.CONTRACTIONS), problems.POOLS, problems.ELEMENTWISE],
    ids=lambda makers: makers[0].__name__,
)
def test_random_problems(makers, seed, check):
    rng = np.random.default_rng([seed, *b"cuda"])
    check([make(rng) for make in makers for _ in range(6)])


def test_each_kind_of_layer_has_its_template(check):
    rng = np.random.default_rng(0)
    layers = [
        convolution(rng, (1, 30, 22), 3, 40, 7, strides=(2, 2)),
        convolution(rng, (2, 9, 11), 48, 72, 1, ending="residual"),
        convolution(rng, (1, 7, 7), 160, 37, 3, ending="both"),
        convolution(rng, (1, 9, 9), 24, 32, 3, groups=2),
        convolution(rng, (1, 4, 5), 1828, 16, ending="accumulators", extreme=True),
        convolution(rng, (1, 1, 1), 1280, 101, 1),
        convolution(rng, (1, 9, 8), 16, 12, groups=4),
        convolution(rng, (2, 12, 9), 36, 36, groups=36, ending="both"),
    ]
    assert check(layers) == ["wmma"] * 5 + ["dp4a"] * 2 + ["depthwise"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", ROUNDS)
def test_any_knobs_give_the_same_bits(seed, check, gpu, monkeypatch):
    rng = np.random.default_rng(seed)
    harness.choose_at_random(rng, monkeypatch)

    def with_zero_points(rows, k, columns):
        zeros = (
            constant(problems.random_values(rng, shape, "uint8"))
            for shape in ((rows, 1), (columns,))
        )
        a, b = (rng.integers(0, 256, (2, *s), np.uint8) for s in ((rows, k), (k, columns)))
        return of_arrays(lambda *operands: ops.matmul(*operands, *zeros), a, b)

    layers = [convolution(rng, (1, 12, 13), inputs, 70) for inputs in (5, 12, 32, 64)]
    layers += [with_zero_points(*sizes) for sizes in [(140, 530, 20), (30, 144, 131), (3, 99, 9)]]
    layers += [convolution(rng, (1, 6, 11), n, n, groups=n, strides=(1, 2)) for n in (6, 8)]
    check(layers)
    assert not any(b".local" in image.ptx for image in gpu.images)


def test_elementwise_ops_on_special_values(check):
    exact = [name for name in test_generic.ELEMENTWISE if name not in test_generic.INEXACT]
    wrapping = of_arrays(lambda a, b: op.less(op.add(a, b), a), bytes_(99), bytes_(99))
    check([wrapping, *map(test_generic.elementwise, exact)])


@pytest.mark.slow
def test_integers_wrap_around(check):
    check(overflows("uint16") + overflows("int32") + overflows("int64"))


@pytest.mark.slow
def test_floats_at_their_edges_have_a_cpus_bits(run, tmp_path):
    inputs = [np.array(grid) for grid in np.meshgrid(edges.VALUES, edges.VALUES, indexing="ij")]
    graph, cases = GraphBuilder(), edges.SELECTING | edges.EXACT | edges.OURS
    a, b = (graph.input(name, inputs[0].shape, "float32") for name in "ab")
    module = graph.module({name: build(a, b) for name, build in cases.items()})
    expected, _ = harness.run(module, inputs, find_target("host"), tmp_path)
    for name, found in zip(cases, run(module, inputs)[0], strict=True):
        np.testing.assert_equal(edges.bits(name, found), edges.bits(name, expected[name]), name)


def test_movement_and_reductions(check):
    more = [
        of_arrays(lambda x: op.argmin(x, 0), floats(40, 7)),
        of_arrays(lambda x: op.broadcast_to(x, (3, 5, 9)), bytes_(5, 1)),
    ]
    check(test_generic.movement_and_reductions() + test_generic.short_rows()[10:15] + more)


def test_rows_and_ranges(check):
    long_row = of_arrays(lambda x: op.divide(x, op.sum(op.abs(x), -1, True)), floats(2, 13001))
    ranges = [of_arrays(op.min, floats(3, 4099)), of_arrays(op.max, bytes_(270_001))]
    methods = check([test_generic.reductions_along_rows(), long_row, *ranges])
    assert methods == ["rows"] * 11 + ["tree"] * 2


def test_16_bit_floats(check):
    check([conversions()])


@pytest.mark.slow
def test_indexed_ops(check):
    check(test_indexed.problems())


def test_a_norm_and_the_sum_before_it_are_one_launch(check, gpu):
    graph, arrays = GraphBuilder(), [floats(3, 200), floats(3, 200)]
    total = graph.emit(op.add(*(graph.input(name, (3, 200), "float32") for name in "xy")))
    scaled = graph.emit(op.divide(total, op.sum(op.abs(total), -1, True)))
    assert check([(graph.module({"total": total, "scaled": scaled}), arrays)]) == ["rows"]
    assert len(gpu.launches) == 1


def test_the_report_names_only_what_few_threads_share():
    cases = [
        of_arrays(lambda x: op.argmax(x, 1), floats(1, 40_000)),
        of_arrays(lambda x: ops.cumulate(x, "add"), floats(1, 50, 1)),
        of_arrays(op.max, floats(1, 40_000)),
        of_arrays(lambda x: op.sum(x, 1), floats(200, 200)),
        of_arrays(op.matmul, floats(9, 8), floats(8, 7)),
    ]
    layers = []
    lower(harness.side_by_side(cases)[0], find_target(TARGET), 1, layers)
    assert [bool(layer.scalar) for layer in layers] == [True, True, False, False, False]
