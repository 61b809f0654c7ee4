import re

import numpy as np
import pytest
from tvm import relax

from qcompile import ops
from qcompile.codegen.cpu.kernels import build_kernel
from qcompile.graph import constant, shape_of
from qcompile.lowering.pipeline import lower
from qcompile.schedules.cpu.depthwise import sliding
from qcompile.targets import find_target
from tests.ops.problems import Problem, between, pick, random_values
from tests.schedules.harness import check, choose_at_random, run, runnable, side_by_side
from tests.schedules.layers import of_arrays
from tests.schedules.test_depthwise import depthwise
from tests.schedules.test_random_problems import ROUNDS
from tests.tiers import tiered

TARGETS = ["x86-64-avx512vnni", "x86-64-avx2", "aarch64-dotprod", "raspberry-pi-4", "armv7"]


@pytest.fixture
def always_sliding(monkeypatch):
    monkeypatch.setattr(sliding, "is_faster", lambda *_: True)


def of_weights(x, w, **geometry):
    """The accumulators for int8 inputs and int16 weights, which may need a zero point to fit."""
    zero = min(0, int(w.min()) + 128) + max(0, int(w.max()) - 127)
    zeros = constant(3, "int8"), constant(-zero, "int8")
    weights = constant(w - zero, "int8")
    return of_arrays(lambda x: ops.conv2d(x, weights, *zeros, groups=len(w), **geometry), x)


def random_layer(rng):
    size, step = (between(rng, 2, 5), between(rng, 1, 5)), between(rng, 1, 3, 2)
    kind = pick(rng, "strides", "dilation")
    reach = [
        (k - 1) * (d if kind == "dilation" else 1) + 1 for k, d in zip(size, step, strict=True)
    ]
    padding = tuple(between(rng, 0, each - 1) for each in reach * 2)
    image = [max(between(rng, 1, (12, 70)[a]), reach[a] - sum(padding[a::2])) for a in (0, 1)]
    problem, channels = Problem(rng), pick(rng, 16, 17, 24, 40, 67)
    x = problem.bytes(pick(rng, 1, 2), *image, channels)
    w = constant(random_values(rng, (channels, *size, 1), "int8"))
    zeros = constant(9, str(problem.arrays[0].dtype)), constant(pick(rng, 0, 0, 1), "int8")
    acc = ops.conv2d(x, w, *zeros, groups=channels, padding=padding, **{kind: step})
    return problem.finish_layer(acc, size[0] * size[1])


def float_layer(x, w, **geometry):
    layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI", "groups": len(w)}
    return of_arrays(lambda x: relax.op.nn.conv2d(x, constant(w), **layouts, **geometry), x)


@pytest.mark.parametrize("target", tiered(TARGETS, ["aarch64-dotprod"]))
def test_edges_and_remainders(target, tmp_path, always_sliding):
    rng = np.random.default_rng(0)
    problems = [
        depthwise(rng, (2, 5, 12), 44, ending="both"),  # a short last band and block
        depthwise(rng, (1, 6, 15), 16, strides=(2, 2)),
        depthwise(rng, (1, 2, 211), 32),  # threads share its columns
        depthwise(rng, (1, 8, 11), 16, dilation=(2, 2)),  # fields of two lengths
    ]
    layers = check(problems, runnable(target), tmp_path)
    assert all(layer.method.startswith("sliding depthwise") for layer in layers)


@pytest.mark.parametrize("target", tiered(TARGETS, ["raspberry-pi-4"]))
def test_a_block_with_large_weights_is_exact(target, tmp_path, always_sliding):
    x, w = np.full((1, 4, 5, 64), -128, np.int8), np.full((64, 3, 3, 1), -127, np.int16)
    w[:, 1, 1] = -128  # one in a pair still fits int16
    w[20], w[50, 0, 1] = -128, -200
    problems = [of_weights(x, w, padding=(1,) * 4)]
    w = np.zeros((32, 2, 1, 1), np.int16)
    w[:, 0], w[-1, 0] = 254, 255  # the most that two halves of int8 hold, and one more
    problems.append(of_weights(x[..., :32], w))
    layers = check(problems, runnable(target), tmp_path)
    assert all(layer.method.startswith("sliding depthwise") for layer in layers)


def with_table(rng, size, **options):
    """A layer that ends in a lookup, and then in the maximum with a second input."""
    problem = Problem(rng)
    x = problem.given(rng.integers(0, 256, (*size, 20), np.uint8))
    w = constant(rng.integers(-127, 128, (20, 3, 3, 1), np.int8))
    acc = ops.conv2d(x, w, constant(7, "uint8"), constant(0, "int8"), groups=20, **options)
    y = ops.requantize(acc, constant(0.002, "float32"), constant(120, "uint8"))
    y = problem.emit(ops.lookup(y, constant(rng.integers(0, 256, 256, np.uint8))))
    other = problem.given(rng.integers(0, 99, shape_of(y), np.uint8))
    return problem.finish(relax.op.maximum(y, other))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64-avx512vnni", "aarch64-dotprod"])
def test_tables(target, tmp_path, always_sliding):
    rng = np.random.default_rng(0)
    problems = [with_table(rng, (1, 5, 9)), with_table(rng, (1, 5, 11), strides=(2, 2))]
    layers = check(problems, runnable(target), tmp_path)
    assert [layer.method.split()[0] for layer in layers] == ["sliding"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize("target", TARGETS[::2])
def test_random_layers(target, seed, tmp_path, monkeypatch, always_sliding):
    rng = np.random.default_rng([seed, *target.encode()])
    if seed % 2:
        choose_at_random(rng, monkeypatch)
    layers = check([random_layer(rng) for _ in range(3)], runnable(target), tmp_path)
    assert all(layer.method.startswith("sliding depthwise") for layer in layers)


@pytest.mark.parametrize("name", tiered(["host", "aarch64-neon"], ["host"]))
def test_floats_are_added_in_the_order_of_the_staged_template(name, tmp_path, monkeypatch):
    rng, target = np.random.default_rng(0), runnable(name)
    x = rng.standard_normal((1, 4, 9, 20), np.float32)
    problems = [
        float_layer(x, rng.standard_normal((20, *size, 1), np.float32), padding=(1,) * 4)
        for size in ((3, 3), (2, 5))
    ]
    results = {}
    for method in "sliding depthwise", "depthwise":
        (folder := tmp_path / method).mkdir()
        outputs, layers = run(*side_by_side(problems), target, folder)
        assert all(layer.method.startswith(method) for layer in layers)
        results[method] = [each.tobytes() for each in outputs.values()]
        monkeypatch.setattr(sliding, "is_faster", lambda *_: False)
    assert results["sliding depthwise"] == results["depthwise"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"multiplier": 2}, "depth multiplier"),
        ({"window": 7}, "window is large"),
        ({"strides": (2, 2), "dilation": (2, 2)}, "both a stride and a dilation"),
    ],
)
def test_other_layers_are_staged(options, reason):
    module, _ = depthwise(np.random.default_rng(0), (1, 9, 9), 16, **options)
    lower(module, find_target("raspberry-pi-5"), 1, layers := [])
    assert layers[0].method == "depthwise sdot"
    assert reason in layers[0].declined[0]


@pytest.mark.parametrize("target", ["raspberry-pi-4", "raspberry-pi-5"])
def test_words_and_weights_stay_in_registers(target):
    module, _ = depthwise(np.random.default_rng(0), (1, 4, 28), 32)
    functions = lower(module, find_target(target), 1, []).functions_items()
    (kernel,) = (f for name, f in functions if name.name_hint.startswith("depthwise"))
    assembly = build_kernel(kernel, find_target(target)).inspect_source("asm")
    # Only a function's entry and exit may touch the stack with vectors, and those are 8 bytes.
    assert not re.search(r"\t(ld|st)[rp]\tq\d+, .*\[sp", assembly)
    assert re.search(r"\t(sdot\tv\d+\.4s|smlal\tv\d+\.8h)", assembly)
