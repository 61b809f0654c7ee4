"""Layers of 17 to 24 channels, for which an AVX-512 vector holds two pixels."""

import numpy as np
import pytest

from qcompile.graph import GraphBuilder, constant, dims
from qcompile.lowering.pipeline import fuse
from qcompile.ops.convolution import float_conv2d
from qcompile.schedules import lower_as
from qcompile.schedules.core.kernel import Program
from qcompile.schedules.core.knobs import Choice
from qcompile.targets import find_target, runs_here
from qcompile.tuning.tasks import default_space, groups_of
from tests.schedules.harness import check, check_sizes, choose_at_random
from tests.schedules.layers import convolution

TARGET = find_target("x86-64-avx512vnni")
native = pytest.mark.skipif(not runs_here(TARGET), reason="QEMU does not emulate AVX-512")


def float_layer(rng, size, inputs, outputs, window=1, groups=1):
    """Of small integers, whose sums are exact."""
    w = constant(rng.integers(-8, 9, (outputs, window, window, inputs // groups)), "float32")
    geometry = {"strides": (1, 1), "padding": (window // 2,) * 4, "dilation": (1, 1)}
    builder, shape = GraphBuilder(), (*size, inputs)
    y = float_conv2d(builder.input("x", shape, "float32"), w, **geometry, groups=groups)
    # The input has a generator of its own, so that the next weights depend on no size.
    x = np.random.default_rng(1).integers(-8, 9, shape if dims.is_static(*size) else ())
    return builder.module({"y": builder.emit(y)}), [np.float32(x)]


def layers(rng, height=5, width=7):
    size = 1, height, width
    return [float_layer(rng, size, 3, 24, 3), float_layer(rng, size, 10, 34, groups=2)]


@native
def test_an_odd_count_of_pixels(tmp_path):
    rng = np.random.default_rng(0)
    integers = convolution(rng, (1, 5, 7), 22, 17, 1, ending="residual")
    check([*layers(rng), integers], TARGET, tmp_path)


@native
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_knobs_and_run_time_sizes(seed, tmp_path, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed:
        choose_at_random(rng, monkeypatch)
    ranges, sizes = {"height": (1, 9), "width": (1, 40)}, [(1, 1), (3, 15), (9, 28)]
    check_sizes(layers, ranges, sizes, TARGET, tmp_path)
    (fixed := tmp_path / "fixed").mkdir()
    check([*layers(rng), convolution(rng, (2, 6, 5), 8, 24, strides=(2, 1))], TARGET, fixed)


def test_a_record_without_the_knob_counts_whole_vectors():
    module, _ = convolution(np.random.default_rng(0), (1, 8, 8), 32, 24, 1)
    ((group, _),) = groups_of(fuse(module, TARGET))
    assert default_space(group, TARGET, 1)["contraction"].default.paired
    choice = Choice("contraction", {"pixels": 7, "vectors": 2})
    assert not lower_as(choice, group, Program(TARGET, 1)).layout.paired
