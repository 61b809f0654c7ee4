"""`compile`: the stages from a model file to a library, in order."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import tvm

from qcompile import ops
from qcompile.codegen import check_profile, write_library
from qcompile.errors import CompileError
from qcompile.frontends import ModelOptions, read_model
from qcompile.graph import Shape
from qcompile.passes.fuse import fuse_groups
from qcompile.passes.lower import Layer, lower_groups
from qcompile.passes.pipeline import optimize
from qcompile.passes.rewrite import Refusal
from qcompile.report import Remark, Report, multiply_adds
from qcompile.targets import Target, find_target

ROUNDINGS = ("fp32", "tflite")

# Work that is balanced for four threads is balanced for one and two as well.
DEFAULT_THREADS = 4


def compile(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str | os.PathLike[str] = "host",
    threads: int | None = None,
    name: str | None = None,
    shapes: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    rounding: str = "fp32",
) -> Report:
    """Compiles the file `model` into the library `output`, with a C header beside it.

    `threads` is the count to optimize for; the library runs at any. `name` is the prefix of the C
    names. `shapes` gives an input one shape, or a list with one for each variant. `inputs` and
    `outputs` cut the graph at those tensors. Raises `CompileError`, and then writes nothing.
    """
    started = time.perf_counter()
    profile, library = find_target(target), Path(output)
    check_profile(profile)
    if rounding not in ROUNDINGS:
        raise CompileError(f"the rounding must be {' or '.join(ROUNDINGS)}, not {rounding!r}")
    if threads is not None and threads < 1:
        raise CompileError(f"threads must be at least 1, not {threads}")
    if library.resolve() == Path(model).resolve():
        raise CompileError(f"{library} is the model itself; give the library another name")
    options = ModelOptions(
        {key: _as_variants(value) for key, value in (shapes or {}).items()},
        _as_names(inputs),
        _as_names(outputs),
        rounding=rounding,
    )

    refusals: list[Refusal] = []
    layers: list[Layer] = []
    graphs = [optimize(graph, refusals) for graph in read_model(model, options)]
    variants = [
        lower(graph, level, threads or DEFAULT_THREADS, layers)
        for level in profile.levels
        for graph in graphs
    ]
    recorded = vars(options) | {"threads": threads}
    sizes = write_library(variants, profile, library, name=name, options=recorded)

    return Report(
        library=str(library),
        header=str(library.with_suffix(".h")),
        target=profile.name,
        levels=tuple(level.name for level in profile.levels),
        integer_multiply_adds=multiply_adds(graphs, ops.CONV2D, ops.MATMUL),
        float_multiply_adds=multiply_adds(graphs, ops.FLOAT_CONV2D, ops.FLOAT_MATMUL),
        float_layers=tuple(dict.fromkeys(Remark(r.tensor, r.reason) for r in refusals)),
        scalar_layers=tuple(dict.fromkeys(Remark(k.tensor, k.scalar) for k in layers if k.scalar)),
        seconds=time.perf_counter() - started,
        **vars(sizes),
    )


def lower(graph: tvm.IRModule, target: Target, threads: int, layers: list[Layer]) -> tvm.IRModule:
    """An optimized graph as calls of scheduled kernels."""
    return lower_groups(target, threads, layers)(fuse_groups(graph))


def _as_variants(given: Sequence[int] | Sequence[Sequence[int]]) -> list[Shape]:
    several = len(given) > 0 and np.ndim(given[0]) > 0
    shapes = cast(Sequence[Sequence[int]], given if several else [given])
    return [tuple(map(int, shape)) for shape in shapes]


def _as_names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
