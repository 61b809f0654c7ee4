"""The parts of benchmarks.arm that need no ARM Python."""

import shutil
from collections import Counter

import pytest

from benchmarks.arm.cycles import BlockCosts, loop_of
from benchmarks.arm.emulation import CodeBlock, read_counts


def code(*words):
    return b"".join(word.to_bytes(4, "little") for word in words)


SDOT, RET = 0x4E829420, 0xD65F03C0


@pytest.mark.parametrize(
    ("branch", "goes_back"),
    [
        (0x17FFFFFE, True),  # b -8
        (0x54FFFFC1, True),  # b.ne -8
        (0xB5FFFFC0, True),  # cbnz x0, -8
        (0x3607FFC0, True),  # tbz w0, 0, -8
        (0x54000041, False),  # b.ne +8
        (0x97FFFFFE, False),  # bl -8
        (RET, False),
    ],
)
def test_a_backward_branch_closes_a_loop(branch, goes_back):
    assert loop_of(CodeBlock(100, code(SDOT, branch))) == (range(96, 108) if goes_back else None)


def test_counts_are_read_by_call_and_step(tmp_path):
    lines = "8 2 aa", "step 0", "8 1 aa", "step 1", "8 3 aa", "step 0", "end", "4 1 bb", "step -1"
    (tmp_path / "counts").write_text("\n".join([*lines, "end"]))
    assert list(read_counts(tmp_path / "counts")) == [
        {0: {(8, b"\xaa"): 5}, 1: {(8, b"\xaa"): 1}},
        {-1: {(4, b"\xbb"): 1}},
    ]


@pytest.mark.skipif(not shutil.which("llvm-mca-22"), reason="needs llvm-22")
def test_a_loop_of_dot_products_costs_what_the_cores_manual_says():
    """The Neoverse N1 issues two in a cycle. The cold loop is the larger one."""
    hot = CodeBlock(0, code(*[SDOT] * 16, 0x54FFFE01))  # b.ne -64
    cold = CodeBlock(1000, code(*[SDOT] * 32, 0x54FFFC01))  # b.ne -128
    costs = BlockCosts({hot.code: 1000, cold.code: 1}, "neoverse-n1")
    assert costs.total({hot.code: 1000, cold.code: 1}) == 8016
    assert costs.mnemonics({hot.code: 2}) == {"sdot": 32, "b.ne": 2}
    assert costs.largest_hot_loop([Counter({hot: 1000, cold: 1})]) == 68
