"""Compiles the corpus and the modern models for GPUs, and checks that no kernel spills.

    python -m benchmarks.gpu_builds FOLDER... [--results FILE]

It takes every model file in the folders and their subfolders, and needs no GPU. Bytes and registers
are as ptxas reports them, and seconds are CPU time. The exit status is 1 if a model does not
compile, or spills.
"""

import argparse
import contextlib
import io
import json
import re
import resource
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks import language, published, sizes
from benchmarks.models import BENCHMARK_SET
from benchmarks.tables import print_row, print_titles
from qcompile import cli
from qcompile.codegen.cuda import nvrtc
from qcompile.layers import read_layers

TARGETS = ["cuda-sm90", "jetson-orin"]
SUFFIXES = ".onnx", ".tflite", ".pb"
FIGURES = "Kernels", "Spilled bytes", "Stack bytes", "Most registers", "Slow layers", "Seconds"

_OPTIONS = {
    **BENCHMARK_SET,
    **{name: model.flags.split() for name, model in published.MODELS.items()},
    "whisper_encoder_int8.onnx": language.ENCODER_OPTIONS,
    "whisper_decoder_int8.onnx": language.DECODER_OPTIONS,
}


def options_of(model: Path) -> list[str]:
    if (model.parent / "genai_config.json").exists():
        return language.options_for(language.decoder_shape(model.parent)["head_size"])
    if sweep := sizes.SWEEPS.get(model.stem.replace("_float", "_qdq")):
        return [f"--shape=*={sweep.shape.format(*sweep.ranges)}"]
    return _OPTIONS.get(model.name, [])


def name_of(model: Path) -> str:
    return model.parent.name if model.stem == "model" else model.stem


def cpu_seconds() -> float:
    processes = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return sum(sum(resource.getrusage(each)[:2]) for each in processes)


def build(model: Path, target: str) -> dict[str, int] | None:
    """The model's `FIGURES`, or None once the compiler has printed its error."""
    logs, compile_image, start = [], nvrtc.compile_image, cpu_seconds()

    def logged(source: str, capability: int) -> nvrtc.Image:
        image = compile_image(source, capability)
        logs.append(image.log)
        return image

    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(nvrtc, "compile_image", logged),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        library = f"{folder}/model.so"
        words = ["compile", str(model), "-o", library, "--target", target, *options_of(model)]
        if (status := cli.main(words)) == 130:
            raise KeyboardInterrupt
        if status:
            return None
        (variants,) = read_layers(library).values()

    def numbers(unit: str) -> list[int]:
        return [int(number) for number in re.findall(rf"(\d+) {unit}", "".join(logs))]

    figures = (
        len(numbers("registers")),
        sum(numbers("bytes spill stores")),
        sum(numbers("bytes stack frame")),
        max(numbers("registers"), default=0),
        len({layer.tensor for layers in variants for layer in layers if layer.scalar}),
        round(cpu_seconds() - start),
    )
    return dict(zip(FIGURES, figures, strict=True))


def models_in(path: Path) -> list[Path]:
    found = sorted(path.rglob("*")) if path.is_dir() else [path]
    return [each for each in found if each.suffix in SUFFIXES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="+", type=Path, help="model files, or folders of them")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument(
        "--results",
        type=Path,
        metavar="FILE",
        help="add each build's figures to this file, and skip the builds that it has already",
    )
    arguments = parser.parse_args()
    if not (models := [model for path in arguments.paths for model in models_in(path)]):
        sys.exit("the folders hold no model")
    kept = {}
    if arguments.results and arguments.results.exists():
        rows = map(json.loads, arguments.results.read_text().splitlines())
        kept = {(model, target): figures for model, target, figures in rows}

    print_titles("Model", "Target", *FIGURES)
    holds = True
    for model in models:
        for target in arguments.targets:
            key = str(model.resolve()), target
            figures = kept.get(key) or build(model, target)
            if figures and arguments.results and key not in kept:
                with arguments.results.open("a") as file:
                    print(json.dumps([*key, figures]), file=file)
            print_row(name_of(model), target, *(figures.values() if figures else ["FAILED"]))
            holds &= figures is not None and not figures["Spilled bytes"]
    sys.exit(not holds)


if __name__ == "__main__":
    main()
