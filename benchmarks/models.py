"""The benchmark set, and the arguments by which a benchmark is given models."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

_TOKENS = [f"--shape={name}=1,128" for name in ("input_ids", "attention_mask", "token_type_ids")]

# Each file, with the options that it is compiled with.
BENCHMARK_SET: dict[str, list[str]] = {
    "resnet18_qdq.onnx": [],
    "resnet50_qdq.onnx": [],
    "mobilenetv2-12-int8.onnx": [],
    "amd_retinaface_qdq.onnx": [],
    "minilm_dynamic.onnx": _TOKENS,
    "mobilenet_v2_224_int8.tflite": [],
    "mobilenet_v2_224_uint8.tflite": [],
    "arm_ssd_mobilenet_v3_int8.tflite": [],
    "deeplabv3_mnv2_dm05_uint8.tflite": [],
    "movenet_lightning_int8.tflite": [],
    "mlperf_resnet8_int8.tflite": [],
    "mlperf_vww_int8.tflite": [],
    "mlperf_kws_dscnn_int8.tflite": [],
}


def add_models(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        type=Path,
        help="model files, or folders that together hold the benchmark set",
    )
    parser.add_argument("--target", default="host")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=1,128",
        help="for the models outside the benchmark set",
    )
    parser.add_argument(
        "--libraries",
        type=Path,
        metavar="FOLDER",
        help="keep the libraries here, and use those that are here already",
    )


def model_files(paths: list[Path]) -> list[Path]:
    folders = [path for path in paths if path.is_dir()]
    files = [path for path in paths if path not in folders]
    for name in BENCHMARK_SET if folders else ():
        if found := [folder / name for folder in folders if (folder / name).exists()]:
            files.append(found[0])
        else:
            print(f"{name} is in none of the folders", file=sys.stderr)
    return files


def options_of(model: Path, arguments: argparse.Namespace) -> list[str]:
    return BENCHMARK_SET.get(model.name, [f"--shape={shape}" for shape in arguments.shape])


def compile_once(model: Path, library: Path, options: list[str]) -> None:
    if not library.exists():
        command = [sys.executable, "-m", "qcompile", "compile", model, "-o", library, *options]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def compiled(arguments: argparse.Namespace) -> Iterator[tuple[Path, Path]]:
    """Each model with its library. Another process compiles it, so TVM stays out of this one."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.libraries or Path(scratch)) / Path(arguments.target).stem
        folder.mkdir(parents=True, exist_ok=True)
        for model in model_files(arguments.models):
            library = folder / f"{model.name}.so"
            compile_once(
                model, library, ["--target", arguments.target, *options_of(model, arguments)]
            )
            yield model, library
