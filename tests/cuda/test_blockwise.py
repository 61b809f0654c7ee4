"""The GPU's templates for blockwise weights, under emulation."""

from dataclasses import replace

import numpy as np
import pytest

from qcompile import ops
from qcompile.graph import GraphBuilder
from tests.schedules import harness
from tests.schedules.test_blockwise import OTHERS, QUICK
from tests.schedules.test_random_problems import ROUNDS

pytestmark = pytest.mark.xdist_group("cuda")


def test_tiles_and_single_rows(check):
    rng = np.random.default_rng(0)
    problems = [*QUICK, *(replace(each, rows=2) for each in QUICK)]
    methods = check([each.build(rng) for each in problems])
    assert set(methods) - {"generic"} == {"blocks", "block_dp4a"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", ROUNDS)
def test_other_blocks_with_any_knobs(seed, check, monkeypatch):
    rng, builder, ids = np.random.default_rng(seed), GraphBuilder(), np.int64([3, 52, 99])
    rows = ops.block_take(builder.input("ids", ids.shape, "int64"), QUICK[0].weights(rng))
    taken = builder.module({"rows": builder.emit(rows)}), [ids]
    harness.choose_at_random(rng, monkeypatch)
    problems = [*OTHERS, *(replace(each, rows=1) for each in OTHERS[3:])]
    assert "block_floats" in check([taken, *(each.build(rng) for each in problems)])
