"""Sets `quantize` beside NNCF's and ONNX Runtime's quantizers, in accuracy and in speed.

    python -m benchmarks.quantizers resnet18_float.onnx ... --images IMAGES --cache FOLDER

The models are ImageNet classifiers of 224 x 224 pixels. IMAGES has one image of each class, and the
n-th by name is of class n. Every tenth calibrates, and the others test. Each quantizer's result
runs in its makers' runtime, on one thread. A peer is shown in the setting that most often gives the
float model's class on the first test images. The cache keeps every model, library and answer, so
a run can be resumed, and a second run only times.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

import qcompile
from benchmarks import peers
from benchmarks.peer_quantizers import PEER_SETTINGS, Setting
from benchmarks.tables import print_header, print_row
from qcompile.tools.race.timing import take_turns
from qcompile.tools.runtimes import import_runtime

MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
TRIAL_IMAGES = 200


def _openvino(model: Path, feeds: peers.Arrays, threads: int) -> peers.Call:
    """Its default of bfloat16 for the layers that stay float would cost NNCF accuracy."""
    options = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = import_runtime("openvino").Core().compile_model(model, "CPU", options)
    return lambda: request(dict(feeds))


RUNTIMES = {
    "Float": peers.PEERS["ONNX Runtime"],
    "qcompile": peers.ours,
    "NNCF": _openvino,
    "ONNX Runtime": peers.PEERS["ONNX Runtime"],
}


class ImageSet:
    def __init__(self, folder: Path, cache: Path) -> None:
        if not (stored := cache / "images.npy").exists():
            files = sorted(p for p in folder.iterdir() if p.suffix.lower() in (".jpeg", ".jpg"))
            np.save(stored, [_center_crop(file) for file in files])
        self._pixels = np.load(stored, mmap_mode="r")
        numbers = np.arange(len(self._pixels))
        self.calibration = numbers[numbers % 10 == 0]
        # Shuffled, because the first classes are all animals.
        self.test = np.random.default_rng(0).permutation(numbers[numbers % 10 != 0])

    def inputs(self, numbers: np.ndarray) -> np.ndarray:
        return (self._pixels[numbers] / np.float32(255) - MEAN) / STD


def _center_crop(file: Path) -> np.ndarray:
    image = Image.open(file).convert("RGB")
    side = min(image.size) * 224 / 256
    left, top = ((extent - side) / 2 for extent in image.size)
    box = left, top, left + side, top + side
    return np.asarray(image.resize((224, 224), Image.BICUBIC, box)).transpose(2, 0, 1)


@dataclass(frozen=True)
class QuantizedFile:
    quantizer: str
    setting: str
    file: Path
    stem: Path  # of its other files in the cache

    def call(self, name: str, image: np.ndarray) -> peers.Call:
        return RUNTIMES[self.quantizer](self.file, {name: image}, 1)

    def classes(self, name: str, images: ImageSet, count: int) -> np.ndarray:
        """Its answers to the first `count` test images."""
        stored = self.stem.with_suffix(".npy")
        answers = [*np.load(stored)] if stored.exists() else []
        if len(answers) < count:
            call = self.call(name, image := images.inputs(images.test[:1]))
            for number in images.test[len(answers) : count]:
                image[0] = images.inputs(number)
                answers.append(next(iter(call().values())).argmax())
            np.save(stored, answers)
        return np.array(answers[:count])


def _ours(model: Path, images: np.ndarray, output: Path) -> None:
    np.save(samples := output.with_name("calibration.npy"), images)
    print(qcompile.quantize(model, samples, output.with_suffix(".onnx")))
    qcompile.compile(output.with_suffix(".onnx"), output)
    samples.unlink()


def _quantized(
    model: Path, quantizer: str, images: ImageSet, folder: Path
) -> Iterator[QuantizedFile]:
    settings: dict[str, Setting] = PEER_SETTINGS.get(quantizer, {"default": _ours})
    for setting, write in settings.items():
        stem = folder / f"{quantizer}-{setting}".replace(" ", "")
        file = stem.with_suffix(".onnx" if quantizer in PEER_SETTINGS else ".so")
        if not file.exists() and not stem.with_suffix(".failed").exists():
            try:
                with redirect_stdout(sys.stderr):
                    write(model, images.inputs(images.calibration), file)
            except Exception as error:
                if quantizer not in PEER_SETTINGS:
                    raise
                stem.with_suffix(".failed").write_text(repr(error))
        if file.exists():
            yield QuantizedFile(quantizer, setting, file, stem)
        else:
            print(f"{quantizer} fails on {model.name} in the setting {setting}", file=sys.stderr)


def _rows(model: Path, images: ImageSet, arguments: argparse.Namespace) -> Iterator[list[str]]:
    (folder := arguments.cache / model.stem).mkdir(exist_ok=True)
    name = import_runtime("onnxruntime").InferenceSession(model).get_inputs()[0].name
    files = [QuantizedFile("Float", "", model, folder / "float")]
    expected = files[0].classes(name, images, len(images.test))

    def agreement(file: QuantizedFile, count: int = TRIAL_IMAGES) -> float:
        return float(np.mean(file.classes(name, images, count) == expected[:count]))

    for quantizer in arguments.quantizers:
        files += sorted(_quantized(model, quantizer, images, folder), key=agreement)[-1:]
    image = images.inputs(images.test[:1])
    calls: list[Callable[[], object]] = [file.call(name, image) for file in files]
    times = take_turns(calls, arguments.rounds, pause=0)
    for file, seconds in zip(files, times, strict=True):
        right = file.classes(name, images, len(images.test)) == images.test
        same = agreement(file, len(images.test))
        figures = f"{100 * right.mean():.1f}", f"{100 * same:.1f}", f"{1000 * seconds:.2f}"
        yield [model.stem, file.quantizer, file.setting, *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", type=Path, help="float ONNX files")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    quantizers = ["qcompile", *PEER_SETTINGS]
    parser.add_argument("--quantizers", nargs="+", choices=quantizers, default=quantizers)
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    images = ImageSet(arguments.images, arguments.cache)
    print_header("Model", "Quantizer", "Setting", "Top-1, %", "Float's class, %", "Time, ms")
    for model in arguments.models:
        for row in _rows(model, images, arguments):
            print_row(*row)


if __name__ == "__main__":
    main()
