"""Each of the emulator's traps fires, and spares the same kernel without the fault."""

import numpy as np
import pytest

from qcompile.codegen.cuda import nvrtc
from tests.cuda.conftest import SM
from tests.cuda.handwritten import HandwrittenLaunch, kernel, launch
from tests.cuda.stand_in import PtxTrap

pytestmark = pytest.mark.xdist_group("cuda")

T = np.arange(64, dtype=np.int32)
SHARED = "__shared__ __align__(32) int s[72]; volatile int *v = s; "
FILLED = SHARED + "v[t] = t; __syncthreads(); "
LOAD_TILE = """int a, b;
    asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.shared.s8 {%0, %1}, [%2], 16;"
                 : "=r"(a), "=r"(b) : "r"((int)__cvta_generic_to_shared(tile)) : "memory");"""

# The message, a kernel whose fault depends on `bad`, and what it leaves in x without the fault.
# 64 threads run it. x starts as 0 to 63, and `fresh` has never been written.
FAULTS = {
    "read_after_write": (
        "race in shared memory with another thread's",
        FILLED + "v[t] = -t; if (!bad) __syncthreads(); x[t] = v[t ^ 32];",
        -(T ^ 32),
    ),
    "write_after_read": (
        "race in shared memory with another thread's read",
        FILLED + "x[t] = v[5]; if (!bad) __syncthreads(); if (t == 0) v[5] = 0;",
        5,
    ),
    "two_writes": (
        "race in shared memory with another thread's write",
        SHARED + "((volatile char *)v)[bad ? t / 2 : t] = 1;",
        T,
    ),
    "within_a_warp": (
        "race in shared memory with another thread's write",
        SHARED + "v[t] = t; if (!bad) __syncwarp(); x[t] = v[t ^ 1];",
        T ^ 1,
    ),
    "beyond_a_warp": (
        "race in shared memory with another thread's",
        FILLED + "v[t] = -t; __syncwarp(); x[t] = v[t ^ (bad ? 32 : 16)];",
        -(T ^ 16),
    ),
    "beyond_a_mask": (
        "race in shared memory with another thread's write",
        SHARED + "v[t] = t; __syncwarp(0xFFFFu << (t & 16)); x[t] = v[t ^ (bad ? 16 : 8)];",
        T ^ 8,
    ),
    "read_among_atomics": (
        "race in shared memory with another thread's atomic",
        FILLED + "atomicAdd(s, 1); if (!bad) __syncthreads(); x[t] = v[0];",
        64,
    ),
    "unwritten_shared": ("unwritten shared memory", FILLED + "x[t] = v[t + bad];", T),
    "unwritten_global": (
        "unwritten global memory",
        "if (t >= bad) fresh[t] = 7; __syncthreads(); x[t] = fresh[63 - t];",
        7,
    ),
    "misaligned_shared": (
        "misaligned access of 8 bytes",
        FILLED + "x[t] = *(volatile long long *)(v + 2 + bad) >> 32;",
        3,
    ),
    "misaligned_global": (
        "misaligned access of 16 bytes",
        "if (t == 0) *(int4 *)(fresh + bad) = make_int4(1, 2, 3, 4);",
        T,
    ),
    "misaligned_tile": (
        "misaligned tile",
        FILLED + "int *tile = s + 4 * bad;" + LOAD_TILE,
        T,
    ),
    "past_global": ("global access out of bounds", "fresh[t + bad] = 0;", T),
    "before_global": ("global access out of bounds", "fresh[t - bad] = 0;", T),
    "past_shared": ("shared access out of bounds", SHARED + "v[t + 8 + bad] = 0;", T),
    "past_local": (
        "local access out of bounds",
        "volatile int own[64]; own[t + bad] = 3; x[t] = own[t];",
        3,
    ),
    "skipped_barrier": (
        "mismatched barriers: a thread has exited",
        "if (t >= bad) __syncthreads();",
        T,
    ),
    "different_barriers": (
        "mismatched barriers: others wait at line",
        "if (t < 32 * bad) x[t] = __syncthreads_count(1); else __syncthreads();",
        T,
    ),
    "absent_lane": (
        "mismatched warp synchronization",
        "if (t % 32 < 16) x[t] = __shfl_xor_sync(0xFFFF | bad << 16, t, 1); __syncthreads();",
        np.where(T % 32 < 16, T ^ 1, T),
    ),
    "outside_its_mask": ("not in its own mask", "__syncwarp(~bad);", T),
    "tile_without_a_lane": (
        "mismatched warp synchronization",
        FILLED + "int *tile = s; if (t >= bad) {" + LOAD_TILE + "}",
        T,
    ),
}


@pytest.fixture(scope="module")
def ptx():
    kernels = [kernel(name, "int *x, int *fresh, int bad", FAULTS[name][1]) for name in FAULTS]
    return nvrtc.compile_image("".join(kernels), SM).ptx


def with_fault(name, bad):
    return HandwrittenLaunch(name, (T, T, np.int32(bad)), block=(64, 1, 1), unwritten=(1,))


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_trapped(name, stand_in, ptx):
    with pytest.raises(PtxTrap, match=rf"{FAULTS[name][0]}.* at line \d+, in thread .* of {name}"):
        launch(stand_in, ptx, with_fault(name, 1))


def test_the_same_kernels_pass_without_their_faults(stand_in, ptx):
    results = launch(stand_in, ptx, *(with_fault(name, 0) for name in FAULTS))
    for (name, (_, _, expected)), (x, _) in zip(FAULTS.items(), results, strict=True):
        np.testing.assert_array_equal(x, expected, name)


@pytest.mark.parametrize("opcode", ["frobnicate.b32", "ex2.approx.f32", "mul.f32"])
def test_an_instruction_that_is_unknown_or_inexact_is_refused(opcode, stand_in):
    ptx = f".entry k() {{\n.reg .b32 %r<1>;\n{opcode} %r0, %r0, %r0;\n}}"
    with pytest.raises(PtxTrap, match=f"unknown instruction `{opcode}` at line 3"):
        launch(stand_in, ptx.encode())


def test_bank_conflicts_are_counted(stand_in):
    # A type, the index of lane t in it, and the phases and conflicts of that store or load.
    loads = [
        ("int", "t", 1, 0),
        ("int", "0", 1, 0),
        ("int", "2 * t", 1, 1),
        ("int", "32 * t", 1, 31),
        ("int", "33 * t", 1, 0),
        ("int", "32 * (t / 8)", 1, 3),
        ("char", "t", 1, 0),
        ("char", "8 * t", 1, 1),
        ("long long", "t", 2, 0),
        ("long long", "2 * t", 2, 2),
        ("int4", "t", 4, 0),
        ("int4", "8 * t", 4, 28),
        ("int4", "9 * t", 4, 0),
    ]
    # A tile's 16 rows of 16 bytes take two phases. Their stride in bytes, and the conflicts.
    tiles = [(16, 0), (32, 2), (48, 0), (64, 6), (128, 14)]
    bodies = [f"*({kind} *)x = (({kind} *)s)[{index}];" for kind, index, *_ in loads]
    bodies += ["int *tile = s;" + LOAD_TILE.replace("16;", f"{stride};") for stride, _ in tiles]
    fill = "__shared__ __align__(32) int s[1152]; for (int i = t; i < 1152; i += 32) s[i] = x[0];"
    source = "".join(
        kernel(f"k{i}", "int *x", f"{fill} __syncthreads(); {body}")
        for i, body in enumerate(bodies)
    )
    launches = [HandwrittenLaunch(f"k{i}", (T,)) for i in range(len(bodies))]
    launch(stand_in, nvrtc.compile_image(source, SM).ptx, *launches)
    found = [(each.phases - 1152 // 32, each.bank_conflicts) for each in stand_in.launches]
    assert found == [load[2:] for load in loads] + [(2, conflicts) for _, conflicts in tiles]
