import re

import numpy as np
import pytest

from qcompile.codegen.cpu.kernels import write_kernel
from qcompile.lowering.pipeline import lower
from qcompile.schedules.cpu.depthwise import sliding
from qcompile.targets import find_target
from tests.schedules.assembly import kernel_assembly
from tests.schedules.harness import check, choose_at_random, runnable
from tests.schedules.layers import convolution
from tests.schedules.test_random_problems import ROUNDS
from tests.tiers import tiered

ONE_FOR_EACH_WORD = ["x86-64-avx512vnni", "x86-64-avx2", "aarch64-dotprod", "armv7"]


@pytest.fixture(autouse=True)
def never_sliding(monkeypatch):
    monkeypatch.setattr(sliding, "is_faster", lambda *_: False)


def depthwise(rng, size, channels, window=3, multiplier=1, **options):
    outputs = channels * multiplier
    return convolution(rng, size, channels, outputs, window, groups=channels, **options)


def kernel_named(prefix, problem, target):
    functions = lower(problem[0], target, 2, []).functions_items()
    (kernel,) = (f for name, f in functions if name.name_hint.startswith(prefix))
    return kernel


@pytest.mark.parametrize("seed", ROUNDS)
@pytest.mark.parametrize("target", tiered(ONE_FOR_EACH_WORD, ["x86-64-avx512vnni"]))
def test_every_arrangement_of_words(target, seed, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, *target.encode()])
    if seed % 2:
        choose_at_random(rng, monkeypatch)
    problems = [
        depthwise(rng, (2, 17, 24), 8, ending="both"),  # pixels side by side; a short last band
        depthwise(rng, (1, 13, 9), 22, 5, strides=(2, 2)),  # two K blocks that two rows share
        depthwise(rng, (1, 3, 20), 4, (1, 9), multiplier=3),  # words across the window
        depthwise(rng, (1, 15, 11), 64, dilation=(2, 2)),
        depthwise(rng, (2, 3, 4), 16, 1, ending="residual"),
        depthwise(rng, (1, 6, 7), 16, w_zero=-126),  # weights in halves
        depthwise(rng, (1, 2, 2), 256, w_zero=-128, ending="accumulators"),  # too large for that
    ]
    check(problems, runnable(target), tmp_path)


def test_threads_share_a_layer_of_one_row(tmp_path):
    problem = depthwise(np.random.default_rng(0), (1, 1, 1009), 72, ending="both")
    target = runnable("host")
    check([problem], target, tmp_path)
    kernel = write_kernel(kernel_named("depthwise", problem, target), target, tmp_path / "k.o")
    assert max(launch.extent for launch in kernel.launches) > 8


@pytest.mark.parametrize("target", ["x86-64-avx2", "x86-64-avx512vnni", "raspberry-pi-5"])
def test_words_are_made_by_zips(target):
    module, _ = depthwise(np.random.default_rng(0), (1, 14, 14), 128)
    assembly = kernel_assembly(module, find_target(target))
    assert re.search(r"\t(vpunpcklbw|zip1)\t", assembly)
    assert not re.search(r"\t(vpslld|shl\tv)", assembly)
