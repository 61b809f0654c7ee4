"""What a context remembers from call to call."""

import numpy as np
import pytest
from tvm import te

import qcompile
from qcompile.graph import State
from tests.library.lowered import Lowered, write


def accumulator(steps, batch):
    """Adds the rows of x to a total that starts at 5. A negative first element fails the call."""
    graph, state = Lowered(), State("total", 5)
    before = graph.recall(state, (batch,), "int32")
    x = graph.input("x", (steps, batch), "int32")

    def added(rows, total):
        return te.compute((batch,), lambda b: sum((rows[t, b] for t in range(steps)), total[b]))

    after = graph.call(added, x, before)
    graph.remember(state, after)
    graph.require(graph.call(lambda a: te.compute((1,), lambda _: a[0, 0] >= 0), x), "negative")
    return graph.module({"before": before, "after": after})


@pytest.fixture
def model(path):
    return qcompile.load(path)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "model.so"
    write(path, accumulator(1, 2), accumulator(3, 2), accumulator(1, 4))
    return path


def totals(model, steps=1, batch=2, value=1):
    before, after = model(np.full((steps, batch), value, np.int32))
    assert len(set(before)) == len(set(after)) == 1
    return before[0], after[0]


def test_state_lasts_until_a_reset(model):
    assert [port.name for port in (*model.inputs, *model.outputs)] == ["x", "before", "after"]
    assert [totals(model), totals(model)] == [(5, 6), (6, 7)]
    model.reset()
    assert totals(model) == (5, 6)


def test_each_context_has_its_own(model):
    totals(model)
    other = model.context()
    assert totals(other, value=10) == (5, 15)
    other.reset()
    assert totals(model) == (6, 7)


def test_a_failed_call_leaves_it_alone(model):
    totals(model)
    with pytest.raises(ValueError, match="negative"):
        totals(model, value=-3)
    assert totals(model) == (6, 7)


def test_variants_share_a_state_of_one_size(model):
    found = [totals(model), totals(model, steps=3), totals(model, batch=4), totals(model)]
    assert found == [(5, 6), (6, 9), (5, 6), (9, 10)]
    model.reset()
    assert totals(model, batch=4) == (5, 6)
