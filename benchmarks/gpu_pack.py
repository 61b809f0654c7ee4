"""Packs all that a first run on a GPU should answer into one folder.

python -m benchmarks.gpu_pack FOLDER... --target cuda-sm90 -o build/gpu
python build/gpu/check.py    # on the GPU's machine
"""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks import gpu_jobs
from benchmarks.gpu_jobs import Job
from benchmarks.models import BENCHMARK_SET, model_files
from qcompile import runtime
from tests.control import onnx_cases
from tests.cuda import test_run_time
from tests.cuda.op_cases import FAMILIES
from tests.frontends import test_open_indexed_ops
from tests.frontends.checks import imported
from tests.frontends.open_sizes import feeds_at
from tests.library import test_caches

HERE = Path(__file__).parent
MOST_BYTES = 59_000_000  # of the archives, which leaves room for the scripts and the results
# The models that matter most, with torchvision's names for their architectures.
LEADING = {"resnet50_qdq.onnx": "resnet50", "mobilenetv2-12-int8.onnx": "mobilenet_v2"}


class GpuPack:
    """A folder of archives, and the list of the jobs that use them."""

    def __init__(self, folder: Path, target: str, most_bytes: int = MOST_BYTES) -> None:
        self.folder, self.target, self.room = folder, target, most_bytes
        self.jobs: list[Job] = []
        self.left_out: list[str] = []
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise SystemExit(f"{folder} is not empty")
        for script in runtime.__file__, HERE / "gpu_worker.py", HERE / "gpu_peers.py":
            shutil.copy(script, folder)
        shutil.copy(HERE / "gpu_check.py", folder / "check.py")

    def add(self, name: str, build: Callable[..., list[Job]], *arguments: Any) -> None:
        """Keeps the jobs that `build` makes, if their files fit."""
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            jobs = build(Path(scratch), *arguments)
            archive = Path(shutil.make_archive(f"{self.folder}/{len(self.jobs)}", "zip", scratch))
        size = archive.stat().st_size
        if size > self.room:
            archive.unlink()
            return self.leave_out(name)
        self.room -= size
        for job in jobs:
            label = ", ".join([name, *(job[key] for key in ("peer", "arrays") if key in job)])
            self.jobs.append({"name": label, "archive": archive.name} | job)
        print(f"{name}: {size / 1e6:.2f} MB, {time.perf_counter() - start:.0f} s", file=sys.stderr)
        self._write_list()

    def leave_out(self, name: str) -> None:
        print(f"{name} does not fit", file=sys.stderr)
        self.left_out.append(name)
        self._write_list()

    def _write_list(self) -> None:
        jobs = sorted(self.jobs, key=_rank)
        listing = {"target": self.target, "jobs": jobs, "left_out": self.left_out}
        (self.folder / "jobs.json").write_text(json.dumps(listing))


def _rank(job: Job) -> int:
    """Bits come first, then the leading models' peers, the candidates, and the other peers."""
    if job["kind"] == "peer":
        return 4 if job["model"] not in LEADING else 2 if job["peer"] == "TensorRT" else 1
    return 3 if job["kind"] == "candidates" else 0


def sequences() -> Iterator[tuple[str, onnx.ModelProto, list[Any], dict[str, Any]]]:
    """Small models of the tests, each with its calls and its options."""
    network, ranges = test_open_indexed_ops.network(), test_open_indexed_ops.RANGES
    module = imported(network, dims=ranges)
    calls = [feeds_at(module, {"n": n, "t": t}) for n, t in [(1, 8), (3, 29), (2, 12), (3, 29)]]
    yield "a model with run-time shapes", network, calls, {"dims": ranges}

    model = onnx_cases.model_of([*onnx_cases.CONTROL, onnx_cases.quantized_lstm], steps="steps")
    calls = [onnx_cases.feeds(call, steps) for call, steps in enumerate([5, 1, 9, 2, 5, 5])]
    yield "branches and loops", model, calls, {"dims": {"steps": (1, 9)}}

    ids, ends = test_caches.IDS, (0, 3, 62, 63, 64, 65, 66, 80, 81)
    calls = [
        {"ids": ids[:, start:end], "mask": np.ones((len(ids), end), np.int64)}
        for start, end in pairwise(ends)
    ]
    ranges = {"batch": "1..2", "new": "1..70", "cached": f"0..{test_caches.MOST}", "total": "1..90"}
    options = {"dims": ranges, "states": test_caches.STATES}
    model = test_caches.language_model(test_run_time.head)
    yield "a language model with a cache", model, calls, options


def add_ops(pack: GpuPack) -> None:
    for name, family in FAMILIES.items():
        pack.add(name, gpu_jobs.graph_jobs, pack.target, family)
    for name, *sequence in sequences():
        pack.add(name, gpu_jobs.sequence_jobs, pack.target, *sequence)


def add_model(pack: GpuPack, model: Path, shapes: Mapping[str, Sequence[int]]) -> None:
    if model.stat().st_size > 2 * pack.room:  # not worth compiling
        return pack.leave_out(model.name)
    architecture = LEADING.get(model.name, "")
    pack.add(model.name, gpu_jobs.model_jobs, pack.target, model, shapes, architecture)


def add_candidates(
    pack: GpuPack, model: Path, shapes: Mapping[str, Sequence[int]], layers: int
) -> None:
    for task in gpu_jobs.tunable_layers(pack.target, model, shapes)[:layers]:
        layer = task.layers[0]
        name = f"{model.name}, {layer.tensor} {list(layer.shape)}"
        pack.add(name, gpu_jobs.candidate_jobs, task)


def _shapes(model: Path, given: Sequence[str]) -> dict[str, list[int]]:
    texts = (text.removeprefix("--shape=") for text in BENCHMARK_SET.get(model.name, given))
    pairs = (text.rsplit("=", 1) for text in texts)
    return {name: [int(size) for size in sizes.split(",")] for name, sizes in pairs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "models", nargs="*", type=Path, help="model files, or folders that hold the benchmark set"
    )
    parser.add_argument("--target", default="cuda-sm90")
    parser.add_argument("-o", "--output", type=Path, default=Path("build/gpu"))
    parser.add_argument("--shape", action="append", default=[], metavar="NAME=1,128")
    parser.add_argument(
        "--layers", type=int, default=16, help="of each leading model, to time candidates for"
    )
    arguments = parser.parse_args()
    models = sorted(model_files(arguments.models), key=lambda path: path.stat().st_size)
    leading = [model for model in models if model.name in LEADING] or models[:1]

    pack = GpuPack(arguments.output, arguments.target)
    add_ops(pack)
    for model in leading:
        add_model(pack, model, _shapes(model, arguments.shape))
    for model in leading:
        add_candidates(pack, model, _shapes(model, arguments.shape), arguments.layers)
    for model in (model for model in models if model not in leading):
        add_model(pack, model, _shapes(model, arguments.shape))
    size = sum(path.stat().st_size for path in pack.folder.iterdir())
    print(f"{pack.folder}: {len(pack.jobs)} jobs in {size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
