"""Builds a library and its header from lowered modules."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import tvm
from tvm import tirx

from qcompile.codegen import cuda
from qcompile.codegen.cpu.kernels import write_kernel
from qcompile.codegen.cpu.probes import probes_for
from qcompile.codegen.link import sources, toolchain
from qcompile.codegen.plan.memory import Block, place_in_a_row
from qcompile.codegen.plan.program import TargetProgram
from qcompile.codegen.plan.stages import BuiltKernel
from qcompile.codegen.plan.steps import Plan, Routine, make_plan
from qcompile.errors import CompileError, internal_errors
from qcompile.layers import encode_layers
from qcompile.reporting.progress import progress
from qcompile.runtime import GPU_INTERFACE_SYMBOL, INTERFACE_SYMBOL
from qcompile.support import seal
from qcompile.support.files import replacing, temporary_folder
from qcompile.targets import Gpu, Profile, Target

MOST_BUILD_THREADS = 16


@dataclass(frozen=True)
class Sizes:
    """A library's sizes. With several levels, memory is the maximum and `kernels` is the total."""

    library_bytes: int
    arena_bytes: int  # of a context with one thread
    packed_bytes: int
    kernels: int


def write_library(
    variants: Sequence[tvm.IRModule],
    target: Profile,
    path: str | os.PathLike[str],
    *,
    name: str | None = None,
    options: Mapping[str, object] | None = None,
    routines: list[Routine] | None = None,
) -> Sizes:
    """Writes the library `path` and the header beside it, or leaves both as they were.

    A `path` that ends in .a gets a static archive, and any other a shared library.
    `variants` has a module for each set of input shapes, for each of the target's levels in turn.
    Its `main` holds only calls of scheduled kernels, and reshapes. `name` is the prefix of the C
    names. `options` is recorded in the library's description. Each variant's steps are appended to
    `routines`.
    """
    path = Path(path)
    prefix = sources.c_prefix(name, path)
    constants: dict[bytes, Block] = {}
    count = len(variants) // len(target.levels)
    programs = [
        TargetProgram(variants[i : i + count], constants) for i in range(0, len(variants), count)
    ]
    header = sources.header(programs[0], target, prefix).encode()
    with _library_files(path) as (library_file, header_file):
        with temporary_folder() as folder:
            constant_bytes = _write_constants(constants, folder / "constants.bin")
            with ThreadPoolExecutor(build_threads()) as pool:
                write_objects = _BACKENDS[type(target.levels[0])]
                plans, objects = write_objects(programs, target, folder, pool, is_archive(path))
            described = sources.description(plans, constant_bytes, target, prefix, options or {})
            (folder / "description.json").write_text(described)
            layers = {plan.target.name: [run.layers for run in plan.runs] for plan in plans}
            (folder / "layers.bin").write_bytes(encode_layers(layers))
            (folder / "model.h").write_bytes(header)
            (folder / "model.c").write_text(sources.tables(plans, target, prefix))
            library = _link(["model.c", *objects], target, prefix, folder, path)
        library_file.write(library)
        header_file.write(header)
    if routines is not None:
        routines += (run for plan in plans for run in plan.runs)
    return Sizes(
        library_bytes=len(library),
        arena_bytes=max(plan.arena_bytes + plan.thread_bytes for plan in plans),
        packed_bytes=max(plan.packed_bytes for plan in plans),
        kernels=sum(len(program.functions) for program in programs),
    )


def is_archive(library: Path) -> bool:
    return library.suffix == ".a"


def _link(
    files: Sequence[str], target: Profile, prefix: str, folder: Path, path: Path
) -> bytes | bytearray:
    """The sealed library or static archive that is to be written to `path`."""
    exports, triple = sources.exported_names(prefix, target), target.platform_triple
    if is_archive(path):
        sealed = ((folder / name).read_bytes() for name in ("constants.bin", "description.json"))
        (folder / "seal.bin").write_bytes(seal.archive_seal(*sealed))
        return toolchain.archive(triple, files, exports, folder, prefix)
    (folder / "seal.bin").write_bytes(seal.blank_seal())
    exports += [INTERFACE_SYMBOL] + [GPU_INTERFACE_SYMBOL] * isinstance(target, Gpu)
    return seal.sealed(toolchain.link(triple, files, exports, folder, path.name))


def header_of(library: Path) -> Path:
    """The path of a library's header. Refuses it if a file is there that qcompile did not write."""
    if not library.name or library.suffix == ".h":
        raise CompileError(f"{library}: a library needs a file name such as model.so")
    header = library.with_suffix(".h")
    try:
        foreign = header.is_file() and not sources.is_generated_header(header.read_bytes())
    except OSError as error:
        raise CompileError(f"cannot write {header}: {error.strerror}") from None
    if foreign:
        raise CompileError(
            f"the library's header would replace {header}, which qcompile did not write; "
            "move that file, or give the library another name"
        )
    return header


@contextmanager
def _library_files(path: Path) -> Iterator[list[BinaryIO]]:
    """A library and its header, which replace any earlier ones once both are written."""
    try:
        with replacing(path, header_of(path)) as files:
            yield files
    except OSError as error:
        raise CompileError(f"cannot write {path}: {error.strerror}") from None


def build_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MOST_BUILD_THREADS)


def _write_objects(
    programs: Sequence[TargetProgram],
    target: Profile,
    folder: Path,
    pool: Executor,
    for_archive: bool,
) -> tuple[list[Plan], list[str]]:
    """Builds the kernels and the runtime side by side; TVM releases the GIL."""
    tvm.target.Target(target.levels[0].llvm)  # LLVM's first use is not thread-safe
    levels = list(zip(target.levels, programs, strict=True))
    jobs = [
        (function, layer, level)
        for level, program in levels
        for function, layer in [
            *zip(program.functions, program.layer_names, strict=True),
            *((probe.function, None) for probe in probes_for(level)),
        ]
    ]
    paths = [folder / f"kernel{i}.o" for i in range(len(jobs))]
    runtime = pool.submit(toolchain.runtime_object, target.platform_triple, (), for_archive)
    built = pool.map(lambda path, job: _write_kernel(path, *job), paths, jobs)
    kernels = iter(list(progress("building", built, total=len(jobs))))
    plans = []
    for level, program in levels:
        plan = make_plan(level, program, list(islice(kernels, len(program.functions))))
        probes = [(next(kernels).launches[0].symbol, p.multiply_adds) for p in probes_for(level)]
        plans.append(replace(plan, probes=tuple(probes)))
    (folder / "runtime.o").write_bytes(runtime.result())
    distinct = {path.read_bytes(): path.name for path in paths}  # a symbol may be linked once
    return plans, ["runtime.o", *distinct.values()]


def _write_kernel(
    path: Path, function: tirx.PrimFunc, layer: str | None, target: Target
) -> BuiltKernel:
    with internal_errors("building", layer):
        return write_kernel(function, target, path)


# By kind of target, the function that builds its objects and returns the plans and files to link.
_BACKENDS = {Target: _write_objects, Gpu: cuda.write_objects}


def _write_constants(constants: Mapping[bytes, Block], path: Path) -> int:
    """Gives each constant its offset, writes them all to `path`, and returns their total size."""
    size = place_in_a_row(constants.values())
    with path.open("wb") as file:
        file.truncate(size)
        for data, block in constants.items():
            file.seek(block.offset)
            file.write(data)
    return size
