"""Builds the jobs of a GPU pack. gpu_worker.py runs them.

Each builder writes its files into an empty folder, and returns the jobs that need those.
"""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import tvm

import qcompile
from benchmarks.gpu_peers import ARRAY_LIBRARIES
from qcompile import schedules
from qcompile.codegen import write_library
from qcompile.devices import random_inputs
from qcompile.frontends import model_options, read_model
from qcompile.graph import bindings_of, op_name, results_of
from qcompile.layers import read_layers
from qcompile.lowering.pipeline import fuse, lower
from qcompile.passes.pipeline import optimize
from qcompile.schedules.core.knobs import UnfitError
from qcompile.schedules.core.records import Outcome, Record
from qcompile.targets import find_target, runs_here
from qcompile.tuning.candidate_library import write_candidate_library
from qcompile.tuning.harness import TIMED_LAYER, LayerHarness
from qcompile.tuning.proposals import Proposer
from qcompile.tuning.tasks import TuningSetup, TuningTask, tasks_of

Job = dict[str, Any]
Inputs = Sequence[np.ndarray]

# Like a GPU, it rounds every float product, so that float layers have its bits too.
WITHOUT_FMA = "x86-64-sse4"
CANDIDATES = 5  # for each layer, beside its default
_LEAST_WEIGHTS = 1024  # a smaller tensor of bytes may hold zero points


def _bits(
    folder: Path,
    target: str,
    build: Callable[[str, Path], object],
    calls_for: Callable[[qcompile.Model], Iterable[Inputs]],
) -> tuple[Job, qcompile.Model]:
    """Builds for the GPU and for a CPU, and records the CPU's outputs."""
    build(target, folder / "model.so")
    with mock.patch.dict(schedules.TEMPLATES):
        del schedules.TEMPLATES["winograd"]  # on floats it rounds otherwise than a GPU
        build(WITHOUT_FMA if runs_here(find_target(WITHOUT_FMA)) else "host", folder / "cpu.so")
    cpu, arrays = qcompile.load(folder / "cpu.so", threads=1), {}
    for call, inputs in enumerate(calls_for(cpu)):
        outputs = cpu(*inputs)
        for side, own in ("in", inputs), ("out", outputs if cpu.outputs[1:] else [outputs]):
            arrays |= {f"{call}_{side}_{i}": array for i, array in enumerate(own)}
    np.savez(folder / "calls.npz", **arrays)
    for path in folder / "cpu.so", *folder.glob("*.h"):
        path.unlink()
    return {"kind": "bits", "outputs": [port.name for port in cpu.outputs], "timed": False}, cpu


def graph_jobs(
    folder: Path, target: str, family: Callable[[], tuple[tvm.IRModule, list[Inputs]]]
) -> list[Job]:
    """The bits of a graph of many ops. An output is labelled with the op that makes it."""
    module, calls = family()

    def build(name: str, library: Path) -> None:
        profile = find_target(name)
        write_library([lower(module, profile.levels[0], 1, [])], profile, library)

    job, _ = _bits(folder, target, build, lambda _: calls)
    makers = {var: op_name(call) for var, call in bindings_of(module["main"])}
    pairs = zip(job["outputs"], results_of(module["main"]), strict=True)
    return [job | {"outputs": [f"{name} ({makers.get(x, 'no op')})" for name, x in pairs]}]


def sequence_jobs(
    folder: Path,
    target: str,
    model: onnx.ModelProto,
    calls: Sequence[Mapping[str, np.ndarray]],
    options: Mapping[str, Any],
) -> list[Job]:
    """The bits of several calls on one context, from host memory and from the GPU's."""
    source = folder / "source.onnx"
    onnx.save(model, source)
    job, _ = _bits(
        folder,
        target,
        lambda name, library: qcompile.compile(source, library, target=name, **options),
        lambda cpu: ([feeds[port.name] for port in cpu.inputs] for feeds in calls),
    )
    source.unlink()
    return [job, *(job | {"kind": "on_device", "arrays": name} for name in ARRAY_LIBRARIES)]


def model_jobs(
    folder: Path, target: str, model: Path, shapes: Mapping[str, Sequence[int]], architecture: str
) -> list[Job]:
    """A model's bits and time, and its peers'. `architecture` is torchvision's name, or empty."""
    job, cpu = _bits(
        folder,
        target,
        lambda name, library: qcompile.compile(model, library, target=name, shapes=shapes),
        lambda cpu: [list(random_inputs(cpu.inputs).values())],
    )
    peers = [{"peer": "PyTorch float16", "architecture": architecture}] if architecture else []
    if model.suffix == ".onnx":
        size = _save_without_weights(model, folder / "peer.onnx")
        given = {"weight_bytes": size, "inputs": [port.name for port in cpu.inputs]}
        peers += [{"peer": name} | given for name in ("ONNX Runtime CUDA", "TensorRT")]
    return [job | {"timed": True}, *({"kind": "peer", "model": model.name} | p for p in peers)]


def _save_without_weights(model: Path, path: Path) -> int:
    """Moves the quantized weights to a file that is left for the peer to fill. Returns its size."""
    proto, offset = onnx.load(model), 0
    for tensor in proto.graph.initializer:
        size = math.prod(tensor.dims)
        is_bytes = tensor.data_type in (tensor.INT8, tensor.UINT8)
        if is_bytes and len(tensor.dims) > 1 and size >= _LEAST_WEIGHTS:
            tensor.ClearField("raw_data")
            tensor.ClearField("int32_data")
            tensor.data_location = tensor.EXTERNAL
            for key, value in ("location", "weights.bin"), ("offset", offset), ("length", size):
                tensor.external_data.add(key=key, value=str(value))
            offset += size + -size % 4096
    path.write_bytes(proto.SerializeToString())
    return offset


def tunable_layers(
    target: str, model: Path, shapes: Mapping[str, Sequence[int]]
) -> list[TuningTask]:
    """The model's distinct layers that have knobs, the costliest first."""
    (level,) = find_target(target).levels
    graphs = read_model(model, model_options(shapes=shapes))
    fused = [fuse(optimize(graph, []), level) for graph in graphs]
    tasks = tasks_of(fused, TuningSetup(level, 1, 1, os.devnull), [])
    return sorted(tasks, key=lambda task: -task.seconds)


def candidate_jobs(folder: Path, task: TuningTask) -> list[Job]:
    """A library whose variants are a layer's default and the tuner's first candidates."""
    target, harness = task.setup.target, LayerHarness(task, model_bytes=0)
    modules = {task.default: harness.module(task.default)}
    for choice in Proposer(task, [task]).propose(CANDIDATES):
        with suppress(UnfitError):
            modules[choice] = harness.module(choice)
    write_candidate_library(list(modules.values()), target, folder / "model.so")
    (variants,) = read_layers(folder / "model.so").values()
    steps = [
        [x.tensor == TIMED_LAYER for x in layers for _ in range(x.steps)] for layers in variants
    ]
    key = task.workload, task.default.template, target.name, task.setup.threads
    records = [Record(*key, Outcome.MEASURED, choice).as_line() for choice in list(modules)[1:]]
    job = {"kind": "candidates", "count": len(task.layers), "default": str(task.default)}
    return [job | {"steps": steps, "candidates": list(map(json.loads, records))}]
