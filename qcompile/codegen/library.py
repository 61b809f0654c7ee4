"""Builds a library and its header from lowered modules."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tvm

from qcompile.codegen import sources, toolchain
from qcompile.codegen.kernels import write_kernel
from qcompile.codegen.plan import Plan, make_plan
from qcompile.codegen.program import Program
from qcompile.errors import CompileError
from qcompile.files import replacing
from qcompile.runtime import INTERFACE_SYMBOL
from qcompile.targets import Target

MOST_BUILD_THREADS = 16


@dataclass(frozen=True)
class Sizes:
    library_bytes: int
    arena_bytes: int  # of a context with one thread
    packed_bytes: int
    kernels: int


def write_library(
    variants: Sequence[tvm.IRModule],
    target: Target,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Sizes:
    """Writes the library `path` and the header beside it, or leaves both as they were.

    Each variant's `main` holds only calls of scheduled kernels, and reshapes. `name` is the prefix
    of the C names. `options` is recorded in the library's description.
    """
    path = Path(path)
    if not path.name or path.suffix == ".h":
        raise CompileError(f"{path}: a library needs a file name such as model.so")
    prefix = sources.c_prefix(name, path)
    program = Program(variants)
    header = sources.header(program, target, prefix).encode()
    try:
        with (
            replacing(path, path.with_suffix(".h")) as (library_file, header_file),
            tempfile.TemporaryDirectory(prefix="qcompile-") as folder_name,
        ):
            folder = Path(folder_name)
            plan, objects = _write_objects(program, target, folder)
            _write_constants(program, plan, folder / "constants.bin")
            described = sources.description(program, plan, target, prefix, options or {})
            (folder / "description.json").write_text(described)
            (folder / "model.h").write_bytes(header)
            (folder / "model.c").write_text(sources.tables(program, plan, target, prefix))
            exports = [INTERFACE_SYMBOL, *sources.exported_names(prefix)]
            library = toolchain.link(target.triple, ["model.c", *objects], exports, folder)
            library_file.write(library)
            header_file.write(header)
    except OSError as error:
        raise CompileError(f"cannot write {path}: {error.strerror}") from None
    arena_bytes = plan.arena_bytes + plan.thread_bytes
    return Sizes(len(library), arena_bytes, plan.packed_bytes, len(program.functions))


def _write_objects(program: Program, target: Target, folder: Path) -> tuple[Plan, list[str]]:
    """Builds the kernels and the runtime side by side; TVM releases the GIL."""
    tvm.target.Target(target.llvm)  # LLVM's first use is not thread-safe
    paths = [folder / f"kernel{i}.o" for i in range(len(program.functions))]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(cores or 1, MOST_BUILD_THREADS)) as pool:
        runtime = pool.submit(toolchain.runtime_object, target.triple)
        kernels = list(pool.map(lambda f, p: write_kernel(f, target, p), program.functions, paths))
        (folder / "runtime.o").write_bytes(runtime.result())
    return make_plan(program, kernels), ["runtime.o", *(path.name for path in paths)]


def _write_constants(program: Program, plan: Plan, path: Path) -> None:
    with path.open("wb") as file:
        file.truncate(plan.constant_bytes)
        for data, block in program.constants.items():
            file.seek(block.offset)
            file.write(data)
