"""Races fake-quant and shrink-range against TensorFlow's own kernels and against a plain copy.

    python -m benchmarks.tensorflow_ops FOLDER --threads 1

FOLDER keeps the libraries until it is emptied. All are called from Python and return new arrays.
TensorFlow runs eagerly, on tensors that it already holds. The copy moves as many bytes as the op.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers import Call, ours
from benchmarks.tables import print_header, print_row
from qcompile.tools.race.timing import turn
from qcompile.tools.runtimes import import_runtime

SIZES = 10**4, 10**5, 10**6, 10**7
CHANNELS = 50


def load_tensorflow(threads: int) -> Any:
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPP_MIN_LOG_LEVEL": "3"}
    tf = import_runtime("tensorflow")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    return tf


def compiled(model: Path) -> Path:
    """Compiles in a child process, since TensorFlow and TVM each bring an LLVM."""
    library = model.with_suffix(".so")
    if not library.exists():
        command = [sys.executable, "-m", "qcompile", "compile", model, "-o", library]
        subprocess.run(command, check=True, stdout=sys.stderr)
    return library


def problems(tf: Any, size: int) -> dict[str, tuple[Callable[..., Any], list[np.ndarray]]]:
    """Each op as a function of its inputs, with values for them."""
    rng, raw = np.random.default_rng(0), tf.raw_ops
    floats = rng.normal(0, 2, (size // CHANNELS, CHANNELS)).astype(np.float32)
    accumulators = rng.integers(-(10**6), 10**6, floats.shape, np.int32).view(
        tf.qint32.as_numpy_dtype
    )
    ends = [np.array(end, np.float32) for end in (-3.1, 4.2)]
    per_channel = [end * rng.uniform(0.5, 1, CHANNELS).astype(np.float32) for end in ends]
    return {
        "FakeQuantWithMinMaxArgs": (lambda x: raw.FakeQuantWithMinMaxArgs(inputs=x), [floats]),
        "FakeQuantWithMinMaxVars": (
            lambda x, a, b: raw.FakeQuantWithMinMaxVars(inputs=x, min=a, max=b),
            [floats, *ends],
        ),
        "FakeQuantWithMinMaxVarsPerChannel": (
            lambda x, a, b: raw.FakeQuantWithMinMaxVarsPerChannel(inputs=x, min=a, max=b),
            [floats, *per_channel],
        ),
        "QuantizeDownAndShrinkRange": (
            lambda x, a, b: raw.QuantizeDownAndShrinkRange(
                input=x, input_min=a, input_max=b, out_type=tf.quint8
            ),
            [accumulators, *ends],
        ),
    }


def competing_calls(
    tf: Any, op: Callable[..., Any], arrays: list[np.ndarray], model: Path, threads: int
) -> dict[str, Call]:
    """Ours, TensorFlow's and the copy, having checked that the first two give the same bits."""
    tensors = [tf.constant(array) for array in arrays]
    with tf.Graph().as_default() as graph:
        op(*(tf.compat.v1.placeholder(t.dtype, t.shape, f"x{i}") for i, t in enumerate(tensors)))
    model.write_bytes(graph.as_graph_def().SerializeToString())
    plain = [array.view(np.int32) if array.dtype.names else array for array in arrays]
    call = ours(compiled(model), {f"x{i}": array for i, array in enumerate(plain)}, threads)
    results, expected = call(), tf.nest.flatten(op(*tensors))
    assert [r.tobytes() for r in results.values()] == [e.numpy().tobytes() for e in expected]
    moved = plain[0].nbytes + next(iter(results.values())).nbytes
    same_traffic = np.ones(moved // 2, np.uint8)
    return {"ours": call, "theirs": lambda: op(*tensors), "copy": same_traffic.copy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    tf = load_tensorflow(arguments.threads)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print_header(
        "Op", "Elements", "qcompile, µs", "TensorFlow, µs", "Speed-up", "Time over a copy's"
    )
    for size in SIZES:
        for name, (op, arrays) in problems(tf, size).items():
            calls = competing_calls(
                tf, op, arrays, arguments.folder / f"{name}_{size}.pb", arguments.threads
            )
            turns = [
                {who: turn(call, 0.03, 0.01) for who, call in calls.items()}
                for _ in range(arguments.rounds)
            ]
            us, them, copy = (1e6 * statistics.median(t[who] for t in turns) for who in calls)
            ratios = f"{them / us:.1f}", f"{us / copy:.1f}"
            print_row(name, f"{size:,}", f"{us:.0f}", f"{them:.0f}", *ratios)


if __name__ == "__main__":
    main()
