"""Gives an unchanged model the library that it got before, from the cache.

Cached kernels spare only LLVM's work, and the passes and schedules take longer than that.
"""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from importlib.metadata import distributions
from pathlib import Path

import tvm

from qcompile import cache
from qcompile.codegen.library import library_files
from qcompile.graph import bindings_of, operands_of, value_of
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
    wanted = cache.is_on() and os.environ.get(VARIABLE) != "off"
    if not wanted or sum(map(_constant_bytes, sources)) > cache.largest_entry():
        return build([])
    # The graphs, since the hash of a model's file leaves out its external data.
    key = cache.key_of(_COMPILER, request, *map(tvm.ir.save_json, sources))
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


def _constant_bytes(module: tvm.IRModule) -> int:
    operands = {x for _, value in bindings_of(module["main"]) for x in operands_of(value)}
    return sum(array.nbytes for array in map(value_of, operands) if array is not None)
