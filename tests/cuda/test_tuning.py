"""The GPU's knobs under emulation, whose times mean nothing."""

import os
import re

import numpy as np
import pytest

import qcompile
from qcompile.devices.child import Child
from qcompile.schedules.core.kernel import Program
from qcompile.schedules.cuda.gemm_knobs import all_gemm_tilings
from qcompile.schedules.cuda.ordered_sums import LOADERS, TURNS
from qcompile.schedules.cuda.tiling import all_tilings
from qcompile.tuning import batch
from tests.cuda.conftest import TARGET
from tests.schedules import sized_layers
from tests.schedules.layers import convolution
from tests.schedules.test_blockwise import BlockProblem
from tests.tuning.conftest import batches, model, records

__all__ = ["batches", "model", "records"]

pytestmark = pytest.mark.xdist_group("cuda")

EXHAUSTIVE = pytest.mark.skipif(
    not os.environ.get("QCOMPILE_TEST_ALL_KNOBS"), reason="needs QCOMPILE_TEST_ALL_KNOBS=1"
)
AT_ONCE = 32


def ask_in_turn(monkeypatch, *named):
    asked = iter(named)
    monkeypatch.setattr(Program, "choose", lambda _, space: space.member(next(asked)))


def assert_no_conflicts_or_spills(gpu):
    assert not any(launch.bank_conflicts for launch in gpu.launches)
    assert {n for image in gpu.images for n in re.findall(r"(\d+) bytes spill", image.log)} == {"0"}


@EXHAUSTIVE
@pytest.mark.parametrize("first", range(0, len(all_tilings()), AT_ONCE))
def test_every_tiling(first, check, gpu, monkeypatch):
    rng, tilings = np.random.default_rng(first), all_tilings()[first : first + AT_ONCE]
    ask_in_turn(monkeypatch, *map(vars, tilings))
    assert set(check([convolution(rng, (1, 9, 15), 64, 136) for _ in tilings])) == {"wmma"}
    assert_no_conflicts_or_spills(gpu)


@EXHAUSTIVE
def test_every_knob_of_the_other_templates(check, monkeypatch):
    rng = np.random.default_rng(0)
    runs = [{"run": n, "unrolled": both} for n in (1, 2, 3, 4, 7, 8) for both in (False, True)]
    sharers = [{"sharers": 2**n} for n in range(6)]
    ask_in_turn(monkeypatch, *runs, *sharers)
    layers = [convolution(rng, (1, 5, 11), 8, 8, groups=8) for _ in runs]
    layers += [convolution(rng, (1, 1, 3), 200, 37, 1) for _ in sharers]
    assert check(layers) == ["depthwise"] * len(runs) + ["dp4a"] * len(sharers)


@EXHAUSTIVE
@pytest.mark.parametrize(
    "build",
    [
        lambda rng, rows: sized_layers.matmul(rng, (rows, 148), (148, 76), "float32"),
        lambda rng, rows: BlockProblem(rows, 70, 608, zeros=True).build(rng),
        lambda rng, rows: BlockProblem(rows, 70, 96, 8, 24, quantized=False).build(rng),
    ],
    ids=["floats", "quantized blocks", "float blocks"],
)
def test_every_tiling_of_registers(build, check, gpu, monkeypatch):
    """The kernel for one row goes through its own knobs meanwhile."""
    rng, count, spaces = np.random.default_rng(0), len(all_gemm_tilings()), []
    sums = [{"loaders": n, "turns": turns} for n in LOADERS for turns in TURNS]

    def choose(_, space):
        spaces.append(space)
        if space.free:
            return space.member(sums.pop())
        return space.ranked[len(spaces) % len(space.ranked)]

    monkeypatch.setattr(Program, "choose", choose)
    check([build(rng, rows) for rows in [70] * count + [1] * len(sums)])
    assert_no_conflicts_or_spills(gpu)


@pytest.mark.slow
def test_a_run(gpu, model, records, batches, monkeypatch):
    load = Child.load

    def load_emulated(*given):
        for name, value in gpu.environment().items() - os.environ.items():
            monkeypatch.setenv(name, value)
        return load(*given)

    monkeypatch.setattr(Child, "load", load_emulated)
    monkeypatch.setattr(batch, "WIN_OVER_DEFAULT", 0)
    batches(1)
    report = qcompile.tune(model, records, target=TARGET)
    assert (report.trials, report.failures) == (3, 0)
