"""Compiles published models unedited, compares them with their own runtimes, and races the peers.

    python -m benchmarks.published FOLDER... --libraries FOLDER

The folders together hold the models and some photos. The difference is the largest one in a stream
of calls, as a share of the output's range. The race is as in `benchmarks.race`, on the stream's
first call, and with OpenVINO held to float32.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import qcompile
from benchmarks.peers import OURS, PEERS, READERS, Arrays, openvino, ours
from benchmarks.tables import print_header, print_row
from qcompile.tools.race.timing import take_turns

Stream = Callable[[np.random.Generator, list[Path]], Iterator[Arrays]]

_PEERS = PEERS | {"OpenVINO": partial(openvino, INFERENCE_PRECISION_HINT="f32")}
_MOST_PHOTOS = 3
# Kokoro's tokens for "Hello world." and for "Hello."
_PHRASES = (
    [50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4],
    [50, 83, 54, 156, 57, 135, 4],
)


def vowels(rng: np.random.Generator, _: list[Path]) -> Iterator[Arrays]:
    """A sound of varying loudness in noise, on which a voice detector is unsure."""
    for chunk in range(100):
        time = (512 * chunk + np.arange(576)) / 16000
        tone = sum(np.sin(2 * np.pi * 140 * n * time) / n for n in range(1, 20))
        sound = tone * rng.uniform(0, 0.3) + rng.normal(0, 0.01, time.size)
        yield {"input": sound.astype(np.float32)[None], "sr": np.array(16000)}


def spectra(rng: np.random.Generator, _: list[Path]) -> Iterator[Arrays]:
    for _call in range(300):
        features = rng.integers(-128, rng.integers(-100, 128), (1, 3, 40), np.int8)
        yield {"serving_default_input_audio:0": features}


def images(name: str, side: int, planar: bool, _: object, photos: list[Path]) -> Iterator[Arrays]:
    for photo in photos:
        pixels = np.asarray(Image.open(photo).convert("RGB").resize((side, side)), np.float32) / 255
        yield {name: np.ascontiguousarray((pixels.transpose(2, 0, 1) if planar else pixels)[None])}


def phonemes(rng: np.random.Generator, _: list[Path]) -> Iterator[Arrays]:
    """The scales of both noises are zero, since each runtime has its own random numbers."""
    for length in 60, 1, 17, 150:
        ids, scales = rng.integers(1, 100, (1, length)), np.array([0, 1, 0], np.float32)
        yield {"input": ids, "input_lengths": np.array([length]), "scales": scales}


def phrases(rng: np.random.Generator, _: list[Path]) -> Iterator[Arrays]:
    style, speed = rng.normal(0, 0.1, (1, 256)).astype(np.float32), np.ones(1, np.float32)
    for tokens in _PHRASES:
        yield {"input_ids": np.array([[0, *tokens, 0]]), "style": style, "speed": speed}


def by_element(actual: np.ndarray, expected: np.ndarray) -> float:
    return np.abs(actual - expected).max() if actual.shape == expected.shape else np.inf


def by_sample(actual: np.ndarray, expected: np.ndarray) -> float:
    """Over the length that both have, since in a quantized model a duration may round otherwise."""
    length = min(actual.shape[-1], expected.shape[-1])
    return by_element(actual[..., :length], expected[..., :length])


def by_detection(actual: np.ndarray, expected: np.ndarray) -> float:
    """The distance within which nine in ten have a match, since close scores change places."""
    distances = np.abs(expected[0, :, None] - actual[0, None]).max(-1).min(-1)
    return float(np.percentile(distances[expected[0, :, 4] > 0], 90))


@dataclass(frozen=True)
class PublishedModel:
    stream: Stream
    flags: str = ""
    distance: Callable[[np.ndarray, np.ndarray], float] = by_element
    # For each output that the library feeds back, the input that takes it and its shape.
    states: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)

    def first_states(self) -> dict[str, np.ndarray]:
        return {name: np.zeros(shape, np.float32) for name, shape in self.states.values()}


_DETECTOR = PublishedModel(partial(images, "images", 640, True), distance=by_detection)
MODELS = {
    "silero_vad.onnx": PublishedModel(
        vowels,
        "--shape input=1,576 --shape state=2,1,128 --state stateN=state",
        states={"stateN": ("state", (2, 1, 128))},
    ),
    "micro_wake_word_int8.tflite": PublishedModel(spectra, "--rounding tflite"),
    "selfie_segmentation.tflite": PublishedModel(partial(images, "input_1", 256, False)),
    "hand_landmark_float16.tflite": PublishedModel(partial(images, "input_1", 224, False)),
    "yolo11n_nms_float.onnx": _DETECTOR,
    "yolo11n_nms_qdq.onnx": _DETECTOR,
    "rtdetr_float.onnx": _DETECTOR,
    "piper_float.onnx": PublishedModel(
        phonemes, "--dim batch_size=1 --dim phonemes=1..512 --dim-limit 2048"
    ),
    "kokoro_int8.onnx": PublishedModel(
        phrases, "--dim sequence_length=3..512 --dim-limit 1024", by_sample
    ),
}


def difference(model: Path, library: Path, calls: list[Arrays]) -> float:
    published, compiled = MODELS[model.name], qcompile.load(library)
    feeds = {**calls[0], **published.first_states()}
    own = PEERS[READERS[model.suffix][0]](model, feeds, compiled.threads)
    name, distances, seen = compiled.outputs[0].name, [], []
    for call in calls:
        feeds.update(call)
        expected = own()
        feeds.update({to: expected[output] for output, (to, _) in published.states.items()})
        seen.append(expected[name].astype(float))
        distances.append(published.distance(compiled.run(call)[name].astype(float), seen[-1]))
    return np.max(distances) / (np.ptp(np.concatenate(seen, axis=None)) or 1)


def race(model: Path, library: Path, feeds: Arrays, threads: int, rounds: int) -> dict[str, float]:
    calls = {OURS: ours(library, feeds, threads)}
    for name in READERS[model.suffix]:
        try:
            call = _PEERS[name](model, {**feeds, **MODELS[model.name].first_states()}, threads)
            call()
            calls[name] = call
        except (RuntimeError, ValueError) as error:
            cause = str(error).strip().splitlines()[-1]
            print(f"{name} cannot run {model.name}: {cause}", file=sys.stderr)
    return dict(zip(calls, take_turns(calls.values(), rounds), strict=True))


def compiled(folders: list[Path], names: list[str], kept: Path) -> Iterator[tuple[Path, Path]]:
    kept.mkdir(parents=True, exist_ok=True)
    for name in names:
        model = next((folder / name for folder in folders if (folder / name).exists()), None)
        if model is None:
            print(f"{name} is in none of the folders", file=sys.stderr)
            continue
        if not (library := kept / f"{name}.so").exists():
            words = ["compile", model, "-o", library, *MODELS[name].flags.split()]
            command = [sys.executable, "-m", "qcompile", *words]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        yield model, library


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL")
    parser.add_argument("--libraries", type=Path, metavar="FOLDER", help="keep and reuse them here")
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    found = (path for folder in arguments.folders for path in sorted(folder.rglob("*")))
    photos = [path for path in found if path.suffix.lower() in (".jpg", ".jpeg")][:_MOST_PHOTOS]
    if not photos:
        sys.exit("the folders hold no JPEG photo")

    names = [OURS, *PEERS]
    with tempfile.TemporaryDirectory() as scratch:
        kept = arguments.libraries or Path(scratch)
        libraries = list(compiled(arguments.folders, arguments.only, kept))
        print_header("Model", "Difference", "Threads", *(f"{n}, ms" for n in names), "Speed-up")
        for model, library in libraries:
            calls = list(MODELS[model.name].stream(np.random.default_rng(0), photos))
            gap = difference(model, library, calls)
            for threads in arguments.threads:
                times = race(model, library, calls[0], threads, arguments.rounds)
                speedup = min(times[name] for name in PEERS if name in times) / times[OURS]
                cells = (f"{1e3 * times[name]:.4g}" if name in times else "" for name in names)
                shown = f"{100 * gap:.2g}%" if gap else "0"
                print_row(model.stem, shown, threads, *cells, f"{speedup:.2f}")


if __name__ == "__main__":
    main()
