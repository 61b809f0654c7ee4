"""The arena's plan, and what is stored in the file and at load."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import qcompile
from qcompile.codegen.plan.memory import Block, aligned, place_by_lifetime, place_in_a_row
from qcompile.graph import constant
from tests.library.lowered import Lowered, ramp, write


def network_lifetimes(random):
    """A chain of layers with scratch, in which some results are read again later."""
    lifetimes = {}
    for time in range(random.integers(3, 120)):
        size = int(2 ** random.uniform(10, 20))
        lifetimes[Block(size)] = time, time + int(random.choice([1, 1, 1, 2, 3, 4, 12]))
        if random.random() < 0.3:
            lifetimes[Block(size // 3)] = time, time
    return lifetimes


def test_the_arena_is_sound_and_tight():
    for seed in range(200):
        lifetimes = network_lifetimes(np.random.default_rng(seed))
        total, peak = place_by_lifetime(lifetimes), 0
        for time in range(140):
            live = [block for block, (first, last) in lifetimes.items() if first <= time <= last]
            spans = sorted((block.offset, block.offset + block.size) for block in live)
            assert all(a[1] <= b[0] for a, b in itertools.pairwise([*spans, (total, total)]))
            peak = max(peak, sum(block.size for block in live))
        assert all(block.offset % 64 == 0 for block in lifetimes)
        assert total <= 1.15 * peak, seed


def test_a_row_aligns_each_block_for_its_elements():
    blocks = [Block(size) for size in (100, 1, 8, 3, 12, 0, 2, 64, 24, 4)]
    total = place_in_a_row(blocks)
    spans = sorted((block.offset, block.offset + block.size) for block in blocks)
    assert all(a[1] <= b[0] for a, b in itertools.pairwise([*spans, (total, total)]))
    for block in blocks:
        widths = [64] if block.size >= 64 else [w for w in (2, 4, 8) if block.size % w == 0]
        assert block.size == 0 or all(block.offset % width == 0 for width in widths)
    assert total <= 64 + aligned(64) + aligned(100)


def test_a_chain_needs_two_buffers_and_one_kernel(tmp_path):
    graph = Lowered()
    y = graph.input("x", (10, 1024), "float32")
    for _ in range(9):
        y = graph.map(lambda a: a + 1, y)
    sizes = write(tmp_path / "m.so", graph.module({"y": y}))
    assert (sizes.arena_bytes, sizes.kernels) == (2 * 10 * 1024 * 4, 1)
    np.testing.assert_array_equal(
        qcompile.load(tmp_path / "m.so")(ramp(10, 1024)), ramp(10, 1024) + 9
    )


RUNTIME_BYTES = 64_000  # the C runtime, the tables and a few kernels
WEIGHTS = np.random.default_rng(0).integers(-128, 128, (512, 1024), np.int8)


def with_packed_weights(rows):
    graph = Lowered()
    x = graph.input("x", (rows, 1024), "int16")
    for _ in range(2):
        wide = graph.map(lambda w: w.astype("int32"), constant(WEIGHTS.copy()))
        packed = graph.map(lambda w: (w * 3).astype("int16"), wide)
        x = graph.map(lambda a, w: a + w, x, packed)
    return graph.module({"y": x})


def test_weights_are_stored_and_packed_once_for_all_variants(tmp_path):
    sizes = write(tmp_path / "m.so", with_packed_weights(2), with_packed_weights(512))
    assert (
        sizes.library_bytes == (tmp_path / "m.so").stat().st_size < WEIGHTS.nbytes + RUNTIME_BYTES
    )
    assert sizes.packed_bytes == 2 * WEIGHTS.size  # and not the int32 form on the way there
    model = qcompile.load(tmp_path / "m.so")
    for rows in (2, 512):
        y = model(np.ones((rows, 1024), np.int16))
        np.testing.assert_array_equal(y, 1 + 6 * WEIGHTS[:rows].astype(np.int16))


def test_scalar_constants_cost_little(tmp_path):
    def add_up(count):
        graph = Lowered()
        y = graph.input("x", (2,), "int32")
        for start in range(0, count, 20):
            y = graph.map(
                lambda *terms: sum(terms[1:], terms[0]),
                y,
                *(constant(start + i, "int32") for i in range(20)),
            )
        return write(tmp_path / "m.so", graph.module({"y": y})).library_bytes

    assert -add_up(20) + add_up(1000) < 1000 * 20
    total = qcompile.load(tmp_path / "m.so")(np.int32([0, 1]))
    assert total.tolist() == [sum(range(1000)), sum(range(1000)) + 1]


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "int64", "float64"])
def test_constants_of_any_type(tmp_path, dtype):
    values = np.array([1, 0, 1]).astype(dtype)
    graph = Lowered()
    x = graph.input("x", (3,), "float32")
    y = graph.map(lambda a, c: a + c.astype("float32"), x, constant(values))
    write(tmp_path / "m.so", graph.module({"y": y, "c": constant(values)}))
    y, c = qcompile.load(tmp_path / "m.so")(ramp(3))
    assert y.tolist() == [1, 1, 3]
    np.testing.assert_array_equal(c, values, strict=True)


def test_the_files_weights_leave_memory_and_come_back_when_read(tmp_path):
    graph, table = Lowered(), np.random.default_rng(0).integers(0, 99, (256, 2**16), np.uint8)
    doubled = graph.map(lambda a: a + a, constant(table))
    x = graph.input("x", table.shape, "uint8")
    y = graph.map(lambda a, b, c: a + b - c, x, doubled, constant(table))
    write(tmp_path / "m.so", graph.module({"y": y}))
    model = qcompile.load(tmp_path / "m.so")
    mappings = Path("/proc/self/smaps").read_text().split(f"{tmp_path}/m.so\n")[1:]
    resident = sum(1024 * int(re.search(r"Rss: +(\d+)", text)[1]) for text in mappings)
    assert 0 < resident < table.nbytes / 2
    np.testing.assert_array_equal(model(np.ones_like(table)), table + 1)
