"""Branches, loops and state in compiled libraries, against the models' own runtimes."""

import numpy as np
import onnx
import pytest

import qcompile
from qcompile.devices import open_device
from qcompile.targets import find_target
from tests.control import onnx_cases as cases
from tests.control import tflite_cases
from tests.control.onnx_cases import CONTROL, RECURRENT, ROW, choose, feeds, loop, model_of
from tests.devices.emulation import device_for
from tests.frontends.checks import assert_same, weights
from tests.graphs.fences import fenced_device
from tests.onnx_models import ModelBuilder, random_array, run_onnxruntime
from tests.tflite.checks import assert_close, compiled
from tests.tflite_models import LiteRT


def library_of(model, folder, **options):
    onnx.save(model, folder / "model.onnx")
    return qcompile.compile(folder / "model.onnx", folder / "model.so", **options).library


def assert_follows_onnxruntime(library, model, calls):
    for inputs in calls:
        found = library.run(inputs)
        for name, expected in run_onnxruntime(model, inputs, fuse=False).items():
            assert_same(found[name], expected)


@pytest.mark.parametrize(
    "chosen",
    [
        pytest.param([cases.branches, cases.given_trips, cases.scanned], id="some"),
        pytest.param(CONTROL, marks=pytest.mark.slow, id="all"),
    ],
)
def test_branches_and_loops(tmp_path, chosen):
    model = model_of(chosen)
    library = qcompile.load(library_of(model, tmp_path))
    assert_follows_onnxruntime(library, model, map(feeds, range(6)))


@pytest.mark.slow
def test_a_length_that_each_call_chooses(tmp_path):
    layers = "quantized LSTM", "LSTM with all operands", "GRU as PyTorch has it"
    own = cases.scanned, cases.over_rows, cases.of_two_sizes
    model = model_of([*own, *map(RECURRENT.get, layers)], steps="steps")
    library = qcompile.load(library_of(model, tmp_path, dims={"steps": (1, 40)}))
    calls = (feeds(call, steps) for call, steps in enumerate([5, 1, 40, 2, 17]))
    assert_follows_onnxruntime(library, model, calls)


@pytest.mark.slow
def test_a_size_that_only_the_other_branch_cannot_take(tmp_path):
    def case(b):
        pairs = lambda b: [b.node("Neg", b.node("Reshape", "rows", [-1, 4, 3]))]  # noqa: E731
        return choose(b, "flag", pairs, lambda b: [b.node("Abs", "rows")])

    model = model_of([case], steps="steps")
    library = qcompile.load(library_of(model, tmp_path, dims={"steps": (1, 9)}))
    assert_follows_onnxruntime(library, model, [feeds(0, 4), feeds(1, 3), feeds(1, 4)])
    with pytest.raises(ValueError, match="cannot take this size"):
        library.run(feeds(0, 3))


def test_a_result_too_large_for_its_reshape_overruns_no_output(tmp_path):
    """Such a call is refused only after the branch or the loop has run."""
    b = ModelBuilder()
    b.input("x", *ROW), b.input("long", [5000]), b.input("n", [], "int64")

    def reshaped_branch(b, flag):
        y = choose(b, flag, lambda b: [b.node("Neg", "long")], lambda b: [b.node("Neg", "x")])
        return [b.node("Reshape", y, [3, 1])]

    outer, inner = b.input("outer", [], "bool"), b.input("inner", [], "bool")
    column = lambda b: [b.node("Reshape", "x", [3, 1])]  # noqa: E731
    stack = loop(b, "n", True, lambda b, _, go: (go, b.node("Abs", "x")), stacks=1)
    model = b.model(
        *reshaped_branch(b, outer),
        choose(b, inner, lambda b: reshaped_branch(b, inner), column),
        b.node("Reshape", stack, [6]),
    )
    fitting = {"x": weights(3), "long": weights(5000), "n": np.array(2)}
    fitting |= dict.fromkeys(("outer", "inner"), np.array(False))
    with fenced_device(find_target("host")) as device:
        library = device.load(library_of(model, tmp_path), threads=1)
        for name, value in 2 * [("outer", True), ("inner", True), ("n", 2000)]:
            with pytest.raises(ValueError, match="cannot take this size"):
                library.run(fitting | {name: np.array(value)})
        assert_follows_onnxruntime(library, model, [fitting])


@pytest.mark.slow
def test_threads_give_the_same_bits(tmp_path):
    """The body's steps are large enough to be shared out, and one branch skips such steps."""
    b = ModelBuilder(17)
    x, n, w = b.input("x", [64, 256]), b.input("n", [], "int64"), b.constant(weights(256, 256) / 16)

    def body(b, i, go, y):
        y = b.node("Tanh", b.node("MatMul", y, w))
        again = lambda b: [b.node("MatMul", y, w)]  # noqa: E731
        return go, choose(b, b.node("Cast", b.node("Mod", i, 3), to=9), again, lambda b: [y])

    path = library_of(b.model(loop(b, n, None, body, (x, [64, 256], "float32"))), tmp_path)
    alone, shared = (qcompile.load(path, threads=threads) for threads in (1, 4))
    for call in range(40):
        inputs = random_array(np.random.default_rng(call), (64, 256)), np.array(call % 11)
        np.testing.assert_array_equal(shared(*inputs), alone(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["aarch64-dotprod", "armv7"])
def test_arm_gives_the_same_bits(tmp_path, target):
    model = model_of([cases.nested, cases.stacking_while, cases.quantized_lstm])
    device = device_for(find_target(target))
    host = qcompile.load(library_of(model, tmp_path))
    with open_device(device) as opened:
        arm = opened.load(library_of(model, tmp_path, target=target), 2)
        for inputs in map(feeds, range(3)):
            np.testing.assert_equal(arm.run(inputs), host.run(inputs))


def test_tflite_variables_and_the_loop_limit(tmp_path):
    content = tflite_cases.stream()
    library, _ = compiled(content, tmp_path, loop_limit=4)
    for _ in range(2):
        litert = LiteRT(content)
        for inputs in map(tflite_cases.feeds, range(6)):
            with pytest.raises(
                ValueError, match=r"did not end within 4 iterations; .*--loop-limit"
            ):
                library.run(inputs | {"n": np.array(5, np.int32)})  # which must change no state
            found = library.run(inputs)
            for name, expected in litert.run(inputs).items():
                assert_close(found[name], expected)
        library.reset()


@pytest.mark.slow
def test_endless_loops_in_each_other_end_at_the_default_limit(tmp_path):
    def inner(b, _, go, y):
        return go, b.node("Neg", y)

    def outer(b, _, go, y):
        return go, loop(b, None, "flag", inner, (y, *ROW))

    model = model_of([lambda b: loop(b, None, True, outer, ("x", *ROW))])
    library = qcompile.load(library_of(model, tmp_path))
    for inputs in feeds(0), feeds(1):
        with pytest.raises(ValueError, match="did not end within 100,000 iterations"):
            library.run(inputs)


def test_a_large_state_is_not_stored_and_states_may_change_places(tmp_path):
    b = ModelBuilder()
    x, p, q = b.input("x", []), b.input("p", [300_001]), b.input("q", [300_001])
    results = b.node("Add", q, x, outputs="y"), b.node("Identity", p, outputs="next_q")
    model = b.model(*results, b.node("Identity", "y", outputs="next_p"))
    path = library_of(model, tmp_path, states={"next_*": "*"})
    assert (tmp_path / "model.so").stat().st_size < 300_000
    library = qcompile.load(path)
    for _ in range(2):
        found = [np.unique(library(np.float32(x))).item() for x in (1, 10, 100, 1000)]
        assert found == [1, 10, 101, 1010]
        library.reset()
