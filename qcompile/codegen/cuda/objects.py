"""Writes what a GPU library links: its device code, a table of that, and the runtime."""

from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

from tvm import tirx

from qcompile.codegen.cuda import nvrtc
from qcompile.codegen.cuda.kernels import Source, split_kernels
from qcompile.codegen.link import toolchain
from qcompile.codegen.link.c_text import braces, counted
from qcompile.codegen.link.sources import C_FOLDER, fill
from qcompile.codegen.plan.program import TargetProgram
from qcompile.codegen.plan.steps import Plan, make_plan
from qcompile.errors import internal_errors
from qcompile.reporting.progress import progress
from qcompile.targets import Gpu, Profile

RUNTIME = (
    *(f"core/{name}.c" for name in ("arguments", "carried", "routines", "seal", "sizes")),
    *(f"os/{name}.c" for name in ("memory", "shared_library")),
    *(f"cuda/{source.name}" for source in sorted((C_FOLDER / "cuda").glob("*.c"))),
)
HEADERS = "cuda/arithmetic.h", "cuda/tensor_cores.h"

# Small images let several cores compile at once, and large ones amortize NVRTC's start-up.
KERNELS_PER_IMAGE = 24


def write_objects(
    programs: Sequence[TargetProgram],
    target: Profile,
    folder: Path,
    pool: Executor,
    for_archive: bool,
) -> tuple[list[Plan], list[str]]:
    assert isinstance(target, Gpu)
    (program,) = programs
    nvrtc.library()  # its first use is not thread-safe
    runtime = pool.submit(toolchain.runtime_object, target.triple, RUNTIME, for_archive)
    split = []
    for i, function in enumerate(program.functions):
        with internal_errors("building", program.layer_names[i]):
            split.append(split_kernels(function, f"kernel{i}"))
    sources, index_of = _distinct([source for own, _ in split for source in own])
    texts = [
        _translation_unit(sources[first : first + KERNELS_PER_IMAGE])
        for first in range(0, len(sources), KERNELS_PER_IMAGE)
    ]
    files: dict[str, bytes] = {}
    images = pool.map(nvrtc.compile_image, texts, [target.sm] * len(texts))
    for i, image in enumerate(progress("building", images, total=len(texts))):
        files |= {f"qc_cubin{i}": image.cubin, f"qc_ptx{i}": image.ptx}
    for name, data in (files | {"runtime.o": runtime.result()}).items():
        (folder / name).write_bytes(data)

    entries = [
        braces(f'"{source.symbol}"', i // KERNELS_PER_IMAGE, source.threads, source.sizes)
        for i, source in enumerate(sources)
    ]
    table = fill(
        "cuda/kernels.c.in",
        files="\n".join(f'EMBED({name}, "{name}")' for name in files),
        stages="\n".join(f"STAGE({symbol}, {i})" for symbol, i in index_of.items()),
        capability=target.sm,
        constant_bytes=(folder / "constants.bin").stat().st_size,
        images=counted("qc_image", [f"{{qc_cubin{i}, qc_ptx{i}}}" for i in range(len(texts))]),
        kernels=counted("qc_kernel", entries),
    )
    (folder / "kernels.c").write_text(table)
    plan = make_plan(target, program, [kernel for _, kernel in split])
    return [plan], ["runtime.o", "kernels.c"]


def kernel_listings(function: tirx.PrimFunc, target: Gpu) -> tuple[str, str]:
    """A function's CUDA source and PTX, for people to read."""
    sources, _ = split_kernels(function, "kernel")
    image = nvrtc.compile_image(_translation_unit(sources), target.sm)
    return "".join(source.text for source in sources), image.ptx.decode()


def _distinct(sources: Sequence[Source]) -> tuple[list[Source], dict[str, int]]:
    """The kernels that differ in more than their names, and each symbol's index among those."""
    kept: dict[str, tuple[int, Source]] = {}
    index_of = {}
    for source in sources:
        nameless = source.text.replace(source.symbol, "", 1)
        index_of[source.symbol], _ = kept.setdefault(nameless, (len(kept), source))
    return [source for _, source in kept.values()], index_of


def _translation_unit(sources: Sequence[Source]) -> str:
    prelude = "".join((C_FOLDER / header).read_text(encoding="utf-8") for header in HEADERS)
    return prelude + "".join(source.text for source in sources)
