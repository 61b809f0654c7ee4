"""Gives an unchanged model the library that it got before, from the cache.

Cached kernels spare only LLVM's work, and the passes and schedules take longer than that.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib.metadata import distributions
from pathlib import Path

import numpy as np
import tvm
from tvm import relax
from tvm_ffi import structural_hash

from qcompile import cache
from qcompile.codegen.library import library_files
from qcompile.graph import bindings_of, operands_of, results_of, value_of
from qcompile.report import Report

VARIABLE = "QCOMPILE_CACHE_LIBRARIES"

_TOOLS = "apache-tvm", "apache-tvm-ffi", "numpy", "nvidia-cuda-nvrtc-cu12", "ziglang"
_COMPILER = cache.key_of(
    cache.package_key(), *(tool.version for name in _TOOLS for tool in distributions(name=name))
)


def reuse_or_build(
    sources: Sequence[tvm.IRModule],
    request: str,
    library: Path,
    build: Callable[[list[bytes]], Report],
) -> Report:
    """Writes `library` and its header as `build` does, which appends their contents to its list.

    `request` stands for all that they and the report depend on, besides the graphs.
    """
    if not cache.is_on() or os.environ.get(VARIABLE) == "off":
        return build([])
    graphs = [source["main"] for source in sources]
    uses = [_constant_uses(graph) for graph in graphs]
    if sum(map(_constant_bytes, uses)) > cache.largest_entry():
        return build([])
    # The graphs, since the hash of a model's file leaves out its external data.
    key = cache.key_of(_COMPILER, request, *map(_graph_key, graphs, uses))
    if (entry := cache.find(key)) is not None:
        return _restore(entry, library)
    contents: list[bytes] = []
    report = build(contents)
    cache.keep(key, b"".join([json.dumps(asdict(report)).encode(), b"\n", *contents]))
    return report


def _restore(entry: bytes, library: Path) -> Report:
    head, _, contents = entry.partition(b"\n")
    report = Report.from_dict(json.loads(head))
    with library_files(library) as (library_file, header_file):
        library_file.write(contents[: report.library_bytes])
        header_file.write(contents[report.library_bytes :])
    return replace(report, library=str(library), header=str(library.with_suffix(".h")))


def _graph_key(graph: relax.Function, uses: Sequence[relax.Expr]) -> str:
    """TVM's structural hash leaves out names, and is too weak for weights."""
    names = [var.name for var, _ in bindings_of(graph)]
    digests = {each: cache.key_of(np.asarray(value_of(each)).tobytes()) for each in set(uses)}
    structure = structural_hash(graph, skip_tensor_content=True)
    return cache.key_of(repr((structure, names, [digests[constant] for constant in uses])))


def _constant_bytes(uses: Sequence[relax.Expr]) -> int:
    return sum(np.asarray(value_of(constant)).nbytes for constant in set(uses))


def _constant_uses(graph: relax.Function) -> list[relax.Expr]:
    operands = (x for _, value in bindings_of(graph) for x in operands_of(value))
    return [x for x in (*operands, *results_of(graph)) if value_of(x) is not None]
