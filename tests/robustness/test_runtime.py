"""The C runtime under the sanitizers, and over a long life."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import qcompile
from benchmarks.pool_simulation import built
from qcompile.codegen.link import toolchain
from qcompile.codegen.link.sources import C_FOLDER
from qcompile.lowering.pipeline import lower
from qcompile.passes.pipeline import optimize
from qcompile.support import seal
from qcompile.targets import find_target
from tests.control.onnx_cases import choose, loop
from tests.frontends.checks import imported
from tests.library.conftest import wide_library
from tests.library.lowered import affine, ramp, write_for_many_cores
from tests.library.programs import ROOT, python, run
from tests.library.sized import sized_model
from tests.onnx_models import ModelBuilder

pytestmark = pytest.mark.slow

__all__ = ["wide_library"]


def affine_by_a_loop(rows):
    """2 x + 1, of which every other iteration adds a part."""
    b, matrix = ModelBuilder(), ([rows, 16], "float32")
    part = b.node("Mul", b.node("Add", b.input("x", *matrix), 1.0), 0.25)

    def body(b, i, go, y):
        odd = b.node("Cast", b.node("Mod", i, 2), to=9)
        return go, choose(b, odd, lambda b: [b.node("Add", y, part)], lambda b: [y])

    graph = optimize(imported(b.model(loop(b, 8, None, body, ("x", *matrix)))), [])
    return lower(graph, find_target("host").levels[0], 4, [])


MODELS = {
    "plain": ("stress.c", lambda: [affine(4), affine(70)]),
    "loops": ("stress.c", lambda: [affine_by_a_loop(4), affine_by_a_loop(2048)]),
    "sizes": ("stress_sizes.c", lambda: [sized_model()]),
}


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
@pytest.mark.parametrize("model", MODELS)
def test_the_sanitizers_find_nothing(tmp_path, monkeypatch, model, sanitizers):
    """The runtime and the model's tables are instrumented. The kernels are not C, and are not."""
    program, variants = MODELS[model]
    for core in range(64):  # two kinds of cores, so that the pool's speeds keep changing
        (folder := tmp_path / f"sys/devices/system/cpu/cpu{core}").mkdir(parents=True)
        (folder / "cpu_capacity").write_text("1024" if core < 2 else "300")

    def link_program(triple, files, exports, folder, soname):
        sources = [folder / name for name in files if name != "runtime.o"]
        sources += [C_FOLDER / name for name in toolchain.cpu_runtime(triple)]
        options = f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-g", "-D_GNU_SOURCE"
        includes = f"-I{C_FOLDER}", f"-I{folder}", f"-Wa,-I{folder}", f'-DQC_ROOT="{tmp_path}"'
        main = Path(__file__).with_name(program)
        run("gcc", *options, *includes, main, *sources, "-lm", "-o", tmp_path / "stress")
        return b""

    monkeypatch.setattr(toolchain, "link", link_program)
    monkeypatch.setattr(seal, "sealed", bytes)  # the program keeps its blank seal
    write_for_many_cores(tmp_path / "model.so", *variants())
    # Older sanitizers cannot start where the kernel randomizes many bits of an address.
    fixed = ["setarch", "-R"] if run("setarch", "-R", "true", check=False).returncode == 0 else []
    result = run(*fixed, tmp_path / "stress", environment={"QCOMPILE_THREADS": ""})
    assert (result.stdout, result.stderr) == ("done\n", "")


LEAKS = """
import gc, os, sys, numpy, qcompile

x = numpy.ones((4, 16), "float32")

def held():
    gc.collect()
    maps = open("/proc/self/maps").read()
    counts = [len(os.listdir(f"/proc/self/{each}")) for each in ("fd", "task")]
    pages = int(open("/proc/self/statm").read().split()[0])
    return numpy.array([*counts, maps.count(sys.argv[1]), pages, sys.getallocatedblocks()])

def growth(action, count):
    # A leak shows in every quarter, and a table that Python enlarges only in one.
    readings = [held()]
    for _ in range(4):
        for _ in range(count // 4):
            action()
        readings.append(held())
    print(*numpy.diff(readings, axis=0).min(0).clip(0))

def call():
    model(x)

def load():
    qcompile.load(sys.argv[1], 2).context()(x)

growth(load, 1000)
print(held()[2])
model = qcompile.load(sys.argv[1], 2)
growth(call, 100_000)
"""


def test_many_loads_and_calls_leak_nothing(wide_library):
    """Blocks of the C heap are left to the address sanitizer, which counts them exactly."""
    loads, mapped, calls = python(LEAKS, wide_library).stdout.splitlines()
    assert mapped == "0"
    for line in loads, calls:
        files, threads, mappings, pages, objects = map(int, line.split())
        assert (files, threads, mappings) == (0, 0, 0)
        # The least that each of 250 rounds could leak is a page or an object.
        assert pages < 125 and objects < 125, line


def test_real_threads_that_keep_changing_speeds_give_the_same_bits(tmp_path):
    write_for_many_cores(tmp_path / "model.so", affine_by_a_loop(2048))
    model, x = qcompile.load(tmp_path / "model.so", 3), ramp(2048, 16)
    shim = built(ROOT / "benchmarks" / "slow_thread.c", tmp_path)
    assert shim.wrap_stages(model._library.interface.description) == 0
    for caller, workers in [(20, 1), (1, 20), (1, 1)] * 3:
        shim.set_slowness(caller, workers)
        for _ in range(40):
            np.testing.assert_array_equal(model(x), 2 * x + 1)
