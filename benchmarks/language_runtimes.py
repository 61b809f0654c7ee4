"""Each runtime as a language model that keeps its cache, and ONNX Runtime as Whisper's two halves.

A language model has `feed(tokens)`, which returns logits by token, `reset()`, and `cached`.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from qcompile.runtime import load
from qcompile.tools.runtimes import import_runtime

CONTEXT = 2048  # tokens
_PAST, _PRESENT = "past_key_values", "present"


def _session(model: Path, threads: int):
    ort = import_runtime("onnxruntime")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def language_inputs(tokens: list[int], cached: int) -> dict[str, np.ndarray]:
    mask = np.ones((1, cached + len(tokens)), np.int64)
    return {"input_ids": np.array([tokens], np.int64), "attention_mask": mask}


class CompiledLanguageModel:
    def __init__(self, library: Path, threads: int) -> None:
        self._model, self.cached = load(library, threads), 0

    def reset(self) -> None:
        self._model.reset()
        self.cached = 0

    def feed(self, tokens: list[int]) -> np.ndarray:
        logits = self._model.run(language_inputs(tokens, self.cached))["logits"]
        self.cached += len(tokens)
        return logits[0]


class OnnxRuntimeLanguageModel:
    """Past and present are bound to one buffer, as ONNX Runtime GenAI does it."""

    def __init__(self, model: Path, threads: int, head_size: int) -> None:
        self._session, self.cached = _session(model, threads), 0
        self._binding, self._buffers = self._session.io_binding(), []
        for port in self._session.get_inputs():
            if port.name.startswith(_PAST):
                self._buffers.append(np.zeros((1, port.shape[1], CONTEXT, head_size), np.float32))
                value = import_runtime("onnxruntime").OrtValue.ortvalue_from_numpy(
                    self._buffers[-1]
                )
                self._binding.bind_ortvalue_input(port.name, value)
                self._binding.bind_ortvalue_output(port.name.replace(_PAST, _PRESENT), value)
        self._vocabulary = self._session.get_outputs()[0].shape[-1]

    def reset(self) -> None:
        self.cached = 0

    def feed(self, tokens: list[int]) -> np.ndarray:
        inputs = language_inputs(tokens, self.cached)
        for name, array in inputs.items():
            self._binding.bind_cpu_input(name, array)
        logits = np.empty((1, len(tokens), self._vocabulary), np.float32)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        self.cached += len(tokens)
        return logits[0]


class LlamaCppLanguageModel:
    """It computes only the last token's logits, and keeps its cache in float16."""

    def __init__(self, model: Path, threads: int, flash_attention: bool) -> None:
        import llama_cpp

        self._llama = llama_cpp.Llama(
            str(model),
            n_ctx=CONTEXT,
            n_threads=threads,
            n_threads_batch=threads,
            flash_attn=flash_attention,
            no_perf=True,
            verbose=False,
        )
        self._logits = llama_cpp.llama_get_logits_ith
        self.reset = self._llama.reset

    @property
    def cached(self) -> int:
        return self._llama.n_tokens

    def feed(self, tokens: list[int]) -> np.ndarray:
        self._llama.eval(tokens)
        return np.ctypeslib.as_array(self._logits(self._llama.ctx, -1), (1, self._llama.n_vocab()))


class OnnxRuntimeWhisper:
    """The encoder or the merged decoder, with the methods of a `qcompile.Model`."""

    def __init__(self, model: Path, threads: int) -> None:
        self._session = _session(model, threads)
        self._outputs = [x.name for x in self._session.get_outputs() if "attentions" not in x.name]
        self.reset()

    def reset(self) -> None:
        pasts = (port for port in self._session.get_inputs() if port.name.startswith(_PAST))
        self._past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in pasts}

    def run(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = self._session.run(self._outputs, {**inputs, **self._past})
        outputs = dict(zip(self._outputs, arrays, strict=True))
        for name in self._past:
            # Only a first call gives the encoder's keys and values.
            if ".decoder." in name or not inputs["use_cache_branch"]:
                self._past[name] = outputs[name.replace(_PAST, _PRESENT)]
        return outputs
