"""Top-k, non-maximum suppression and NonZero on many threads. Most values are tied."""

from functools import partial

import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.graph import constant
from tests.schedules.layers import of_arrays, real

pytestmark = pytest.mark.xdist_group("cuda")


def top(x, count, largest=True):
    return of_arrays(lambda rows: ops.top_positions(rows, count, largest), x)


def tied(rng, *shape):
    return rng.choice(np.float32([*range(-9, 9), -0.0, np.nan, np.inf, -np.inf]), shape)


def boxes(rng, *shape):
    low = rng.integers(0, 12, (*shape, 2))
    return np.float32(np.concatenate([low, low + rng.integers(0, 9, low.shape)], -1))


def suppress_each(rng, shape, per_class, lowest, most):
    limits = np.int32(per_class), np.float32(0.3), np.float32(lowest)
    scores = np.float32(rng.integers(0, 9, shape))
    corners = boxes(rng, shape[0], shape[2])
    return of_arrays(partial(ops.suppress_each, most=most), scores, corners, *limits)


def suppress(rng, shape, count, per_class, lowest):
    scores = np.float32(rng.integers(0, 9, shape))
    limits = {"count": count, "per_class": per_class, "lowest_score": lowest, "most_overlap": 0.3}
    corners = boxes(rng, shape[0]).T.copy()
    return of_arrays(partial(ops.suppress, **limits), scores, scores.max(1), corners)


def each_op(rng):
    return [
        top(tied(rng, 2, 1300), 150),
        of_arrays(ops.true_positions, rng.random(4500) < 0.4),
        suppress_each(rng, (2, 2, 300), 9, 5, 12),
        suppress(rng, (70, 5), 20, 6, 4.0),
    ]


def test_each_op(check):
    assert check(each_op(np.random.default_rng(0))) == ["ranking"] * 4


@pytest.mark.slow
def test_other_types_and_limits(check):
    def fused(q):
        positions = ops.top_positions(real(q, 0.5, np.uint8(9)), 3, True)
        return op.add(positions, constant([[100], [200]], "int32"))

    rng, ends = np.random.default_rng(1), np.int64([-(2**63), 2**63 - 1, 0, 2**32, 1])
    problems = [
        top(tied(rng, 1, 1100), 1100, largest=False),
        top(tied(rng, 5, 7), 1),
        top(rng.choice(ends, (2, 129)), 128),
        top(rng.integers(250, 256, (3, 200), np.uint8), 199, largest=False),
        of_arrays(fused, rng.integers(0, 256, (2, 40), np.uint8)),
        *(of_arrays(ops.true_positions, np.full(2048, flag)) for flag in (False, True)),
        suppress_each(rng, (1, 3, 40), 99, np.nan, 40),
        suppress_each(rng, (1, 2, 9), 0, 0, 5),
        suppress_each(rng, (1, 2, 9), 5, 9, 5),
        suppress(rng, (6, 2), 30, 100, 2.0),
        suppress(rng, (40, 30), 10, 10, 7.0),
    ]
    check(problems)
