"""Channels that are constant or that nothing reads, in floats and in integers."""

import numpy as np
import pytest

from qcompile.graph import constant, dims, shape_of
from qcompile.ops.run_time_sizes import arange
from qcompile.passes.constant_channels import fold_constant_channels
from qcompile.passes.pipeline import optimize
from qcompile.passes.unread_channels import prune_channels
from tests.passes.graphs import Net, calls, checked, f32, optimized, random_inputs
from tests.reference import evaluate

WIDE = 48
DEAD = np.arange(WIDE) % 3 > 0


class Block(Net):
    """Layers of small integers, so that float sums are exact in any order."""

    def __init__(self, kind="float"):
        super().__init__()
        self.kind = kind

    def image(self, channels=4, width=4):
        shape = 1, 3, width, channels
        return self.floats(*shape) if self.kind == "float" else self.real(*shape)

    def filters(self, shape, outputs=(), inputs=()):
        w = self.rng.choice([-1, 1], shape)
        w[outputs or slice(0)] = w[..., np.flatnonzero(inputs)] = 0
        if self.kind == "float":
            return f32(w)
        if self.kind == "int8":
            return self.dq(constant(w, "int8"), 1 / 4, 0)
        zero = self.rng.integers(100, 150, (len(w), 1, 1, 1))
        return self.dq(constant(w + zero, "uint8"), np.full(zero.shape, 1 / 4), zero)

    def dense(self, x, outputs, size=1, zero=False, unread=False, groups=1, padded=True):
        shape = outputs, size, size, shape_of(x)[-1] // groups
        w = self.filters(shape, (DEAD,) * zero, DEAD if unread else ())
        y = self.nhwc_conv(x, w, padding=size // 2 * padded, groups=groups)
        y = self.relu(self.op("add", y, f32(self.rng.integers(-2, 4, outputs))))
        return y if self.kind == "float" else self.qdq(y)

    def depthwise(self, x, zero=False):
        return self.dense(x, WIDE, 3, zero, groups=WIDE)


def widths(module):
    return [shape_of(call)[-1] for call in calls(module, "conv2d")]


@pytest.mark.parametrize("kind", ["float", "int8", "uint8"])
@pytest.mark.parametrize("cause", ["zero", "unread"])
def test_an_inverted_residual_loses_its_idle_channels(kind, cause):
    n = Block(kind)
    x = n.depthwise(n.dense(n.image(), WIDE), zero=cause == "zero")
    module = n.finish(n.dense(x, 5, unread=cause == "unread"))
    assert widths(optimized(module)) == [16, 16, 5]


@pytest.mark.parametrize("kind", ["float", "uint8"])
@pytest.mark.parametrize("padded", [False, True])
def test_a_constant_is_no_bias_where_a_window_sees_padding(kind, padded):
    n = Block(kind)
    module = n.finish(n.dense(n.dense(n.image(), WIDE, zero=True), 5, 3, padded=padded))
    assert widths(optimized(module))[0] in ((32, 48) if padded else (16,))


def test_a_bias_may_follow_an_op_without_operands():
    n = Block()
    y = n.dense(n.dense(n.image(width=dims.variable("width", 1, 9)), WIDE, zero=True), 5)
    positions = n.op("add", n.emit(arange(shape_of(y)[2], "int64")), constant(2, "int64"))
    module = fold_constant_channels()(n.module({"y": y, "positions": positions}))
    assert widths(prune_channels()(module)) == [16, 5]


def test_a_channel_that_varies_by_pixel_is_not_constant():
    n = Block()
    x = n.op("add", n.dense(n.image(), WIDE, zero=True), n.literal(4, WIDE))
    module = n.finish(n.dense(x, 5))
    assert fold_constant_channels()(module)["main"].same_as(module["main"])


def test_channels_go_through_residuals_gates_pools_and_a_flattening():
    n = Block()
    image = n.image()
    x = n.op("add", n.dense(image, WIDE), n.depthwise(n.dense(image, WIDE)))
    x = n.op("multiply", n.pad(x, [(0, 0), (1, 0), (0, 0), (0, 0)]), n.floats(1, 4, 4, 1))
    x = n.op("max_pool2d", x, (2, 2), layout="NHWC")
    x = n.reshape(n.op("sum", x, [1, 2], keepdims=True), 1, WIDE)
    y = n.op("matmul", x, f32(np.outer(~DEAD, [1, -1])))
    assert widths(checked(prune_channels(), n.finish(y), atol=0.01)) == [16, 16, 16]


@pytest.mark.parametrize("other", ["output", "layer", "sum", "input", "groups"])
def test_a_channel_stays_if_anything_else_needs_it(other):
    n = Block()
    x = n.dense(n.image(), WIDE)
    others = {
        "output": lambda: x,
        "layer": lambda: n.dense(x, 2),
        "sum": lambda: n.op("sum", x, [3]),
        "input": lambda: n.dense(n.op("add", x, n.image(WIDE)), 2, unread=True),
        "groups": lambda: n.dense(n.dense(x, WIDE, groups=2), 2, unread=True),
    }
    module = n.finish(n.dense(x, 5, unread=True), others[other]())
    assert widths(checked(prune_channels(), module))[0] == WIDE


def test_a_run_time_size_loses_the_same_channels():
    n = Block()
    x = n.dense(n.image(width=dims.variable("width", 1, 9)), WIDE)
    assert widths(optimize(n.finish(n.dense(n.depthwise(x, zero=True), 5)), [])) == [16, 16, 5]


def test_nan_still_reaches_the_output():
    n = Block()
    module = n.finish(n.dense(n.depthwise(n.dense(n.image(), WIDE, zero=True), zero=True), 5))
    (x,) = random_inputs(module)
    x[0, 0, 0, 0] = np.nan
    assert np.isnan(evaluate(optimized(module, x), x)[0]).any()
