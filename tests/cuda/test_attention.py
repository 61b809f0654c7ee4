"""The GPU's template for attention, under emulation."""

import numpy as np
import pytest

from qcompile.ops import attention as op
from qcompile.ops.attention import BY_HEAD, BY_TOKEN, PAGED
from qcompile.targets import find_target, runs_here
from tests.schedules import harness
from tests.schedules.test_attention import (
    assert_close,
    heads,
    normal,
    problem,
    prompt_and_tokens,
    ragged,
)
from tests.schedules.test_random_problems import ROUNDS

pytestmark = pytest.mark.xdist_group("cuda")


def test_a_query_has_the_same_bits_in_a_prompt_and_alone(run):
    module, inputs = harness.side_by_side(prompt_and_tokens())
    (prompt, late, early), layers = run(module, inputs)
    assert {layer.method for layer in layers} == {"attention"}
    assert_close((prompt, late, early), module, inputs)
    assert late.tobytes() == prompt[:, :, 68].tobytes()
    assert early.tobytes() == prompt[:, :, 20].tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("seed", ROUNDS)
def test_any_knobs_give_the_bits_of_a_cpu_without_fma(seed, run, monkeypatch, tmp_path):
    cpu = find_target("x86-64-sse4")
    if not runs_here(cpu):
        pytest.skip("needs an x86 host")
    q, k, v = heads(3, 2, 1, 3, 300, 5, 132)
    k[:, :, 290:], v[:, :, 290:], bias = np.nan, np.inf, normal(3, 2, 1, 300)
    bias[0, 0, 0, 99], bias[0, 1] = np.nan, -np.inf
    starts, layouts = [[70], [-5], [295]], (BY_TOKEN, PAGED, BY_HEAD, BY_TOKEN)
    cases = [ragged(), problem(q, k, v, starts, 290, layouts=layouts)]
    cases += [problem(q[:, :, :1], k, v, starts, 290, bias, undefined=op.ZERO_IF_MASKED)]
    problems = harness.side_by_side(cases)
    expected, _ = harness.run(*problems, cpu, tmp_path)
    harness.choose_at_random(np.random.default_rng(seed), monkeypatch)
    for found, own in zip(run(*problems)[0], expected.values(), strict=True):
        np.testing.assert_array_equal(found, own, strict=True)
