"""The thread pool on cores of different speeds. Its own code runs here against a virtual clock."""

import ctypes
import json
from itertools import product

import numpy as np
import pytest

from benchmarks.pool_simulation import PoolSimulation, SimulatedCore, StepCost
from qcompile.codegen.link.sources import C_FOLDER
from qcompile.codegen.plan.steps import StepThreads
from tests.library.programs import build_c, run

FAST, SLOW = SimulatedCore(), SimulatedCore(5)

# Like a classifier: depth-first groups, loops of many iterations and of few, and serial steps.
STEPS = [
    StepCost(224, 20e3),
    StepCost(8, 70e3),
    *[StepCost(0, 0), StepCost(32, 150e3, halo=8)] * 3,
    *[StepCost(198, 40e3), StepCost(63, 15e3), StepCost(1, 2e3), StepCost(4, 20e3)] * 6,
    *[StepCost(140, 60e3), StepCost(20, 30e3)] * 3,
    StepCost(1, 15e3),
]
ONE_THREAD = sum(step.nanoseconds for step in STEPS)


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    return PoolSimulation(tmp_path_factory.mktemp("simulation"))


@pytest.mark.parametrize("cores", [(FAST, SLOW), (SLOW, FAST)])
def test_a_slow_thread_still_helps(simulate, cores):
    times = simulate(STEPS, cores, calls=12).nanoseconds
    assert times[2:].max() <= 1.15 * ONE_THREAD / 1.2


@pytest.mark.parametrize("slowness", [1.3, 2, 5])
def test_more_cores_are_faster(simulate, slowness):
    four, slow = simulate(STEPS, [FAST] * 4, 9).settled, [SimulatedCore(slowness)] * 4
    assert simulate(STEPS, [FAST] * 4 + slow, 9).settled < four
    assert simulate(STEPS, slow + [FAST] * 4, 9).settled < four


@pytest.mark.parametrize("threads", [2, 4])
def test_equal_cores_get_equal_shares(simulate, threads):
    calls = simulate(STEPS, [FAST] * threads, 12)
    serial = sum(step.nanoseconds for step in STEPS if step.iterations == 1)
    assert calls.settled <= 1.08 * (serial + (ONE_THREAD - serial) / threads)
    assert calls.iterations[-1].tolist() == [1] + [0] * (threads - 1)


def test_what_the_system_says_serves_the_first_call(simulate):
    known = [FAST] * 4 + [SimulatedCore(5, capacity=0.2)] * 4
    assert simulate(STEPS, known, 1).nanoseconds < simulate(STEPS, [FAST] * 4, 1).nanoseconds


def test_threads_that_swap_speeds_are_learned_again(simulate):
    swapping = SimulatedCore(1, later_slowness=5), SimulatedCore(5, later_slowness=1)
    assert simulate(STEPS, swapping, 14, pause_ns=5e6).nanoseconds[-1] < 1.05 * ONE_THREAD


def test_a_thread_that_had_no_work_is_tried_again(simulate):
    steps, recovering = [StepCost(4, 200e3)] * 8, SimulatedCore(5, later_slowness=1)
    times = simulate(steps, [FAST, recovering], 400, pause_ns=2e7).nanoseconds / 1600e3
    assert np.median(times[10:200]) < 1.05
    assert times[-10:].max() < 0.6


@pytest.mark.parametrize("slow_first", [False, True])
def test_a_step_may_ask_for_the_fast_threads_or_for_one(simulate, slow_first):
    asking = [StepCost(96, 200e3, threads=kind) for kind in StepThreads]
    slow = np.array([slow_first, not slow_first] * 2)
    calls = simulate(STEPS + asking, [SLOW if each else FAST for each in slow], 6)
    everyone, fast, one = calls.iterations[-3:] > 0
    assert everyone.all()
    assert fast.tolist() == (~slow).tolist()
    assert one.nonzero()[0].tolist() == [slow.argmin()]


def test_a_slow_caller_does_not_wait_for_a_worker_that_never_comes(simulate):
    cores = SimulatedCore(5, capacity=0.2), SimulatedCore(1e9)
    calls = simulate(STEPS, cores, 3)
    assert not calls.iterations[:, 1].any()
    assert calls.settled < 1.25 * 5 * ONE_THREAD


def test_each_iteration_runs_once_and_in_turn(simulate):
    rng = np.random.default_rng(0)
    for _ in range(25):
        counts = rng.choice([0, 1, 2, 3, 7, 31, 500, 2**31 - 1], 12).tolist()
        steps = [StepCost(n, rng.uniform(1e2, 4e4), *rng.choice([0, 0, 1, 2], 2)) for n in counts]
        speeds = rng.choice([1, 1, 1.5, 3, 9], (rng.integers(2, 10), 3))
        cores = [SimulatedCore(first, later, 1 / said) for first, later, said in speeds]
        calls = simulate(steps, cores, 12, pause_ns=rng.choice([0, 1e7]))
        assert calls.iterations.sum(axis=1).tolist() == counts


def test_shares_end_as_early_as_any_division_does(tmp_path):
    source, options = '#include "core/shares.c"', ("-shared", f"-I{C_FOLDER}")
    divide = ctypes.CDLL(str(build_c(source, tmp_path / "shares.so", *options))).qc_divide_by_speed

    def end(counts, halo, speeds):
        return max((16 * n + halo) / speed for n, speed in zip(counts, speeds, strict=True) if n)

    for extent, halo, speeds in product(range(1, 20), (0, 8, 40), ((128, 25, 25), (10, 128, 70))):
        starts = np.empty(4, np.int32)
        divide(extent, halo, 3, bytes(speeds), starts.ctypes)
        divisions = (n for n in product(range(extent + 1), repeat=2) if sum(n) <= extent)
        best = min(end((*n, extent - sum(n)), halo, speeds) for n in divisions)
        assert (starts[-1], end(np.diff(starts), halo, speeds)) == (extent, best)


@pytest.fixture(scope="module")
def placer(tmp_path_factory):
    """Prints each thread's speed and cores on a board whose files are in the current folder."""
    source = r"""
#define QC_ROOT "."
#include <stdlib.h>
#include "os/kinds.c"
void qc_pin_thread(qc_thread_handle handle, const cpu_set_t *mask, size_t bytes) {
  printf(", %d", *(const unsigned char *)mask), (void)handle, (void)bytes;
}
int main(int count, char **words) {
  qc_cores cores = {.count = 6};
  for (int i = 1; i <= 6; i++) CPU_SET(i, cores.mask);
  qc_rank_cores(&cores, atoi(words[count - 1]));
  for (int i = 0; cores.is_ranked && i < atoi(words[1]); i++) {
    printf("[%.2f", qc_expected_speed(&cores, i));
    qc_hold_to_kind(0, &cores, i), puts("]");
  }
}
"""
    program = tmp_path_factory.mktemp("kinds") / "place"
    return build_c(source, program, "-D_GNU_SOURCE", f"-I{C_FOLDER}")


BIG, LITTLE = [1, 0b1110000], [0.4, 0b0001110]


@pytest.mark.parametrize(
    ("file", "values", "threads", "places"),
    [
        ("cpu_capacity", [410] * 4 + [1024] * 4, 6, [BIG] * 3 + [LITTLE] * 3),
        ("cpu_capacity", [410] * 4 + [1024] * 4, 4, [BIG] * 3 + [LITTLE]),
        ("cpu_capacity", [410] * 4 + [1024] * 4, 3, []),
        ("cpu_capacity", [1024] * 8, 6, []),
        ("cpu_capacity", [410] * 4 + [1024, "", 1024], 6, []),
        ("cpufreq/cpuinfo_max_freq", [960] * 4 + [2300, 2400, 2400], 4, [BIG] * 3 + [LITTLE]),
        ("cpufreq/cpuinfo_max_freq", [4700, 5000] * 4, 6, []),
        ("nothing", [1] * 8, 6, []),
    ],
)
def test_workers_keep_to_a_kind_only_if_several_are_needed(
    placer, tmp_path, monkeypatch, file, values, threads, places
):
    for core, value in enumerate(values):
        path = tmp_path / f"sys/devices/system/cpu/cpu{core}" / file
        path.parent.mkdir(parents=True)
        path.write_text(f"{value}\n")
    monkeypatch.chdir(tmp_path)
    assert [*map(json.loads, run(placer, threads).stdout.splitlines())] == places
