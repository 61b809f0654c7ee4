"""The emulator's instructions against NumPy and Python's integers."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from qcompile.codegen.cuda import nvrtc
from tests.cuda.conftest import SM
from tests.cuda.handwritten import HandwrittenLaunch, kernel, launch

pytestmark = pytest.mark.xdist_group("cuda")

INTEGERS = [0, 1, -1, 7, -8, 31, 32, 33, 255, 0x1234_5678, -0x7654_3211, 2**31 - 1, -(2**31)]
WIDE = [*INTEGERS, 2**63 - 1, -(2**63), 2**53 + 2**29 + 1]
FLOATS = [0, -0.0, 0.5, -1.5, 2.5, 1 / 3, 1e-7, 1e-40, 2049, 65519, 65520, 3e9, -3e38, np.inf]


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def bytes_of(value, dtype):
    return np.array([value], np.int32).view(dtype).astype(int)


# An opcode, its sources (a, b or literals), and its value. None leaves a result unchecked.
OF_INT32 = [
    ("mul.hi.s32", "a b", lambda a, b: a * b >> 32),
    ("mul.hi.u32", "a b", lambda a, b: (a % 2**32) * (b % 2**32) >> 32),
    ("div.s32", "a b", lambda a, b: quotient(a, b) if b else None),
    ("rem.s32", "a b", lambda a, b: a - quotient(a, b) * b if b else None),
    ("rem.u32", "a b", lambda a, b: (a % 2**32) % (b % 2**32) if b else None),
    ("add.sat.s32", "a b", lambda a, b: min(max(a + b, -(2**31)), 2**31 - 1)),
    ("sad.s32", "a b 3", lambda a, b: abs(a - b) + 3),
    ("min.u32", "a b", lambda a, b: min(a % 2**32, b % 2**32)),
    ("shl.b32", "a b", lambda a, b: a << min(b % 2**32, 32)),
    ("shr.s32", "a b", lambda a, b: a >> b % 2**32),
    ("shr.u32", "a b", lambda a, b: a % 2**32 >> b % 2**32),
    ("shf.l.wrap.b32", "a a b", lambda a, b: (a % 2**32) * (2**32 + 1) << b % 32 >> 32),
    ("shf.r.clamp.b32", "a 5 b", lambda a, b: (5 << 32 | a % 2**32) >> min(b % 2**32, 32)),
    ("popc.b32", "a", lambda a, b: (a % 2**32).bit_count()),
    ("clz.b32", "a", lambda a, b: 32 - (a % 2**32).bit_length()),
    ("bfind.u32", "a", lambda a, b: (a % 2**32).bit_length() - 1),
    ("brev.b32", "a", lambda a, b: int(f"{a % 2**32:032b}"[::-1], 2)),
    ("bfe.s32", "a 4 8", lambda a, b: signed(a >> 4, 8)),
    ("bfe.s32", "a 28 8", lambda a, b: a >> 28),
    ("bfe.u32", "a 28 8", lambda a, b: a >> 28 & 15),
    ("bfi.b32", "a b 8 4", lambda a, b: b & ~0xF00 | (a & 15) << 8),
    ("prmt.b32", "a b 0x8541", lambda a, b: a >> 8 & 255 | (b & 65535) << 8 | -(a >> 7 & 1) << 24),
    ("lop3.b32", "a b 255 0x6A", lambda a, b: a & b ^ 255),
    ("dp4a.s32.s32", "a b 9", lambda a, b: bytes_of(a, "i1") @ bytes_of(b, "i1") + 9),
    ("dp4a.u32.s32", "a b 9", lambda a, b: bytes_of(a, "u1") @ bytes_of(b, "i1") + 9),
    ("dp2a.hi.s32.u32", "a b 9", lambda a, b: bytes_of(a, "i2") @ bytes_of(b, "u1")[2:] + 9),
    ("cvt.s32.s8", "a", lambda a, b: signed(a, 8)),
    ("cvt.sat.u8.s32", "a", lambda a, b: min(max(a, 0), 255)),
]
OF_INT64 = [
    ("mad.lo.s64", "a b -5", lambda a, b: a * b - 5),
    ("mul.hi.s64", "a b", lambda a, b: a * b >> 64),
    ("mul.hi.u64", "a b", lambda a, b: (a % 2**64) * (b % 2**64) >> 64),
    ("div.s64", "a b", lambda a, b: quotient(a, b) if b else None),
    ("max.u64", "a b", lambda a, b: max(a % 2**64, b % 2**64)),
    ("max.s64", "a b", max),
    ("shr.s64", "a 40", lambda a, b: a >> 40),
    ("cvt.s64.s32", "a", lambda a, b: signed(a, 32)),
]


def run_all(stand_in, cases):
    """Each case is a kernel's parameters, its body, its values and the launch's options."""
    source = "".join(kernel(f"k{i}", *case[:2]) for i, case in enumerate(cases))
    launches = [HandwrittenLaunch(f"k{i}", case[2], **case[3]) for i, case in enumerate(cases)]
    return launch(stand_in, nvrtc.compile_image(source, SM).ptx, *launches)


def run_statements(stand_in, c_type, a, b, statements):
    """What each statement leaves in y, for every pair of a and b."""
    body = f"{c_type} a = as[t], b = bs[t], y;" + "".join(
        f"{{ {statement}; }} ys[{i * a.size} + t] = y;" for i, statement in enumerate(statements)
    )
    values = a, b, np.zeros((len(statements), a.size), a.dtype)
    parameters = f"const {c_type} *as, const {c_type} *bs, {c_type} *ys"
    return run_all(stand_in, [(parameters, body, values, {"block": (a.size, 1, 1)})])[0][2]


@pytest.mark.parametrize(
    ("bits", "values", "cases"), [(32, INTEGERS, OF_INT32), (64, WIDE, OF_INT64)], ids=["32", "64"]
)
def test_integers(bits, values, cases, stand_in):
    pairs = list(itertools.product(values, values))
    c_type, r = ("int", "r") if bits == 32 else ("long long", "l")

    def statement(opcode, sources):
        operands = ", ".join({"a": "%1", "b": "%2"}.get(each, each) for each in sources.split())
        return f'asm("{opcode} %0, {operands};" : "={r}"(y) : "{r}"(a), "{r}"(b))'

    statements = [statement(*case[:2]) for case in cases]
    results = run_statements(stand_in, c_type, *np.array(pairs, f"int{bits}").T, statements)
    for (opcode, _, value), row in zip(cases, results.tolist(), strict=True):
        for pair, found in zip(pairs, row, strict=True):
            if (expected := value(*pair)) is not None:
                assert found == signed(int(expected), bits), (opcode, pair)


def test_floats(stand_in):
    a, b = np.array(list(itertools.product([*FLOATS, np.nan], repeat=2)), np.float32).T
    wide_a, wide_b = a.astype(float), b.astype(float)

    def through(kind, rounding):
        narrow = f'asm("cvt.{rounding}.{kind}.f32 %0, %1;" : "=h"(h) : "f"(a));'
        widen = 'asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(h))'
        return f"unsigned short h; {narrow}" + (
            widen if kind == "f16" else "y = __uint_as_float(h << 16)"
        )

    def rounded(exact, dtype, towards):
        """Where the nearest value lies on the wrong side, its neighbour."""
        nearest = exact.astype(dtype)
        wrong = np.abs(nearest) > np.abs(exact) if towards == 0 else nearest < exact
        return np.where(wrong, np.nextafter(nearest, dtype(towards)), nearest)

    with np.errstate(all="ignore"):
        both_zero, numbers = (a == 0) & (b == 0), np.nan_to_num(wide_a)
        cases = {
            "y = a / b": a / b,
            "y = sqrtf(a)": np.sqrt(a),
            "y = __fmaf_rn(a, b, -(a * b))": wide_a * wide_b - a * b,
            "y = __fmul_rz(a, b)": rounded(wide_a * wide_b, np.float32, 0),
            "y = __fmul_ru(a, b)": rounded(wide_a * wide_b, np.float32, np.inf),
            "y = fminf(a, b)": np.where(both_zero, -(-a + -b), np.fmin(a, b)),
            "y = fmaxf(a, b)": np.where(both_zero, a + b, np.fmax(a, b)),
            "y = copysignf(a, b)": np.copysign(a, b),
            "y = rintf(a)": np.rint(a),
            "y = floorf(a)": np.floor(a),
            "y = __saturatef(a)": np.where(a > 0, np.minimum(a, 1), 0),
            "y = (a < b) + 2 * !(a >= b) + 4 * (a != b)": (a < b) + 2 * ~(a >= b) + 4 * (a != b),
            "y = __float2int_rn(a)": np.rint(numbers).clip(-(2**31), 2**31 - 1).astype(int),
            "y = __float2uint_rz(a)": numbers.clip(0, 2**32 - 1).astype(int),
            "y = ((double)a / b + 1e-9) - a / b": (wide_a / wide_b + 1e-9) - a / b,
            "y = __fma_rn(a, b, 0.1)": wide_a * wide_b + 0.1,
            through("f16", "rn"): a.astype(np.float16),
            through("f16", "rz"): rounded(a, np.float16, 0),
            through("bf16", "rn"): a.astype(ml_dtypes.bfloat16),
        }
        results = run_statements(stand_in, "float", a, b, list(cases))
        for (statement, expected), found in zip(cases.items(), results, strict=True):
            expected = expected.astype(np.float32)
            np.testing.assert_array_equal(found, expected, statement)
            assert (np.signbit(found) == np.signbit(expected))[~np.isnan(found)].all(), statement


def test_threads_exchange_values(stand_in):
    t = np.arange(64)
    a = np.random.default_rng(0).integers(-99, 99, 64, np.int32)
    lane, warps = t % 32, a.reshape(2, 32)
    ballots = np.packbits(warps > 0, axis=1, bitorder="little").view(np.int32)
    counter = "__shared__ int s; __syncthreads(); if (!t) s = 0; __syncthreads();"
    cases = {
        "y = __shfl_xor_sync(~0u, a, 5)": a[t ^ 5],
        "y = __shfl_up_sync(~0u, a, 3, 8)": a[np.where(t % 8 < 3, t, t - 3)],
        "y = __shfl_down_sync(~0u, a, 3)": a[np.where(lane < 29, t + 3, t)],
        "y = __shfl_sync(~0u, a, 18, 16)": a[t // 16 * 16 + 2],
        "y = 0; if (t & 1) y = __shfl_xor_sync(0xAAAAAAAA, a, 2)": a[t ^ 2] * (t & 1),
        "y = __ballot_sync(~0u, a > 0)": ballots.repeat(32),
        "y = __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t != 40)": np.where(t < 32, 2, 1),
        "y = __match_any_sync(~0u, t / 8)": (255 << lane // 8 * 8).astype(np.int32),
        "y = __reduce_min_sync(~0u, a)": warps.min(1).repeat(32),
        "y = __syncthreads_count(a > 0)": (a > 0).sum(),
        f"{counter} atomicAdd(&s, a); __syncthreads(); y = s": a.sum(),
        f"{counter} atomicMin(&s, a); __syncthreads(); y = s": a.min(),
        f"{counter} y = __syncthreads_count(atomicCAS(&s, 0, t + 1) == 0)": 1,
        # Lanes leave the loop at different times, and must meet again at the shuffle.
        "for (y = 0; y < 64 && as[y] != a; y++); y = __shfl_xor_sync(~0u, y, 1)": np.argmax(
            a[t ^ 1, None] == a, 1
        ),
        "int own[64]; for (int i = 0; i < 64; i++) own[i] = as[i] * t; y = own[b]": a[::-1] * t,
        "static const int table[] = {4, -9, 16, 25, 7}; y = table[b % 5]": np.array(
            [4, -9, 16, 25, 7]
        )[(63 - t) % 5],
    }
    results = run_statements(stand_in, "int", a, np.int32(63 - t), list(cases))
    for (statement, expected), found in zip(cases.items(), results, strict=True):
        np.testing.assert_array_equal(found, expected, statement)


def test_grids_and_parameters(stand_in):
    record = np.dtype([("small", "i1"), ("large", "i8"), ("list", "i4", 4)], align=True)
    given = np.array([(-3, 2**40, [5, 6, 7, 8])], record)[0]
    body = """extern __shared__ long long staged[];
        t += blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
        staged[t] = given.small * factor + given.large + given.list[t % 4] * t;
        __syncthreads();
        long long block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
        y[block * 42 + t] = staged[41 - t] + block;
        atomicAdd(count, 1);"""
    source = "struct Given { signed char small; long long large; int list[4]; };"
    source += kernel("k", "short factor, Given given, long long *y, int *count", body)
    values = np.int16(-2), given, np.zeros((12, 42), np.int64), np.zeros(1, np.int32)
    each = HandwrittenLaunch("k", values, grid=(2, 3, 2), block=(7, 3, 2), shared_bytes=42 * 8)
    ((y, count),) = launch(stand_in, nvrtc.compile_image(source, SM).ptx, each)
    t = np.arange(42)[::-1]
    np.testing.assert_array_equal(y, 6 + 2**40 + (5 + t % 4) * t + np.arange(12)[:, None])
    assert count == 12 * 42


WMMA = """int l[2], r[2], s[8];
    asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.u8 {%0, %1}, [%2], 32;"
                 : "=r"(l[0]), "=r"(l[1]) : "l"(a));
    asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.u8 {%0, %1}, [%2], 32;"
                 : "=r"(r[0]), "=r"(r[1]) : "l"(b));
    asm volatile("{ .reg .b32 s<8>;"
        "wmma.load.c.sync.aligned.row.m16n16k16.s32 {s0, s1, s2, s3, s4, s5, s6, s7}, [%4];"
        "wmma.mma.sync.aligned.row.col.m16n16k16.s32.u8.u8.s32 {s0, s1, s2, s3, s4, s5, s6, s7},"
        "    {%0, %1}, {%2, %3}, {s0, s1, s2, s3, s4, s5, s6, s7};"
        "wmma.store.d.sync.aligned.col.m16n16k16.s32 [%4], {s0, s1, s2, s3, s4, s5, s6, s7}; }"
        : : "r"(l[0]), "r"(l[1]), "r"(r[0]), "r"(r[1]), "l"(c) : "memory");"""

# The indices are those of the ISA's "Matrix Fragments for mma.m16n8k32".
MMA = """__shared__ __align__(16) int staged[128];
    for (int i = t; i < 128; i += 32) staged[i] = a[i];
    __syncwarp();
    int l[4], s[4], row = (int)__cvta_generic_to_shared(staged + t % 16 * 8 + t / 16 * 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(l[0]), "=r"(l[1]), "=r"(l[2]), "=r"(l[3]) : "r"(row) : "memory");
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        "{%8, %9}, {%10, %10, %10, %10};"
        : "=r"(s[0]), "=r"(s[1]), "=r"(s[2]), "=r"(s[3])
        : "r"(l[0]), "r"(l[1]), "r"(l[2]), "r"(l[3]), "r"(b[t / 4 * 8 + t % 4]),
          "r"(b[t / 4 * 8 + t % 4 + 4]), "r"(1));
    for (int i = 0; i < 4; i++) c[(t / 4 + i / 2 * 8) * 16 + t % 4 * 2 + i % 2] = s[i];"""


def test_tensor_cores(stand_in):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (2, 16, 32), np.int8)
    c = rng.integers(-999, 999, (16, 16), np.int32)
    cases = [("const int *a, const int *b, int *c", body, (a, b, c), {}) for body in (WMMA, MMA)]
    (*_, of_wmma), (*_, of_mma) = run_all(stand_in, cases)
    left, right = (x.view(np.uint8)[:, :16].astype(int) for x in (a, b))
    np.testing.assert_array_equal(of_wmma.T, left @ right.T + c)
    np.testing.assert_array_equal(of_mma[:, :8], a.astype(int) @ b[:8].T + 1)
