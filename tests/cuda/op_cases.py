"""Graphs that together hold every op. Each family makes one library.

They are put together from the other tests' cases. benchmarks/gpu_pack.py takes them to a real GPU.
A family is a function that returns a module, and the list of inputs for each of its calls.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from tvm.relax import op

from qcompile.graph import dims
from tests.constants import test_evaluator, test_tensorflow
from tests.cuda import test_every_op, test_floats, test_ranking
from tests.ops import problems
from tests.schedules import test_attention, test_blockwise, test_generic
from tests.schedules.harness import side_by_side
from tests.schedules.layers import convolution, of_arrays
from tests.schedules.test_run_time_sizes import movements, reductions


def _once(build):
    def family():
        module, inputs = side_by_side(build(np.random.default_rng(0)))
        return module, [inputs]

    return family


def _groups(*names):
    return [test_evaluator.module_of(name) for name in names]


def _integer_layers(rng):
    return [
        convolution(rng, (1, 30, 22), 3, 40, 7, strides=(2, 2)),
        convolution(rng, (2, 9, 11), 48, 72, 1, ending="residual"),
        convolution(rng, (1, 4, 5), 1828, 16, ending="accumulators", extreme=True),
        convolution(rng, (1, 1, 1), 1280, 101, 1),
        convolution(rng, (2, 12, 9), 36, 36, groups=36, ending="both"),
        *(make(rng) for make in problems.CONTRACTIONS + problems.POOLS for _ in range(2)),
    ]


def _elementwise(_):
    return _groups("floats", "float pairs", "int32", "logic", "roundings", "fixed point")


def _movement(_):
    long_row = of_arrays(op.max, test_generic.bytes_(70_001))
    return [*_groups("reductions", "movement"), test_generic.reductions_along_rows(), long_row]


def _indexed(rng):
    top = test_ranking.top(test_ranking.tied(rng, 2, 1300), 150)
    return [*_groups("indexed"), *test_every_op.others(), top]


def _float_layers(rng):
    return [*test_floats.layers(rng), *_groups("layers")]


def _language(rng):
    blocks = *test_blockwise.QUICK, replace(test_blockwise.QUICK[0], rows=1)
    attention = test_attention.ragged(), *test_attention.prompt_and_tokens()
    return [*(each.build(rng) for each in blocks), *attention]


def _eight_bit(_):
    with tempfile.TemporaryDirectory() as folder:
        cases = test_tensorflow.EIGHT_BIT_CASES
        return [test_tensorflow.both_graphs(Path(folder), *case.values)[1:] for case in cases]


def _run_time_sizes():
    def build(*sizes):
        return side_by_side([*movements(None, *sizes), *reductions(None, *sizes)])

    module, _ = build(
        dims.variable("n", 1, 3), dims.variable("h", 1, 80), dims.variable("w", 1, 99)
    )
    return module, [build(*sizes)[1] for sizes in [(2, 33, 65), (1, 1, 1), (3, 2, 99)]]


FAMILIES = {
    "integer layers": _once(_integer_layers),
    "elementwise ops": _once(_elementwise),
    "movement and reductions": _once(_movement),
    "indexed and ranking ops": _once(_indexed),
    "float layers": _once(_float_layers),
    "blockwise weights and attention": _once(_language),
    "TensorFlow's eight-bit ops": _once(_eight_bit),
    "ops with run-time sizes": _run_time_sizes,
}
