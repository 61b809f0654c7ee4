"""Every op in one library for a GPU, against the bits that a CPU gives."""

import numpy as np
import pytest

from qcompile import ops
from qcompile.graph import (
    GraphBuilder,
    bindings_of,
    dims,
    op_name,
    operands_of,
    results_of,
    value_of,
)
from qcompile.graph.bodies import CONTROL_OPS
from qcompile.graph.evaluation import evaluate_op
from qcompile.ops.movement import SIZED_SLICE, padded
from qcompile.ops.registry import call_op
from qcompile.ops.resampling import Filter, filter_weights
from tests import reference
from tests.constants import test_evaluator, test_tensorflow
from tests.constants.checks import FLOAT_CONTRACTIONS, assert_same, ops_in
from tests.cuda import test_ranking
from tests.schedules import test_indexed
from tests.schedules.harness import side_by_side
from tests.schedules.layers import of_arrays
from tests.schedules.test_blockwise import QUICK

pytestmark = pytest.mark.xdist_group("cuda")

# These need a whole model. test_run_time.py compares them with a CPU's library.
IN_MODELS = {ops.ATTENTION, ops.APPEND, *CONTROL_OPS}


def foldable(folder):
    """The cases by which tests/constants shows that the evaluator has the bits of a CPU."""
    eight_bit = (
        test_tensorflow.both_graphs(folder, *case.values)[1:]
        for case in test_tensorflow.EIGHT_BIT_CASES
    )
    return [*map(test_evaluator.module_of, test_evaluator.GROUPS), *eight_bit]


def others():
    """The ops that the evaluator leaves to their kernels. NumPy gives their exact results."""
    rng, graph, n = np.random.default_rng(0), GraphBuilder(), dims.variable("n", 2, 50)
    x = graph.input("x", (n,), "float32")
    results = [
        ops.sizes([n, 3 * n + 1], (2,), "float32", [1, 7]),
        ops.arange(2 * n, "int64"),
        padded(x, [n, 1], 1.5),
        call_op(SIZED_SLICE, x, starts=[n - 1], steps=[-2], shape=[n // 2]),
        filter_weights(x, Filter(2, -0.75), n, 1.7, repeat_edges=False),
        ops.block_take(graph.input("ids", (3,), "int64"), QUICK[0].weights(rng)),
    ]
    inputs = [np.float32(rng.random(9) * 8), np.int64([3, 52, 99])]
    return [
        (graph.module({f"y{i}": y for i, y in enumerate(results)}), inputs),
        QUICK[0].build(rng),
        *(each for each in test_indexed.problems() if ops.ALIGN_REGIONS in ops_in(each[0])),
        of_arrays(ops.true_positions, rng.random(70) < 0.4),
        test_ranking.suppress_each(rng, (1, 2, 30), 9, 5, 12),
        test_ranking.suppress(rng, (20, 3), 9, 6, 4.0),
    ]


def evaluated(module, inputs):
    main = module["main"]
    known = dict(zip(main.params, inputs, strict=True))
    for var, call in bindings_of(main):
        if name := op_name(call):
            arrays = [known.get(x, value_of(x)) for x in operands_of(call)]
            known[var] = evaluate_op(name, *arrays, **ops.DEFINITIONS[name].arguments(call))
    return [known.get(y, value_of(y)) for y in results_of(main)]


def test_no_op_is_missed(tmp_path):
    tested = set().union(*(ops_in(module) for module, _ in [*foldable(tmp_path), *others()]))
    assert not ops.DEFINITIONS.keys() - tested - IN_MODELS


@pytest.mark.slow
def test_every_op_has_the_bits_of_a_cpu(run, tmp_path):
    first, rest = foldable(tmp_path), others()
    module, inputs = side_by_side([*first, *rest])
    found = iter(run(module, inputs)[0])
    for module, inputs in first:
        names = {var: op_name(call) for var, call in bindings_of(module["main"])}
        for y, expected in zip(results_of(module["main"]), evaluated(module, inputs), strict=True):
            # The evaluator adds a float matmul's terms in another order; see test_floats.py.
            exact = names.get(y) not in FLOAT_CONTRACTIONS
            assert_same([next(found)], [np.asarray(expected)], exact, names.get(y))
    expected = [y for module, inputs in rest for y in reference.evaluate(module, *inputs)]
    for pair in zip(found, expected, strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
