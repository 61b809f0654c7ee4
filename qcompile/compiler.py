"""`compile`: the stages from a model file to a library, in order."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from numpy.typing import ArrayLike

from qcompile.codegen import check_profile, header_of, write_library
from qcompile.codegen.link.sources import c_prefix
from qcompile.errors import CompileError, InputError, internal_errors, located
from qcompile.frontends import ModelOptions, model_files, model_options, read_model
from qcompile.frontends.common.options import (
    LOOP_LIMIT,
    Shapes,
    Size,
    StatePatterns,
)
from qcompile.graph import signature_of
from qcompile.layers import Layer
from qcompile.lowering.pipeline import lower_variants
from qcompile.passes.analysis.images import image_inputs
from qcompile.passes.analysis.input_stats import InputStats, input_stats_of
from qcompile.passes.caches import keep_caches_in_place
from qcompile.passes.frames import take_frames
from qcompile.passes.pipeline import optimize
from qcompile.passes.rewrite import Refusal
from qcompile.reporting.dump import Dump
from qcompile.reporting.report import (
    RecordUse,
    Remark,
    Report,
    precision_of,
    size_limits_of,
    unfit_branches_of,
)
from qcompile.schedules.core.records import (
    AnyRecord,
    choices_for,
    latest_threads,
    model_key,
    model_record,
    read_records,
)
from qcompile.schedules.core.settings import ModelSettings
from qcompile.support.file_kinds import LIBRARY, expect_replaceable
from qcompile.support.files import expect_unread, fingerprint
from qcompile.support.pixels import FrameFormat
from qcompile.targets import Profile, Target, find_target, profile_files

# Work that is balanced for four threads is balanced for one and two as well.
DEFAULT_THREADS = 4


def compile(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    target: str | os.PathLike[str] = "host",
    platform: str | None = None,
    threads: int | None = None,
    records: str | os.PathLike[str] | None = None,
    name: str | None = None,
    strict: bool = False,
    dump: str | os.PathLike[str] | None = None,
    shapes: Shapes | None = None,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    rounding: str = "fp32",
    fake_quant: str = "tensorflow",
    dequantize: bool = False,
    input_stats: Mapping[str, tuple[float, float]] | None = None,
    states: StatePatterns = (),
    loop_limit: int = LOOP_LIMIT,
    dims: Mapping[str, Size] | None = None,
    consts: Mapping[str, ArrayLike] | None = None,
    dim_limit: int | None = None,
    signature: str | None = None,
    pixels: str | None = None,
    scale: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool = False,
) -> Report:
    """Compiles the file `model` into the library `output`, with a C header beside it.

    An `output` that ends in .a is a static archive. `platform` is "glibc", "musl" or "android".
    `threads` is the count to optimize for; the library runs at any. `name` is the prefix of the C
    names. `shapes` gives an input one shape, or a list with one for each variant. `inputs` and
    `outputs` cut the graph at those tensors. `fake_quant` is "tensorflow" or "tract", whose
    roundings differ. `dequantize` makes the graph float, with fake-quants. `input_stats` gives
    quantized inputs a mean and a standard deviation to check. `records` is a file that `tune`
    wrote, for `threads` or else for its last run's count. `strict` refuses a convolution or
    matmul that stays in float. `dump` is a folder for the graph after each pass, and each kernel's
    schedule and assembly. `states` maps outputs to the inputs that the context feeds them back to.
    A call fails if a loop's condition still holds after `loop_limit` iterations.
    `dims` sets axes by the names that the file gives them. A size there or in `shapes` may be a
    range, within which each call chooses. `consts` turns inputs into constants. `dim_limit` bounds
    a size that the graph computes from values.
    `signature` chooses among those of a TFLite model.
    With `pixels`, which is "rgb", "bgr" or "gray", an image input takes such uint8 frames in NHWC;
    `scale`, `mean`, `std` and `bgr` then say what the model wants, as in `Preprocessing`.
    Raises `CompileError`, and then writes nothing but that dump.
    """
    started = time.perf_counter()
    profile, library = find_target(target, platform), Path(output)
    check_profile(profile)
    if threads is not None and threads < 1:
        raise CompileError(f"threads must be at least 1, not {threads}")
    if strict and dequantize:
        raise CompileError("--strict asks for integers, which --dequantize removes")
    options = model_options(
        shapes,
        inputs,
        outputs,
        rounding,
        fake_quant,
        dequantize,
        states=states,
        dims=dims,
        consts=consts,
        dim_limit=dim_limit,
        loop_limit=loop_limit,
        signature=signature,
    )
    frames = _frame_format(pixels, dequantize, scale=scale, mean=mean, std=std, bgr=bgr)
    source_files = model_files(model)
    read = [*source_files, *profile_files(target), *([Path(records)] if records else [])]
    for path in (library, header_of(library)):
        expect_unread(path, read)
    expect_replaceable(library, LIBRARY)
    known = [] if records is None else read_records(records)
    with located(Path(model)), internal_errors("compiling"):
        sources = read_model(model, options)
        stats = input_stats_of(signature_of(sources[0]), input_stats or {})
        images = image_inputs(sources[0], frames) if frames else []
        sources = [take_frames(frames)(each) for each in sources] if frames else sources
        source = fingerprint(*source_files)
        keys = {level: model_key(source, vars(options), level) for level in profile.levels}
        found = {level: _tuned(known, key, level, threads) for level, key in keys.items()}
        request = _Request(
            source=source,
            options=options,
            stats=stats if dequantize or input_stats else [],
            frames=frames,
            strict=strict,
            profile=profile,
            threads=threads,
            settings=[settings for settings, _ in found.values()],
            whole_model=any(whole for _, whole in found.values()),
            runs=None if records is None else sorted({(r.target, r.threads) for r in known}),
            prefix=c_prefix(name, library),
        )
        report = _build(sources, request, library, Dump(None if dump is None else Path(dump), read))
    names = tuple(image.name for image in images)
    return replace(report, frame_inputs=names, seconds=time.perf_counter() - started)


@dataclass(frozen=True)
class _Request:
    """Everything that a library and its report depend on, besides the graphs."""

    source: dict[str, object]
    options: ModelOptions
    stats: list[InputStats]
    frames: FrameFormat | None
    strict: bool
    profile: Profile
    threads: int | None
    settings: list[ModelSettings]  # for each level
    whole_model: bool  # whether any of those come from a record of this very model
    runs: list[tuple[str, int]] | None  # the targets and thread counts of the records
    prefix: str


def _tuned(
    known: Sequence[AnyRecord], model: str, level: Target, threads: int | None
) -> tuple[ModelSettings, bool]:
    """The model's own settings and True, or else the wins of layers like its own and False."""
    count = threads or latest_threads(known, level.name) or DEFAULT_THREADS
    own = model_record(known, model, count)
    settings = own.settings if own else ModelSettings(layers=choices_for(known, level.name, count))
    # Layers without a tuning record are scheduled for this count, whatever the records' count is.
    return replace(settings, threads=settings.threads or threads or DEFAULT_THREADS), bool(own)


def _build(sources: Sequence[tvm.IRModule], request: _Request, library: Path, dump: Dump) -> Report:
    profile = request.profile
    levels = list(zip(profile.levels, request.settings, strict=True))
    refusals: list[Refusal] = []
    layers: list[Layer] = []
    graphs, variants = [], []
    for number, source in enumerate(sources):
        with dump.passes("graphs", number, source):
            graphs.append(optimize(source, refusals, request.options.dequantize))
    graphs = keep_caches_in_place(graphs)
    precision = precision_of(graphs, refusals)
    if request.strict:
        _refuse_float(precision.float_layers)
    for level, settings in levels:
        around = partial(dump.passes, level.name)
        variants += lower_variants(graphs, level, settings, layers, around)
        dump.kernels(level, variants[-len(graphs) :])
    recorded = vars(request.options) | {"threads": request.threads, "source": request.source}
    used = {layer.workload for layer in layers}
    recorded["schedules"] = {level.name: _as_data(settings, used) for level, settings in levels}
    recorded["input_stats"] = {each.name: [each.mean, each.std] for each in request.stats}
    recorded["pixels"] = request.frames.as_data() if request.frames else None
    sizes = write_library(variants, profile, library, name=request.prefix, options=recorded)
    return Report(
        library=str(library),
        header=str(library.with_suffix(".h")),
        target=profile.name,
        levels=tuple(level.name for level in profile.levels),
        input_stats=tuple(request.stats),
        scalar_layers=tuple(dict.fromkeys(Remark(k.tensor, k.scalar) for k in layers if k.scalar)),
        records=_record_use(request, layers),
        unfit_branches=unfit_branches_of(graphs),
        size_limits=size_limits_of(graphs),
        seconds=0,
        caveat=profile.levels[0].caveat,
        **vars(precision),
        **vars(sizes),
    )


def _frame_format(pixels: str | None, dequantize: bool, **wanted: Any) -> FrameFormat | None:
    try:
        frames = FrameFormat(kind=pixels or "rgb", **wanted)
    except InputError as error:
        raise CompileError(str(error)) from None
    if not pixels and (frames.normalizes or frames.bgr):
        raise CompileError("--scale, --mean, --std and --bgr are for a library with --pixels")
    if pixels and dequantize:
        raise CompileError("--pixels makes an input uint8, and --dequantize makes it float")
    return frames if pixels else None


def _as_data(settings: ModelSettings, workloads: set[str]) -> dict[str, object]:
    data = settings.as_data()
    tuned = {name: own for name, own in data.pop("layers", {}).items() if name in workloads}
    return data | {"tuned": tuned}


def _record_use(request: _Request, layers: Sequence[Layer]) -> RecordUse | None:
    if request.runs is None:
        return None
    used, unfit = (sum(layer.tuned is fitted for layer in layers) for fitted in (True, False))
    return RecordUse(len(layers), used, unfit, tuple(request.runs), request.whole_model)


def _refuse_float(layers: Sequence[Remark]) -> None:
    if layers:
        more = f" ({len(layers) - 1} more; `qcompile inspect` lists them)" if layers[1:] else ""
        raise CompileError(
            f"--strict: a layer stays in float, {layers[0].tensor!r}: {layers[0].reason}{more}"
        )
