"""Whatever a graph returns arrives in the caller's arrays."""

import numpy as np
import pytest
from tvm import relax, te, topi

import qcompile
from qcompile.graph import constant
from tests.library.lowered import Lowered, ramp, write


def loaded(tmp_path, graph, **outputs):
    write(tmp_path / "m.so", graph.module(outputs))
    return qcompile.load(tmp_path / "m.so")


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_results_that_no_kernel_of_their_own_writes(tmp_path):
    graph = Lowered()
    x = graph.input("x", (2, 3), "float32")
    graph.input("unused", (5,), "uint8")
    y = graph.map(lambda a: a + 1, x)
    flat = graph.emit(relax.op.reshape(y, [6]))
    model = loaded(
        tmp_path,
        graph,
        same=x,
        view=relax.op.reshape(x, [3, 2]),
        flat=flat,
        y=y,
        again=y,
        later=graph.map(lambda a: a * 2, flat),
        stored=constant(ramp(4)),
        packed=graph.map(lambda a: a - 1, constant(ramp(4))),
    )
    x = ramp(2, 3)
    expected = {
        "same": x,
        "view": ramp(3, 2),
        "flat": ramp(6) + 1,
        "y": x + 1,
        "again": x + 1,
        "later": ramp(6) * 2 + 2,
        "stored": ramp(4),
        "packed": ramp(4) - 1,
    }
    outputs = model.run({"unused": np.zeros(5, np.uint8), "x": x})
    assert_same(outputs, expected)
    assert not np.shares_memory(outputs["same"], x)


def test_a_kernel_with_several_outputs_of_which_one_is_unused(tmp_path):
    graph = Lowered()
    x = graph.input("x", (50,), "float32")
    a, _, c = graph.call(lambda t: [topi.multiply(t, k) for k in (2.0, 3.0, 4.0)], x)
    model = loaded(tmp_path, graph, total=graph.map(lambda p, q: p + q, a, c), c=c)
    assert_same(model.run({"x": ramp(50)}), {"total": ramp(50) * 6, "c": ramp(50) * 4})


def test_empty_and_scalar_tensors(tmp_path):
    graph = Lowered()
    empty, scalar = graph.input("empty", (0, 3), "float32"), graph.input("s", (), "float32")
    still_empty = graph.map(lambda a: a + 1, empty)
    model = loaded(
        tmp_path,
        graph,
        still_empty=still_empty,
        same=empty,
        none=constant(np.zeros(0, np.int8)),
        joined=graph.call(
            lambda *parts: topi.concatenate(parts), still_empty, constant(ramp(2, 3))
        ),
        square=graph.map(lambda a, b: a * b, scalar, scalar),
    )
    expected = {
        "still_empty": ramp(0, 3),
        "same": ramp(0, 3),
        "none": np.zeros(0, np.int8),
        "joined": ramp(2, 3),
        "square": np.array(9, np.float32),
    }
    assert_same(model.run({"empty": ramp(0, 3), "s": np.float32(3)}), expected)


def test_a_kernel_that_leaves_its_output_unwritten_is_refused(tmp_path):
    graph = Lowered()
    x, k = graph.input("x", (0, 3), "float32"), te.reduce_axis((0, 0))
    graph.name = "total"
    y = graph.call(lambda t: te.compute((3,), lambda j: te.sum(t[k, j], k)), x)
    with pytest.raises(qcompile.CompileError, match="'total' reduces over an empty axis"):
        loaded(tmp_path, graph, y=y)


def test_a_model_without_inputs_or_kernels(tmp_path):
    assert loaded(tmp_path, Lowered(), y=constant([1, 2], "int32"))().tolist() == [1, 2]


def test_a_failed_check_is_an_error_and_the_next_call_works(tmp_path):
    graph = Lowered()
    x = graph.input("x", (), "int32")
    graph.require(graph.map(lambda a: a >= 0, x), "x is negative")
    graph.require(graph.map(lambda a: a < 10, x), 'x is past "100%s" of the table')
    y = x
    for _ in range(3):  # these would reuse the memory of the flags
        y = graph.map(lambda a: a * 256, y)
    model = loaded(tmp_path, graph, y=y)
    with pytest.raises(ValueError, match=r"^x is negative$"):
        model(np.int32(-1))
    with pytest.raises(ValueError, match=r'^x is past "100%s" of the table$'):
        model(np.int32(10))
    assert model(np.int32(2)) == 2 << 24
