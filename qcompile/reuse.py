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
    constants = [array for source in sources for array in _constants_of(source["main"])]
    if sum(array.nbytes for array in constants) > cache.largest_entry():
        return build([])
    # The hash of a model's file leaves out its external data. TVM's is too weak for weights.
    structure = str(structural_hash(sources, skip_tensor_content=True))
    key = cache.key_of(_COMPILER, request, structure, *(array.tobytes() for array in constants))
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


def _constants_of(function: relax.Function) -> list[np.ndarray]:
    operands = [x for _, value in bindings_of(function) for x in operands_of(value)]
    arrays = map(value_of, dict.fromkeys([*operands, *results_of(function)]))
    return [array for array in arrays if array is not None]
