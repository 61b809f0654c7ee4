"""Times the library that chooses its kernels at load against the one made for this machine.

python -m benchmarks.levels resnet18_qdq.onnx --threads 1 2
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import qcompile
from benchmarks.contestants import ours
from benchmarks.race import random_feeds, turn
from qcompile.runtime import host_architecture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    general = host_architecture().replace("_", "-")
    print(f"| Model | Threads | host, ms | {general}, ms | Ratio | host, MB | {general}, MB |")
    print("|---" * 7 + "|")
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            libraries = [Path(folder, f"{target}.so") for target in ("host", general)]
            sizes = [qcompile.compile(model, p, target=p.stem).library_bytes for p in libraries]
            feeds = random_feeds(libraries[0])
            for threads in arguments.threads:
                calls = [ours(library, feeds, threads) for library in libraries]
                turns = [[turn(call) for call in calls] for _ in range(arguments.rounds)]
                own, any_cpu = (1e3 * statistics.median(times) for times in zip(*turns))
                cells = own, any_cpu, any_cpu / own, *(size / 1e6 for size in sizes)
                print(f"| {model.stem} | {threads} | {' | '.join(f'{c:.2f}' for c in cells)} |")


if __name__ == "__main__":
    main()
