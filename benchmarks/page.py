"""Runs the benchmarks, and writes what they print into docs/performance.md.

    python -m benchmarks.page FOLDER...                    # every table
    python -m benchmarks.page FOLDER... --only race startup

The folders together hold the models and the folder `images`. A table stands between `<!-- NAME -->`
and `<!-- end -->`, below the command that made it. The text around it quotes none of its figures.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.models import BENCHMARK_SET

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"

_RESNET18, _RESNET50 = "resnet18_qdq.onnx", "resnet50_qdq.onnx"
_MOBILENET_ONNX, _MOBILENET_TFLITE = "mobilenetv2-12-int8.onnx", "mobilenet_v2_224_int8.tflite"
_CLASSIFIERS = "efficientnet_b0", "mobilenetv3", "convnext_tiny", "resnet18", "resnet50"
_OTHER_CLASSIFIERS = "mobilenetv3_small", "mobilenetv2", "mobilenetv4", "deit_tiny"
_IMAGE_SET = "--images images --cache SCRATCH"


def _float_models(names: tuple[str, ...]) -> str:
    return " ".join(f"{name}_float.onnx" for name in names)


# Each table's benchmark and arguments. The name of a model or of `images` is looked for in the
# folders, and a word in capitals is replaced as `expand` says.
TABLES = {
    "race": "race FOLDER... --against a7d9134 --chart docs/speed.svg",
    "race-avx2": "race FOLDER... --avx2",
    "race-others": "race OTHER_MODEL... --threads 1",
    "published": "published FOLDER...",
    "sizes": "sizes minilm_dynamic.onnx ppocr_rec_qdq.onnx yolo11n_dynamic_qdq.onnx",
    "startup": "startup FOLDER...",
    "language": "language FOLDER...",
    "overhead": "overhead",
    "threads-serial": "threads serial FOLDER...",
    "threads-slowed": "threads slowed FOLDER...",
    "threads-simulated": "threads simulated FOLDER...",
    "levels": f"levels {_RESNET18} {_MOBILENET_ONNX}",
    "roundings": "roundings TFLITE_MODEL...",
    "pixels": (
        f"pixels {_MOBILENET_ONNX} --pixels bgr --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"
        " --threads 1"
    ),
    "scaling": f"scaling {_RESNET18} {_MOBILENET_ONNX}",
    "cliffs": "cliffs",
    "tuning": (
        "tuning hand_landmark_float16.tflite selfie_segmentation.tflite"
        " mobilenet_v1_025_128_uint8.tflite --budget 60"
    ),
    "tuning-caches": f"tuning {_RESNET18} {_MOBILENET_TFLITE} --wrong-caches --budget 40",
    "quantizers": f"quantizers {_float_models(_CLASSIFIERS)} {_IMAGE_SET}",
    "quantizers-others": (
        f"quantizers {_float_models(_OTHER_CLASSIFIERS)} {_IMAGE_SET} --quantizers qcompile"
    ),
    "tensorflow-ops": "tensorflow_ops SCRATCH",
    "trained-graph": "trained_graph SCRATCH",
    "arm": "arm FOLDER...",
    "arm-cores": f"arm {_MOBILENET_TFLITE} --cores pi4 n2",
    "arm-language": "arm FOLDER... --language smollm2 whisper",
    "recompile": f"recompile {_RESNET50}",
    "compile-time": "compile_time",
}

# These take `--libraries`, and so share what they compile.
_SHARING = "arm", "language", "race", "published", "sizes", "startup", "threads", "tuning"


def expand(word: str, folders: list[Path], scratch: Path) -> list[str | Path]:
    models = {
        path.name: path
        for folder in folders
        for path in sorted(folder.iterdir())
        if path.suffix in (".onnx", ".tflite", ".pb")
    }
    match word:
        case "FOLDER...":
            return [*folders]
        case "OTHER_MODEL...":
            return [path for name, path in models.items() if name not in BENCHMARK_SET]
        case "TFLITE_MODEL...":
            return [models[name] for name in BENCHMARK_SET if name.endswith(".tflite")]
        case "SCRATCH":
            return [scratch]
    return [next((folder / word for folder in folders if (folder / word).exists()), word)]


def with_table(page: str, name: str, printed: str) -> str:
    table = f"```sh\npython -m benchmarks.{TABLES[name]}\n```\n\n{printed.strip()}\n"
    start, end = f"<!-- {name} -->\n", "<!-- end -->"
    (old,) = re.findall(f"{start}.*?{end}", page, re.DOTALL)
    return page.replace(old, start + table + end)


def run(name: str, folders: list[Path], scratch: Path) -> subprocess.CompletedProcess[str]:
    benchmark, *words = TABLES[name].split()
    arguments = [each for word in words for each in expand(word, folders, scratch)]
    if benchmark in _SHARING:
        arguments += ["--libraries", scratch]
    command = [sys.executable, "-m", f"benchmarks.{benchmark}", *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=list(TABLES), metavar="TABLE")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the libraries there")
    arguments = parser.parse_args()

    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only:
            result = run(name, arguments.folders, arguments.keep or Path(scratch))
            print(result.stdout)
            if result.returncode:
                failed.append(name)
            if result.stdout:  # a table that shows a missed limit belongs on the page too
                page = with_table(PAGE.read_text(encoding="utf-8"), name, result.stdout)
                PAGE.write_text(page, encoding="utf-8")
    if failed:
        sys.exit(f"these failed or missed a limit, so check their tables: {', '.join(failed)}")


if __name__ == "__main__":
    main()
