import numpy as np
import pytest

from qcompile import ops
from qcompile.graph import attributes_of, constant
from qcompile.passes.short_roundings import shorten_roundings
from tests.passes.graphs import Net, calls, checked, f32, run_time_ops
from tests.schedules.harness import TARGETS, check, runnable
from tests.tiers import tiered


def every_pair(op, scales, zeros, dtypes):
    net = Net()
    shapes = (256, 1), (1, 256)
    reals = [
        net.real(*shape, scale=scale, zero=zero, dtype=dtype)
        for shape, scale, zero, dtype in zip(shapes, scales, zeros, dtypes, strict=False)
    ]
    module = net.finish(net.q(net.op(op, *reals), scales[2], zeros[2], dtypes[2]))
    return module, [
        np.arange(256).astype(t).reshape(shape) for t, shape in zip(dtypes, shapes, strict=False)
    ]


def random_pair(rng):
    dtypes = [str(name) for name in rng.choice(["uint8", "int8"], 3)]
    zeros = [rng.integers(256) + np.iinfo(dtype).min for dtype in dtypes]
    return every_pair(rng.choice(["add", "subtract"]), rng.uniform(0.02, 0.3, 3), zeros, dtypes)


def test_nearly_all_sums_go_to_integers_and_none_changes():
    rng = np.random.default_rng(0)
    problems = [random_pair(rng) for _ in range(40)]
    results = [checked(shorten_roundings(), module, *inputs) for module, inputs in problems]
    assert sum(run_time_ops(result) == ["weighted_sum"] for result in results) >= 36


def test_most_broadcast_products_go_to_integers_and_none_changes():
    rng, found = np.random.default_rng(0), []
    for _ in range(12):
        scales = rng.uniform(0.02, 0.3), 1 / 255, rng.uniform(0.02, 0.3)
        module, inputs = every_pair("multiply", scales, (9, -128, 0), ["int8"] * 3)
        found.append(run_time_ops(checked(shorten_roundings(), module, *inputs)))
    assert found.count(["centered_product", "requantize"]) >= 8


@pytest.mark.parametrize(
    "scales", [(1.5, 3, 3), (1e9, 1, 1e-3), (1e18, 1e18, 1e-18), (1, 1, 0), (np.inf, 1, 3)]
)
def test_ties_and_extreme_scales_keep_the_division(scales):
    module, inputs = every_pair("add", scales, (3, 4, 5), ["uint8"] * 3)
    assert "quantize" in run_time_ops(checked(shorten_roundings(), module, *inputs))


def test_a_change_of_scale_goes_to_integers():
    net = Net()
    module = net.finish(net.q(net.real(256, scale=-0.0731), 0.0417, -3, "int8"))
    result = checked(shorten_roundings(), module, np.arange(256, dtype=np.uint8))
    assert run_time_ops(result) == ["weighted_sum"]


def extreme_reals(scale):
    """Ties, their neighbours, and all that is not an ordinary number."""
    net, ties = Net(), np.arange(-300, 300, 0.5, np.float32) * np.float32(scale)
    others = np.float32([np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-45, -1e-39, -0.0])
    reals = np.r_[ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), others]
    return net.finish(net.q(net.input("x", reals.shape, "float32"), scale, -3, "int8")), [reals]


@pytest.mark.parametrize(
    ("scale", "op"),
    [(2**-7, "requantize"), (4, "requantize"), (0.75, "quantize"), (2**-140, "quantize")],
)
def test_only_an_exact_reciprocal_replaces_the_division(scale, op):
    module, inputs = extreme_reals(scale)
    assert run_time_ops(checked(shorten_roundings(), module, *inputs)) == [op]


def extreme_accumulators(multiplier, zero):
    net = Net()
    acc = np.r_[-(2**31), 2**31 - 1, 2**30, -(2**23), 40_000, -40_000, -300:300].astype(np.int32)
    given = net.input("acc", acc.shape, "int32")
    return net.finish(net.emit(ops.requantize(given, f32(multiplier), constant(zero)))), [acc]


@pytest.mark.parametrize("multiplier", [0.99, -0.5, 1, -7, np.nan])
def test_only_a_multiplier_below_one_is_marked(multiplier):
    (call,) = calls(
        shorten_roundings()(extreme_accumulators(multiplier, np.uint8(7))[0]), "requantize"
    )
    assert bool(attributes_of(call)) == (abs(multiplier) < 1)


@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx2", "aarch64-neon"]))
def test_kernels_have_the_bits_of_the_long_forms(target, tmp_path):
    rng = np.random.default_rng(1)
    zeros = np.uint8(255), np.int8(-127), np.int16(32767)
    problems = [extreme_accumulators(by, zero) for by in (0.998, -0.5, 1.5) for zero in zeros]
    problems += map(extreme_reals, (2**-7, 4))
    check([*problems, random_pair(rng), random_pair(rng)], runnable(target), tmp_path)
