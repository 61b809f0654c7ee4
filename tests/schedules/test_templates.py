import re
from functools import partial

import numpy as np
import pytest
import tvm
from tvm import relax, tirx

from qcompile.codegen.cpu.kernels import build_kernel, write_kernel
from qcompile.graph import constant
from qcompile.graph.interpreter import map_elements
from qcompile.lowering.pipeline import lower
from qcompile.schedules.cpu.lowering import lowering
from qcompile.schedules.tir.accesses import variables_in
from qcompile.schedules.tir.guards import nodes_of
from qcompile.schedules.tir.strips import substitute
from qcompile.targets import find_target
from tests.schedules.harness import TARGETS, check, runnable
from tests.schedules.layers import convolution, of_arrays
from tests.tiers import tiered


@pytest.mark.parametrize("threads", tiered([1, 6], [6]))
@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx2", "aarch64-dotprod"]))
def test_layers_with_bands_and_blocks(target, threads, tmp_path):
    rng = np.random.default_rng(threads)
    problems = [
        convolution(rng, (1, 46, 38), 3, 40, 7, strides=(2, 2)),
        convolution(rng, (2, 20, 21), 48, 144, 1, ending="residual"),
        convolution(rng, (1, 7, 7), 160, 255, 1, ending="both"),
        convolution(rng, (1, 22, 23), 64, 96, 1, strides=(2, 2)),
        convolution(rng, (2, 30, 19), 144, 144, groups=144, ending="both"),
        convolution(rng, (2, 9, 23), 3, 2, 5, strides=(1, 2), ending="both"),
        convolution(rng, (1, 20, 30), 24, 24, 19, groups=24),
    ]
    check(problems, runnable(target), tmp_path, threads)


@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx512vnni"]))
def test_few_channels_in_whole_and_partial_tiles(target, tmp_path):
    """Weights that do not fit int8 once centered have their windows summed by a spare channel."""
    rng = np.random.default_rng(0)
    problems = [
        convolution(rng, (1, 7, 11), 3, 16, 3, strides=(2, 2), w_zero=9),
        convolution(rng, (1, 5, 9), 18, 12, 1, ending="residual", w_zero=-100),
        convolution(rng, (1, 6, 7), 8, 48, 1, ending="both", w_zero=127),
        convolution(rng, (1, 4, 5), 12, 10, 2, groups=2, w_zero=3),
        convolution(rng, (1, 3, 13), 16, 24, 1, ending="both"),
        convolution(rng, (1, 1, 37), 8, 1, 1),
    ]
    check(problems, runnable(target), tmp_path)


def test_the_tiles_of_a_block_prefetch_all_of_the_next(tmp_path):
    problem = convolution(np.random.default_rng(0), (1, 3, 5), 256, 512, 1)
    target = runnable("x86-64-avx2")
    check([problem], target, tmp_path)
    functions = lower(problem[0], target, 4, []).functions_items()
    (kernel,) = (f for name, f in functions if name.name_hint.startswith("contraction"))
    module = tvm.IRModule({"main": kernel.with_attr("target", tvm.target.Target(target.llvm))})
    body = lowering(target)(module)["main"].body
    hints = [each.value for each in nodes_of(tirx.Evaluate, body) if "prefetch" in str(each)]
    ranges = {loop.loop_var: range(int(loop.extent)) for loop in nodes_of(tirx.For, body)}
    lines = set()
    for address in (hint.args[1].args[0] for hint in hints):
        if str(address.source.dtype) != "int32":  # the weights' words
            continue
        words, used = int(address.source.shape[0]), list(variables_in(address.indices[0]))
        grids = np.meshgrid(*(np.int32(ranges[var]) for var in used))
        place = partial(substituted, address.indices[0], used)
        lines.update((map_elements(place, grids, {}) // 16).ravel().tolist())
    first = min(lines)
    assert 0 < first <= words // 16 // 2  # nothing fetches the first block
    assert lines >= set(range(first, words // 16))


def substituted(expression, variables, *values):
    for var, value in zip(variables, values, strict=True):
        expression = substitute(expression, var, value)
    return expression


def test_threads_share_one_row_of_a_prime_width(tmp_path):
    problem = convolution(np.random.default_rng(0), (1, 1, 1), 1000, 1009, 1)
    target = runnable("host")
    check([problem], target, tmp_path)
    functions = lower(problem[0], target, 2, []).functions_items()
    (kernel,) = (f for name, f in functions if name.name_hint.startswith("contraction"))
    assert (
        max(launch.extent for launch in write_kernel(kernel, target, tmp_path / "k.o").launches) > 3
    )


@pytest.mark.parametrize("target", tiered(TARGETS, ["x86-64-avx2", "aarch64-neon"]))
def test_float_layers(target, tmp_path):
    """Small whole numbers, whose sums are exact in any order and with or without FMA."""
    rng = np.random.default_rng(0)

    def numbers(*shape):
        return rng.integers(-9, 10, shape).astype(np.float32)

    def conv(inputs, outputs, groups, **geometry):
        w = constant(numbers(outputs, 3, 2, inputs // groups))
        layouts = {"data_layout": "NHWC", "kernel_layout": "OHWI", "groups": groups}
        return of_arrays(
            lambda x: relax.op.nn.conv2d(x, w, **layouts, **geometry), numbers(2, 11, 13, inputs)
        )

    problems = [
        conv(5, 33, 1, padding=(1, 0, 2, 1)),
        conv(6, 10, 2, strides=(2, 1), dilation=(1, 2)),
        conv(22, 22, 22, padding=(1, 1, 1, 1), strides=(2, 2)),
        of_arrays(relax.op.matmul, numbers(3, 1, 17, 9), numbers(2, 9, 21)),
        of_arrays(relax.op.matmul, numbers(4, 0), numbers(0, 5)),
    ]
    check(problems, runnable(target), tmp_path)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("x86-64-avx2", r"\tvpmaddwd\t.*ymm"),
        ("x86-64-avxvnni", r"\{vex\}\s+vpdpbusd\t.*ymm"),
        ("x86-64-avx512vnni", r"\tvpdpbusd\t.*zmm"),
    ],
)
def test_real_builds_use_the_instruction(target, instruction):
    profile, rng = find_target(target), np.random.default_rng(0)
    for window, groups in (2, 1), (1, 1), (3, 64):
        module, _ = convolution(rng, (1, 12, 12), 64, 64, window, groups=groups)
        functions = lower(module, profile, 1, []).functions_items()
        (kernel,) = (f for name, f in functions if not name.name_hint.startswith(("pack", "main")))
        assembly = build_kernel(kernel, profile).inspect_source("asm")
        assert len(re.findall(instruction, assembly)) >= 10
        assert "maddubsw" not in assembly
        assert "vfmadd" not in assembly
