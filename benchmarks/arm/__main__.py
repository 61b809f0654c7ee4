"""Estimates whole models' cycles on an ARM core, beside the ARM build of LiteRT or ONNX Runtime.

    python -m benchmarks.arm model.tflite --cores pi5 n2 --layers 10 --blocks 10
    python -m benchmarks.arm FOLDER...    # nine models of the benchmark set
    python -m benchmarks.arm FOLDER... --language smollm2 whisper

Each runtime makes a warm call on one thread under QEMU, which counts how often each block of code
runs, and llvm-mca gives each block's throughput. docs/performance.md says what that leaves out.
It needs Debian 12 with qemu-user, llvm-22 and gcc. The first run downloads an ARM Python and the
peers to ~/.cache/qcompile-arm, where the peers' cycles are kept too.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.arm.cores import CORES, EstimatedCore
from benchmarks.arm.emulation import peer_version, set_up
from benchmarks.arm.estimates import CallEstimate, estimate
from benchmarks.arm.profile import print_blocks, print_layers
from benchmarks.arm.tasks import PlannedCall, RaceTask
from benchmarks.models import add_models, compiled, model_files
from benchmarks.peers import READERS
from benchmarks.tables import print_row, print_titles
from qcompile.devices.samples import random_inputs
from qcompile.runtime import Signature, describe

# The benchmark set's models that are estimated. The others take long to emulate, or add little.
MODELS = (
    *("resnet18_qdq", "mobilenetv2-12-int8", "minilm_dynamic", "mobilenet_v2_224_int8"),
    *("mobilenet_v2_224_uint8", "arm_ssd_mobilenet_v3_int8", "movenet_lightning_int8"),
    *("mlperf_resnet8_int8", "mlperf_vww_int8"),
)


def tasks(arguments: argparse.Namespace, core: EstimatedCore) -> Iterator[RaceTask]:
    target = arguments.target or core.target
    if arguments.language:
        from benchmarks.arm import language  # it needs the `language` extra

        with tempfile.TemporaryDirectory() as scratch:
            libraries = (arguments.libraries or Path(scratch)).resolve() / Path(target).stem
            libraries.mkdir(parents=True, exist_ok=True)
            for name in arguments.language:
                yield from getattr(language, name)(arguments.models, libraries, target)
        return
    files = [x for x in model_files(arguments.models) if x in arguments.models or x.stem in MODELS]
    given = argparse.Namespace(**vars(arguments) | {"models": files, "target": target})
    for model, library in compiled(given):
        feeds = random_inputs(Signature(describe(library)).ports[0][0])
        yield RaceTask(model, library, [PlannedCall(feeds, model.stem, repeated=True)])


def _millions(cycles: float) -> str:
    return f"{cycles / 1e6:.{3 if cycles < 1e6 else 2 if cycles < 1e8 else 0}f}"


def print_estimate(core: EstimatedCore, task: RaceTask, each: CallEstimate) -> None:
    cycles = map(_millions, (each.floor, each.ours.cycles, each.peer.cycles))
    peer = f"{READERS[task.model.suffix][0]} {peer_version(task.model)}"
    instructions = f"{each.peer.instructions / each.ours.instructions:.2f}"
    loop = f"{each.hot_loop / 1024:.1f}"
    print_row(core.name, each.title, peer, *cycles, f"{each.speedup:.2f}", instructions, loop)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_models(parser)
    parser.set_defaults(target=None)  # each core has its own
    parser.add_argument("--cores", nargs="+", choices=CORES, default=["pi5"])
    parser.add_argument(
        "--language", nargs="+", choices=("smollm2", "whisper"), help="estimate these instead"
    )
    parser.add_argument("--layers", type=int, metavar="N", help="show our costliest layers")
    parser.add_argument("--blocks", type=int, metavar="N", help="show each side's costliest blocks")
    parser.add_argument("--assembly", action="store_true", help="list our blocks of --blocks")
    arguments = parser.parse_args()
    set_up()

    print("Estimated, in millions of cycles on one core:", end="\n\n")
    print_titles(
        *("Core", "Model", "Peer", "Floor", "qcompile", "Peer's", "Speed-up"),
        *("In instructions", "Hot loop, KiB"),
    )
    results: dict[EstimatedCore, list[CallEstimate]] = {CORES[x]: [] for x in arguments.cores}
    for core, estimates in results.items():
        for task in tasks(arguments, core):
            for each in estimate(task, core):
                print_estimate(core, task, each)
                estimates.append(each)
    for core, estimates in results.items():
        speedups = [each.speedup for each in estimates]
        if len(speedups) > 1 and not arguments.language:
            mean, least = statistics.geometric_mean(speedups), min(speedups)
            figures = f"the geometric mean is {mean:.2f} and the least {least:.2f}"
            print(f"\nOn the {core.name}, {figures}.")
        for each in estimates:
            if arguments.layers:
                print_layers(each, core, arguments.layers)
            if arguments.blocks:
                print_blocks(each, arguments.blocks, arguments.assembly)


if __name__ == "__main__":
    main()
