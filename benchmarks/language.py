"""Races SmolLM2 against ONNX Runtime and llama.cpp, and Whisper against ONNX Runtime.

    python -m benchmarks.language FOLDER... [--libraries FOLDER]

The folders together hold the files that docs/performance.md names. It needs the `language` extra,
and llama-cpp-python built with GGML_NATIVE=ON. The exit status is 1 if a limit is missed.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

from benchmarks import language_runtimes as runtimes
from benchmarks.language_runtimes import CONTEXT
from benchmarks.tables import print_header, print_row, print_titles
from examples.transcribe import CLIP, read_wav, transcribe
from qcompile.layers import read_layers
from qcompile.runtime import load
from qcompile.tools.race.timing import take_turns

PROMPT, CACHED, SCORED = 128, (200, 1000), 1024  # tokens
ROUNDS, TURN_TOKENS, PAUSE_SECONDS = 5, 8, 0.05
GGUF = {"int4": "smollm2_q4_0.gguf", "int8": "smollm2_q8_0.gguf"}
# The least speed-ups on a prompt and in decoding.
LEADS = {"int4": (2, 1.5), "int8": (1, 1)}
WHISPER_LEAD = 2
MOST_SIZE, MOST_MEMORY, MOST_SECONDS, MOST_PERPLEXITY = 1.05, 1.2, 90, 1.01

_STATE = "--state=present.*=past_key_values.*"
ENCODER_OPTIONS = ["--outputs=last_hidden_state", "--shape=input_features=1,80,3000"]
DECODER_OPTIONS = [
    *(_STATE, "--outputs=logits", "--dim=decoder_sequence_length=1..4"),
    *("--dim=past_decoder_sequence_length=0..447", "--dim=encoder_sequence_length / 2=1500"),
    "--dim=encoder_sequence_length_out=1500",
]
# Read by a LibriVox volunteer, and in Debian's package pocketsphinx-testdata.
RECORDINGS = Path("/usr/share/pocketsphinx/test/data/librivox")

# Fills the cache, and prints by how many kilobytes that raised the process's peak.
_MEMORY_CHILD = f"""
import sys
from benchmarks.language_runtimes import CompiledLanguageModel
def peak():
    return int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
before, model = peak(), CompiledLanguageModel(sys.argv[1], None)
while model.cached < {CONTEXT}:
    model.feed([0] * {PROMPT})
print(peak() - before)
"""


def find(folders: list[Path], name: str) -> Path:
    found = [folder / name for folder in folders if (folder / name).exists()]
    return found[0] if found else sys.exit(f"{name} is in none of the folders")


def compiled(model: Path, library: Path, options: list[str]) -> float:
    """Compiles with an empty kernel cache, unless that was done before. Gives the seconds."""
    record = library.with_suffix(".seconds")
    if not (library.exists() and record.exists()):
        command = [sys.executable, "-m", "qcompile", "compile", model, "-o", library, *options]
        with tempfile.TemporaryDirectory() as cache:
            start, environment = time.monotonic(), os.environ | {"QCOMPILE_CACHE": cache}
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)
            record.write_text(str(time.monotonic() - start))
    return float(record.read_text())


def decoder_shape(folder: Path) -> dict[str, int]:
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]


def options_for(head_size: int) -> list[str]:
    """How SmolLM2 is compiled."""
    sizes = {
        "kv_cache_dim": head_size,
        "sequence_length": "1..256",
        "past_sequence_length": f"0..{CONTEXT - 1}",
        "total_sequence_length": f"1..{CONTEXT}",
    }
    return [_STATE, *(f"--dim={name}={size}" for name, size in sizes.items())]


def bandwidth(threads: int) -> float:
    """The bytes that these threads read in a second, from a buffer that no cache holds."""
    parts, memchr = np.array_split(np.ones(2**29, np.uint8), threads), ctypes.CDLL(None).memchr
    memchr.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(10):
            start = time.perf_counter()
            list(pool.map(lambda part: memchr(part.ctypes.data, 0, part.size), parts))
            times.append(time.perf_counter() - start)
    return 2**29 / min(times)


class LanguageRace:
    """One precision of SmolLM2. Each method prints rows, and returns whether they all hold."""

    def __init__(self, precision: str, folders: list[Path], libraries: Path) -> None:
        self.precision, self.gguf = precision, find(folders, GGUF[precision])
        folder = find(folders, f"smollm2_{precision}")
        self.model, self.library = folder / "model.onnx", libraries / f"{folder.name}.so"
        shape = decoder_shape(folder)
        self.head_size = shape["head_size"]
        heads = shape["num_hidden_layers"] * shape["num_key_value_heads"]
        self.bytes_per_token = 2 * heads * self.head_size * 4
        tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
        self.text = tokenizer.encode(topics["execmodel"]).ids
        self.compile_seconds = compiled(self.model, self.library, options_for(self.head_size))

    def _models(self, threads: int) -> list:
        return [
            runtimes.CompiledLanguageModel(self.library, threads),
            runtimes.OnnxRuntimeLanguageModel(self.model, threads, self.head_size),
        ]

    def _read(self, model, count: int) -> np.ndarray:
        return model.feed(self.text[model.cached : model.cached + count])

    def _prompt(self, model) -> None:
        model.reset()
        self._read(model, PROMPT)

    def _decoding_seconds(self, models: list, cached: int) -> np.ndarray:
        """The median time of a token, over a window of lengths around `cached`."""
        for model in models:
            while missing := cached - ROUNDS * TURN_TOKENS // 2 - model.cached:
                self._read(model, min(missing, PROMPT))
        times: list[list[float]] = [[] for _ in models]
        for _ in range(ROUNDS):
            for model, own in zip(models, times, strict=True):
                time.sleep(PAUSE_SECONDS)
                for _ in range(TURN_TOKENS):
                    start = time.perf_counter()
                    self._read(model, 1)
                    own.append(time.perf_counter() - start)
        return np.median(times, axis=1)

    def _bytes_read(self, cached: int) -> int:
        """Of the matmuls' weights and the cache, for one token."""
        (variants,) = read_layers(self.library).values()
        sizes = {"sequence_length": 1, "past_sequence_length": 0, "total_sequence_length": 1}
        matmuls = (layer.at(sizes) for layer in variants[0] if layer.op == "block_matmul")
        return sum(layer.moved_bytes for layer in matmuls) + cached * self.bytes_per_token

    def speed(self, threads: int, byte_rate: float) -> bool:
        models = self._models(threads)
        models += [runtimes.LlamaCppLanguageModel(self.gguf, threads, x) for x in (False, True)]

        def row(task: str, rates: np.ndarray, least: float, share: str = "") -> bool:
            lead, llama = rates[0] / max(rates[1:]), max(rates[2:])
            cells = (f"{rate:.0f}" for rate in (*rates[:2], llama))
            verdict = f"{lead:.2f}", share, _verdict(lead >= least)
            print_row(self.precision, threads, task, *cells, *verdict)
            return lead >= least

        calls = (partial(self._prompt, model) for model in models)
        seconds = np.array(take_turns(calls, 3, seconds=0, pause=PAUSE_SECONDS))
        holds = row(f"a prompt of {PROMPT}", PROMPT / seconds, LEADS[self.precision][0])
        for cached in CACHED:
            rates = 1 / self._decoding_seconds(models, cached)
            share = f"{rates[0] * self._bytes_read(cached) / byte_rate:.0%}"
            share += f" of {byte_rate / 1e9:.0f} GB/s"
            holds &= row(f"decoding at {cached:,}", rates, LEADS[self.precision][1], share)
        return holds

    def _perplexity(self, model) -> float:
        surprise = 0.0
        for start in range(0, SCORED, PROMPT):
            logits = self._read(model, PROMPT)
            logits -= logits.max(axis=1, keepdims=True)
            chosen = logits[np.arange(PROMPT), self.text[start + 1 : start + 1 + PROMPT]]
            surprise += float((np.log(np.exp(logits).sum(axis=1)) - chosen).sum())
        return float(np.exp(surprise / SCORED))

    def costs(self, threads: int) -> bool:
        weights = self.model.with_suffix(".onnx.data").stat().st_size
        size, cache = self.library.stat().st_size, CONTEXT * self.bytes_per_token
        peak = 1024 * int(
            subprocess.check_output([sys.executable, "-c", _MEMORY_CHILD, self.library])
        )
        ours, theirs = map(self._perplexity, self._models(threads))
        holds = size <= MOST_SIZE * weights and peak <= MOST_MEMORY * (weights + cache)
        holds &= self.compile_seconds <= MOST_SECONDS
        holds &= max(ours / theirs, theirs / ours) <= MOST_PERPLEXITY
        print_row(
            self.precision,
            *(f"{size / 1e6:.0f}", f"{size / weights:.2f}"),
            *(f"{peak / 1e6:.0f}", f"{peak / (weights + cache):.2f}"),
            *(f"{self.compile_seconds:.0f}", f"{ours:.2f}", f"{theirs:.2f}", _verdict(holds)),
        )
        return holds


def _timed(call: Callable[[np.ndarray], str], clip: np.ndarray) -> tuple[str, float]:
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    return call(clip), time.perf_counter() - start


def whisper(
    folders: list[Path], libraries: Path, thread_counts: list[int], clips: list[np.ndarray]
) -> bool:
    """From the samples to the text, with examples/transcribe.py for both runtimes."""
    models = [find(folders, f"whisper_{half}_int8.onnx") for half in ("encoder", "decoder")]
    own = [libraries / f"{model.stem}.so" for model in models]
    for job in zip(models, own, (ENCODER_OPTIONS, DECODER_OPTIONS), strict=True):
        compiled(*job)
    tokenizer = Tokenizer.from_file(find(folders, "whisper_tokenizer.json")).compile()
    holds = True
    for threads in thread_counts:
        sides = [
            partial(transcribe, *(opened(path, threads) for path in paths), tokenizer)
            for opened, paths in ((load, own), (runtimes.OnnxRuntimeWhisper, models))
        ]
        for side in sides:
            side(clips[0])
        turns = [[_timed(side, clip) for side in sides] for clip in clips]
        same = sum(ours[0] == theirs[0] for ours, theirs in turns)
        ours, theirs = np.mean([[seconds for _, seconds in turn] for turn in turns], axis=0)
        holds &= (fine := same == len(clips) and theirs / ours >= WHISPER_LEAD)
        times = f"{1e3 * ours:.0f}", f"{1e3 * theirs:.0f}", f"{theirs / ours:.2f}"
        print_row("Whisper-tiny", threads, *times, f"{same} of {len(clips)}", _verdict(fine))
    return holds


def _verdict(holds: bool) -> str:
    return "yes" if holds else "NO"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--precisions", nargs="+", choices=GGUF, default=list(GGUF))
    parser.add_argument(
        "--libraries",
        type=Path,
        metavar="FOLDER",
        help="keep the libraries here, and use those that are here already",
    )
    parser.add_argument("--speech", type=Path, default=RECORDINGS, help="a folder of WAV files")
    arguments = parser.parse_args()
    clips = [read_wav(str(path))[:CLIP] for path in sorted(arguments.speech.glob("*.wav"))]
    if not clips:
        sys.exit(f"{arguments.speech} has no WAV file; install pocketsphinx-testdata")

    with tempfile.TemporaryDirectory() as scratch:
        libraries = arguments.libraries or Path(scratch)
        libraries.mkdir(parents=True, exist_ok=True)
        races = [LanguageRace(x, arguments.folders, libraries) for x in arguments.precisions]
        rates = {threads: bandwidth(threads) for threads in arguments.threads}
        names = (f"{name}, tokens/s" for name in ("qcompile", "ONNX Runtime", "llama.cpp"))
        print_header("SmolLM2", "Threads", "Task", *names, "Speed-up", "Bandwidth", "Holds")
        holds = [race.speed(*pair) for race in races for pair in rates.items()]
        print()
        print_titles(
            *("SmolLM2", "Library, MB", "Of the weights", "Peak, MB", "Of weights and cache"),
            *("Compiling, s", "Perplexity", "ONNX Runtime's", "Holds"),
        )
        holds += [race.costs(max(arguments.threads)) for race in races]
        print()
        times = "qcompile, ms", "ONNX Runtime, ms", "Speed-up"
        print_titles("Model", "Threads", *times, "Same text", "Holds")
        holds.append(whisper(arguments.folders, libraries, arguments.threads, clips))
    sys.exit(not all(holds))


if __name__ == "__main__":
    main()
