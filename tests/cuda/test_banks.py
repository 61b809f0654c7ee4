"""No template's accesses to shared memory conflict in its banks, by the emulator's count."""

from dataclasses import replace

import numpy as np
import pytest

from qcompile.schedules.cuda.tiling import all_tilings
from tests.cuda import test_floats, test_ranking
from tests.cuda.test_tuning import ask_in_turn
from tests.schedules import harness, test_attention, test_generic
from tests.schedules.layers import convolution
from tests.schedules.test_blockwise import OTHERS, QUICK

pytestmark = [pytest.mark.xdist_group("cuda"), pytest.mark.slow]


def assert_no_conflicts(gpu, launches):
    """At least that many `launches` must use shared memory at all."""
    assert sum(launch.phases > 0 for launch in gpu.launches) >= launches
    assert [launch for launch in gpu.launches if launch.bank_conflicts] == []


def test_tensor_cores(check, gpu, monkeypatch):
    """One tiling for each depth and each width, which decide the two layouts."""
    rng, tilings = np.random.default_rng(0), {}
    for knob in "depth", "columns":
        tilings |= {(knob, getattr(tiling, knob)): tiling for tiling in all_tilings()}
    ask_in_turn(monkeypatch, *map(vars, tilings.values()))
    check([convolution(rng, (1, 5, 7), 64, 130) for _ in tilings])
    assert_no_conflicts(gpu, len(tilings))


def test_the_other_templates(run, gpu):
    rng = np.random.default_rng(0)
    blockwise = [QUICK[0], replace(QUICK[1], rows=1), OTHERS[5]]
    problems = [
        convolution(rng, (1, 1, 1), 1280, 101, 1),
        convolution(rng, (1, 1, 3), 64, 37, 1),
        test_generic.reductions_along_rows(),
        *test_floats.layers(rng)[:4],
        *(each.build(rng) for each in blockwise),
        *test_attention.prompt_and_tokens(),
        *test_ranking.each_op(rng),
    ]
    run(*harness.side_by_side(problems))
    assert_no_conflicts(gpu, len(problems))
