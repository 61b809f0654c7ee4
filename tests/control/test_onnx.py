"""ONNX's branches, loops and recurrent layers, against ONNX Runtime."""

import numpy as np
import pytest

from qcompile import CompileError, ops
from qcompile.graph import attributes_of, op_name, signature_of
from qcompile.graph.bodies import IF, SCAN, WHILE, all_bindings
from qcompile.passes.pipeline import optimize
from tests.control import onnx_cases as cases
from tests.control.onnx_cases import CONTROL, RECURRENT, ROW, choose, feeds, loop, model_of
from tests.frontends.checks import assert_same, imported
from tests.onnx_models import run_onnxruntime
from tests.reference import evaluate

# The NumPy interpreter takes only fixed sizes. test_libraries.py has the other cases.
COUNTED = cases.of_two_sizes, cases.stacking_while, cases.two_sizes_in_a_loop
CASES = {case.__name__: case for case in CONTROL if case not in COUNTED} | RECURRENT


def calls(module, name):
    return [value for _, value in all_bindings(module) if op_name(value) == name]


def failed_checks(module, inputs):
    signature = signature_of(module)
    flags = evaluate(module, *inputs.values())[len(signature.outputs) :]
    return [message for message, flag in zip(signature.checks, flags, strict=True) if not flag]


@pytest.mark.parametrize("name", CASES)
def test_the_graph_gives_what_onnxruntime_gives(name):
    model = model_of([CASES[name]])
    module = imported(model)
    for inputs in map(feeds, range(4)):
        expected = run_onnxruntime(model, inputs, fuse=False).values()
        for found, wanted in zip(evaluate(module, *inputs.values()), expected, strict=False):
            assert_same(found, wanted)
        assert not failed_checks(module, inputs)


def test_quantized_layers_in_bodies_run_in_integers():
    module = optimize(imported(model_of([cases.quantized_branches, cases.quantized_lstm])), [])
    assert (len(calls(module, ops.MATMUL)), calls(module, ops.FLOAT_MATMUL)) == (6, [])


def test_a_loop_carries_only_what_changes():
    def body(b, _, go, y, w):
        return go, b.node("MatMul", y, w), w

    def case(b):
        return loop(b, 9, True, body, ("x", *ROW), (np.eye(3, dtype="f4") * 2, [3, 3], "float32"))

    module = imported(model_of([case]))
    (scan,) = calls(module, SCAN)
    assert (attributes_of(scan)["carried"], len(scan.args), calls(module, WHILE)) == (1, 1, [])


def test_a_single_time_step_needs_no_loop():
    assert not calls(imported(model_of([RECURRENT["LSTM"]], steps=1)), SCAN)


def test_a_branch_for_other_shapes_fails_only_the_calls_that_take_it():
    def case(b):
        return choose(b, "flag", lambda _: ["x"], lambda b: [b.node("Reshape", "x", [2, 2])])

    module = imported(model_of([case]))
    assert (calls(module, IF), failed_checks(module, feeds(0))) == ([], [])
    (message,) = failed_checks(module, feeds(1))
    assert "does not fit the shapes" in message
    assert "[3] cannot be reshaped to [2, 2]" in message


def test_a_check_in_a_body_counts_only_where_it_runs():
    def body(b, i, go, y):
        picked = lambda b: [b.node("Gather", "x", i)]  # noqa: E731
        return go, b.node("Add", y, choose(b, "flag", picked, lambda b: [b.constant(1.0)]))

    module = imported(model_of([lambda b: loop(b, "n", None, body, ("x", *ROW))]))
    for n, flag, fails in (3, True, False), (4, True, True), (4, False, False):
        inputs = feeds(0) | {"n": np.array(n), "flag": np.array(flag)}
        assert bool(failed_checks(module, inputs)) == fails


def growing_without_end(b):
    def body(b, _, go, y):
        return go, b.node("Concat", y, y, axis=0)

    return loop(b, "n", None, body, ("x", [None], "float32"))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (growing_without_end, r"changes from float32 \[3\] to float32 \[6\]"),
        (lambda b: choose(b, "flag", lambda _: ["x"], lambda _: ["n"]), "its branches give int64"),
        (lambda b: choose(b, "x", lambda _: ["x"], lambda _: ["x"]), "condition has 3 elements"),
        (
            lambda b: choose(b, "flag", lambda b: [b.node("a.Unknown", "x")], lambda _: ["x"]),
            "unsupported ops: a.Unknown",
        ),
        (cases.recurrent("GRU", (7,)), r"B has shape \[1, 7\], but must have \[1, 30\]"),
        (cases.recurrent("RNN", activations=["Cube"]), "'Cube' is not an activation"),
    ],
)
def test_what_cannot_be_compiled_is_named(case, message):
    with pytest.raises(CompileError, match=message):
        imported(model_of([case]))
