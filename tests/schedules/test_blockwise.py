"""The templates for blockwise weights, on every instruction set."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from tvm import relax

from qcompile import ops
from qcompile.graph import GraphBuilder, constant, dims
from qcompile.ops.block_weights import BlockWeights
from tests.schedules import harness
from tests.tiers import tiered


@dataclass(frozen=True)
class BlockProblem:
    rows: int
    columns: int
    length: int
    bits: int = 4
    block: int = 32
    zeros: bool = False
    quantized: bool = True
    extreme: bool = False  # all operands at the ends of their ranges

    def weights(self, rng):
        """Float sums are exact in any order, since the scales are then powers of two."""
        top, blocks = 2**self.bits, (self.columns, -(-self.length // self.block))
        q = rng.integers(top - 1 if self.extreme else 0, top, (self.columns, self.length), np.uint8)
        zeros = rng.integers(0, top, blocks, np.uint8) if self.zeros else np.uint8(top // 2)
        scales = rng.normal(size=blocks) if self.quantized else 2.0 ** rng.integers(-2, 2, blocks)
        return BlockWeights.of(q, np.float32(scales), np.asarray(zeros), self.bits, self.block)

    def inputs(self, rng):
        shape = self.rows, self.length
        if self.extreme:
            return np.float32(np.broadcast_to(rng.choice([-1, 1], (self.rows, 1)), shape))
        x = rng.normal(size=shape) if self.quantized else rng.integers(-9, 9, shape)
        x[0, : self.block] = 0
        return np.float32(x)

    def build(self, rng):
        builder, x = GraphBuilder(), self.inputs(rng)
        source = builder.input("x", x.shape, "float32")
        y = builder.emit(ops.block_matmul(source, self.weights(rng), self.quantized))
        biased = builder.emit(relax.op.add(y, constant(rng.normal(size=self.columns), "float32")))
        return builder.module({"y": y, "biased": biased}), [x]


QUICK = [BlockProblem(9, 53, 96), BlockProblem(9, 20, 70, 8, 64, zeros=True, extreme=True)]
OTHERS = [
    BlockProblem(17, 32, 512, 4, 256, extreme=True),
    BlockProblem(9, 16, 256, 8, 256, extreme=True),
    BlockProblem(8, 5, 40, 4, 16, zeros=True),
    BlockProblem(9, 16, 48, 8, 24),
    BlockProblem(1, 300, 256),
    BlockProblem(9, 70, 64, 4, 32, zeros=True, quantized=False),
    BlockProblem(10, 17, 21, 8, 21, quantized=False),
]


def _check(problems, target, folder):
    rng = np.random.default_rng(0)
    return harness.check([each.build(rng) for each in problems], harness.runnable(target), folder)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-avx2", "vpmaddubsw+vpaddw.256"),
        ("aarch64-i8mm", "smmla"),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                ("x86-64-avx512vnni", "vpdpbusd.512"),
                ("x86-64-avxvnni", "vpdpbusd.256"),
                ("x86-64-sse4", "pmaddubsw+paddw.128"),
                ("aarch64-dotprod", "sdot"),
                ("aarch64-neon", "smlal.8h"),
                ("armv7", "vmlal.s8"),
            ]
        ),
    ],
)
def test_gives_the_same_bits_on_each_instruction(target, instruction, tmp_path):
    layers = _check(QUICK, target, tmp_path)
    methods = {layer.method for layer in layers if layer.op == "block_matmul"}
    assert {method.removeprefix("portable ") for method in methods} == {instruction}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["x86-64-avx2", "aarch64-dotprod", "aarch64-i8mm"])
def test_other_blocks_and_the_ends_of_the_ranges(target, tmp_path):
    _check(OTHERS, target, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["host", "aarch64-i8mm"])
def test_any_tiling_gives_the_same_bits(target, tmp_path, monkeypatch):
    harness.choose_at_random(np.random.default_rng(1), monkeypatch)
    _check(OTHERS, target, tmp_path)


def _tied_layers(rng, batch, length):
    """A gather, and both kinds of matmul with a residual add, over one table."""
    graph, table = GraphBuilder(), BlockProblem(1, 72, 72, block=24)
    x = graph.emit(ops.block_take(graph.input("ids", (batch, length), "int64"), table.weights(rng)))
    whole = graph.input("whole", (batch, length, 72), "float32")
    outputs = {
        "quantized": relax.op.add(ops.block_matmul(x, table.weights(rng), True), x),
        "float": ops.block_matmul(whole, replace(table, quantized=False).weights(rng)),
    }
    module = graph.module({name: graph.emit(y) for name, y in outputs.items()})
    if not dims.is_static(batch, length):
        return [(module, [])]
    values = np.float32(rng.integers(-9, 9, (batch, length, 72)))
    return [(module, [rng.integers(0, 72, (batch, length)), values])]


@pytest.mark.parametrize(
    "target", tiered(["x86-64-avx512vnni", "aarch64-dotprod"], ["x86-64-avx512vnni"])
)
def test_one_library_takes_any_number_of_rows(target, tmp_path):
    sizes = [(1, 1), (1, 7), (1, 8), (3, 7), (2, 0), (3, 256)]
    ranges = {"batch": (1, 3), "length": (0, 256)}
    harness.check_sizes(_tied_layers, ranges, sizes, harness.runnable(target), tmp_path)


@pytest.mark.slow
def test_blocks_that_are_tiny_or_not_finite(tmp_path):
    """A block too small to scale counts as zeros, and an infinity or a NaN spoils only its row."""
    module, (x,) = BlockProblem(4, 16, 64).build(np.random.default_rng(0))
    x[1] *= np.float32(1e-38)
    x[2, 5], x[3, 40] = np.inf, np.nan
    y = harness.run(module, [x], harness.runnable("host"), tmp_path)[0]["y"]
    assert np.isfinite(y[0]).all()
    assert not y[1].any()
    assert np.isnan(y[2:]).all()
