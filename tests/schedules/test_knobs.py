import numpy as np
import pytest

from tests.schedules.harness import TARGETS, check, choose_at_random, runnable
from tests.schedules.layers import convolution
from tests.schedules.test_random_problems import ROUNDS


@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize("target", TARGETS)
def test_any_knobs_give_the_same_bits(target, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, *target.encode()])
    choose_at_random(rng, monkeypatch)
    problems = [
        convolution(rng, (2, 12, 9), 32, 48, 1, ending="residual"),
        convolution(rng, (1, 18, 14), 16, 32),
        convolution(rng, (1, 12, 19), 24, 24, 5, groups=24, strides=(1, 2)),
    ]
    check(problems, runnable(target), tmp_path)
