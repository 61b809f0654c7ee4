"""Seeded random problems, bit for bit. QCOMPILE_TEST_ROUNDS=50 makes a long run of it."""

import os

import numpy as np
import pytest

from tests.ops import problems
from tests.schedules.harness import TARGETS, check, runnable

ROUNDS = range(int(os.environ.get("QCOMPILE_TEST_ROUNDS", "1")))


@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize("make", problems.ALL, ids=lambda make: make.__name__)
@pytest.mark.parametrize("target", TARGETS)
def test_equals_the_reference(target, make, seed, tmp_path):
    rng = np.random.default_rng([seed, *target.encode()])
    check([make(rng) for _ in range(8)], runnable(target), tmp_path)
