"""The host code of a GPU library, against the stand-in driver."""

import re
import shutil
from pathlib import Path

import pytest
from tvm.relax import op

import qcompile
from qcompile.codegen import write_library
from qcompile.graph import GraphBuilder, State, constant
from qcompile.lowering.pipeline import lower
from qcompile.support.seal import WEIGHTS_SECTION
from qcompile.targets import features, find_target
from tests.cuda.conftest import SM, TARGET
from tests.library.damage import flipped, middle_of
from tests.library.programs import ROOT, run

pytestmark = pytest.mark.xdist_group("cuda")


def accumulator(size):
    """Adds x to a total that starts at 5. A negative x fails the call."""
    graph, state = GraphBuilder(), State("total", 5)
    before, x = graph.recall(state, (size,), "int32"), graph.input("x", (size,), "int32")
    after = graph.emit(op.add(before, x))
    graph.remember(state, after)
    graph.require(graph.emit(op.greater_equal(op.min(x), constant(0, "int32"))), "negative")
    return graph.module({"before": before, "after": after, "x": x})


@pytest.fixture(scope="module")
def library(stand_in, tmp_path_factory):
    path, target = tmp_path_factory.mktemp("runtime") / "model.so", find_target(TARGET)
    write_library([lower(accumulator(n), target, 1, []) for n in (2, 300)], target, path)
    return str(path)


def test_state_variants_contexts_and_checks(stand_in, library):
    code = """
import ctypes, numpy as np
def totals(model, value, size=2):
    try:
        return [int(output[-1]) for output in model(np.full(size, value, np.int32))]
    except ValueError as error:
        return str(error)
model = runtime.load(arguments[0])
other = model.context()
result = [totals(model, 1), totals(model, -1), totals(other, 9), totals(model, 2)]
result.append(totals(model, 3, 300))
model.reset()
result.append(totals(model, 1))
del model
result.append(totals(other, 1))
del other
result.append(ctypes.CDLL("libcuda.so.1").stand_in_objects())
"""
    expected = [[5, 6, 1], "negative", [5, 14, 9], [6, 8, 2], [5, 8, 3], [5, 6, 1], [14, 15, 1], 0]
    assert stand_in.evaluate(code, library) == expected


def test_threads_may_share_a_context_or_have_their_own(stand_in, library):
    code = """
import numpy as np
from concurrent.futures import ThreadPoolExecutor
model, one = runtime.load(arguments[0]), np.ones(2, np.int32)
contexts = [model, model.context()] * 20
with ThreadPoolExecutor(4) as pool:
    result = sorted(pool.map(lambda context: int(context(one)[0][0]), contexts))
"""
    assert stand_in.evaluate(code, library) == sorted([*range(5, 25)] * 2)


@pytest.mark.parametrize(
    ("settings", "translated"),
    [
        ({}, False),
        ({"tegra": 1}, False),
        ({"rejects_cubins": 1}, True),
        ({"sm": 120}, True),
        ({"sm": SM + 2}, SM == 87),  # a later GPU of the target's generation
        ({"sm": SM + 2, "tegra": 1}, True),
    ],
)
def test_a_gpu_that_cannot_take_the_cubin_takes_the_ptx(stand_in, library, settings, translated):
    code = """
import ctypes, numpy as np
after = runtime.load(arguments[0])(np.int32([1, 2]))[1].tolist()
result = after, ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_translations").value > 0
"""
    assert stand_in.evaluate(code, library, **settings) == ([6, 7], translated)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"version": 11080}, "driver is too old: it supports CUDA 11.8"),
        ({"gpus": 0}, "sees no GPU"),
        ({"sm": 75}, f"capability 7.5, and the target {TARGET} needs {SM / 10}"),
        ({"sm": 120, "version": 12020}, "too old to translate"),
        ({"rejects_cubins": 1, "version": 12020}, "too old to translate"),
        *(({"failing_allocation": n}, "not enough GPU memory") for n in range(1, 6)),
    ],
)
def test_a_failed_load_says_why_and_leaks_nothing(stand_in, library, settings, message):
    code = """
import ctypes
try:
    runtime.load(arguments[0])
except runtime.LoadError as error:
    result = str(error), ctypes.CDLL("libcuda.so.1").stand_in_objects()
"""
    text, leaked = stand_in.evaluate(code, library, **settings)
    assert message in text
    assert not leaked


def test_damage_is_noticed_before_the_driver_is_opened(library, tmp_path):
    content = Path(library).read_bytes()
    for at in (middle_of(content, WEIGHTS_SECTION), content.index(b"\x7fELF", 1) + 99):  # a cubin
        (tmp_path / f"{at}.so").write_bytes(flipped(content, at))
        with pytest.raises(qcompile.LoadError, match="the library is damaged"):
            qcompile.load(tmp_path / f"{at}.so")


@pytest.mark.skipif(features.host_sm(), reason="this machine has a GPU")
def test_without_a_driver(library):
    with pytest.raises(qcompile.LoadError, match="NVIDIA's driver"):
        qcompile.load(library)


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_it_links_only_glibc(library):
    needed = re.findall(r"library: \[(\w+)\.", run("readelf", "--dynamic", library).stdout)
    assert set(needed) <= {"libc", "libpthread", "libdl"}


def test_each_layer_is_timed(stand_in, library):
    code = """
sys.path.insert(0, arguments[1])
from qcompile.tools import bench
bench.SECONDS = bench.WARM_UP_SECONDS = 0
result = bench.bench(arguments[0], per_layer=True).as_dict()["variants"][1]["layers"]
"""
    rows = stand_in.evaluate(code, library, str(ROOT))
    assert {row["op"] for row in rows} >= {"add", "min"}
    assert all(row["median_ms"] > 0 and row["of_peak"] is None for row in rows)
