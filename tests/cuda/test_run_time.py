"""Run-time sizes, branches, loops and caches on a GPU, against a CPU's bits and messages."""

import numpy as np
import pytest
from tvm.relax import op

from qcompile import ops
from qcompile.codegen import write_library
from qcompile.graph import GraphBuilder, constant, dims
from qcompile.layers import read_layers
from qcompile.lowering.pipeline import lower
from qcompile.ops.movement import run_of, sliced
from qcompile.targets import find_target
from tests.control import onnx_cases as cases
from tests.cuda.against_cpu import RESET, compare
from tests.cuda.conftest import TARGET
from tests.frontends import test_open_indexed_ops as indexed
from tests.frontends.checks import imported, weights
from tests.frontends.open_sizes import feeds_at
from tests.frontends.test_blockwise import MATMUL as N_BITS
from tests.frontends.test_blockwise import n_bits
from tests.library import test_caches as caches
from tests.reference import evaluate
from tests.schedules.harness import side_by_side
from tests.schedules.test_run_time_sizes import movements, reductions

pytestmark = pytest.mark.xdist_group("cuda")


def refusals(outcomes):
    return [each for each in outcomes if isinstance(each, str)]


@pytest.mark.parametrize(
    ("build", "narrowest"), [pytest.param(movements, 0, marks=pytest.mark.slow), (reductions, 1)]
)
def test_kernels_follow_the_sizes(build, narrowest, gpu, tmp_path):
    ranges = {"n": (1, 3), "h": (1, 80), "w": (narrowest, 200)}
    module, _ = side_by_side(build(None, *(dims.variable(x, *ranges[x]) for x in ranges)))
    target = find_target(TARGET)
    write_library([lower(module, target, 1, [])], target, tmp_path / "gpu.so")
    sizes = (1, 1, 1), (2, 33, 65), (1, 7, 31), (3, 2, 200), (2, 5, narrowest)
    fixed = [side_by_side(build(None, *size)) for size in sizes]
    found = gpu.run(tmp_path / "gpu.so", *(inputs for _, inputs in fixed))
    for outputs, (module, inputs) in zip(found, fixed, strict=True):
        for pair in zip(outputs, evaluate(module, *inputs), strict=True):
            np.testing.assert_array_equal(*pair, strict=True)


def test_kernels_with_the_same_code_are_compiled_once(check, gpu):
    graph = GraphBuilder()
    x, y, z = (graph.input(n, (dims.variable(n, 1, 400),), "float32") for n in "xyz")
    module = graph.module({"a": op.negative(x), "b": op.abs(y), "c": op.negative(z)})
    check([(module, [weights(5), weights(9), weights(300)])])
    first, second, third = (launch.kernel for launch in gpu.launches)
    assert first == third != second
    assert gpu.images[0].ptx.count(b".entry") == 2


@pytest.mark.slow
def test_a_model_with_ranges(gpu, tmp_path):
    """Gathers, a running total, a transform over frames, and a pool of volumes."""
    model = indexed.network()
    names = [model.graph.output[n].name for n in (0, 5, 8, 9, 13)]
    module = imported(model, dims=indexed.RANGES, outputs=names)
    calls = [feeds_at(module, {"n": n, "t": t}) for n, t in [(1, 8), (3, 29), (2, 12)]]
    calls.append(calls[0] | {"grid": calls[1]["grid"]})
    outcomes, _ = compare(gpu, model, calls, tmp_path, dims=indexed.RANGES, outputs=names)
    assert ["the inputs disagree" in each for each in refusals(outcomes)] == [True]


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param([cases.of_two_sizes, cases.stacking_while], id="some"),
        pytest.param(
            [cases.nested, cases.until_large, cases.two_sizes_in_a_loop],
            marks=pytest.mark.slow,
            id="nested",
        ),
    ],
)
def test_branches_and_loops(chosen, gpu, tmp_path):
    calls = [cases.feeds(call, steps) for call, steps in enumerate([5, 1, 9, 2, 5, 5])]
    model = cases.model_of(chosen, steps="steps")
    outcomes, _ = compare(gpu, model, calls, tmp_path, dims={"steps": (1, 9)})
    assert not refusals(outcomes)


def head(b, y):
    operands, attributes = n_bits(50, 64, accuracy_level=4)
    return b.node(N_BITS, y, *operands, outputs="logits", **attributes)


def test_a_loop_without_an_exit_is_replayed_at_each_size_that_recurs(gpu, tmp_path):
    model, lengths = cases.model_of([cases.scanned], steps="steps"), [3, 5] * 4 + [2]
    calls = [cases.feeds(call, steps) for call, steps in enumerate(lengths)]
    _, report = compare(gpu, model, calls, tmp_path, dims={"steps": (1, 9)})
    code = """
import ctypes
model, result = runtime.load(arguments[0]), []
for feeds in arguments[1]:
    model.run(feeds)
    result.append(ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "stand_in_graph_launches").value)
"""
    assert gpu.evaluate(code, str(report.library), calls) == [0, 0, 0, 0, 1, 2, 3, 4, 4]


@pytest.mark.slow
def test_windows_that_shorten_several_run_time_extents(check):
    """Their loops have extents such as n * (h - 2), which TVM cannot fuse."""
    graph, zero = GraphBuilder(), constant(1, "int8")
    n, h = dims.variable("n", 1, 3), dims.variable("h", 3, 9)
    x = graph.input("x", (n, h, 5, 15), "int8")
    y = graph.emit(
        ops.conv2d(x, constant(weights(15, 3, 3, 1, dtype="int8"), "int8"), zero, zero, groups=15)
    )
    cut = graph.emit(sliced(x, [run_of(n), run_of(h - 2), range(5), range(15)]))
    square = ops.matmul(cut, op.permute_dims(cut, [0, 1, 3, 2]), zero, zero)
    outer = ops.matmul(op.permute_dims(cut, [0, 1, 3, 2]), cut, zero, zero)
    check(
        [
            (
                graph.module({"y": y, "square": square, "outer": outer}),
                [weights(2, 6, 5, 15, dtype="int8")],
            )
        ]
    )


@pytest.mark.slow
def test_a_language_model_over_several_calls(gpu, tmp_path):
    """Its cache grows in place and past a page, and a call that fails loses nothing."""

    def feed(start, end, ids=caches.IDS):
        return {"ids": ids[:, start:end], "mask": np.ones((len(ids), end), np.int64)}

    failing = feed(66, 70, caches.IDS + 50), feed(60, 70), feed(66, 67, caches.IDS[:1])
    calls = [feed(0, 3), feed(3, 62), feed(62, 66), *failing, feed(66, 67), feed(67, 82)]
    calls += [feed(82, 83), *[RESET, feed(0, 4, caches.IDS[:1])] * 4]  # the last two are replayed
    ranges = {"batch": "1..2", "new": "1..70", "cached": f"0..{caches.MOST}", "total": "1..90"}
    model = caches.language_model(head)
    outcomes, report = compare(gpu, model, calls, tmp_path, states=caches.STATES, dims=ranges)
    assert len(refusals(outcomes)) == 4
    ((layers,),) = read_layers(report.library).values()
    assert [layer.method for layer in layers if layer.op == "append"] == ["append"] * 2
    assert {"attention", "block_matmul"} <= {layer.op for layer in layers}
