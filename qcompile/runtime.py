"""Loads and runs a library that qcompile made. This file needs only NumPy, and can ship alone."""

from __future__ import annotations  # boards may have an older Python

import _ctypes
import ctypes
import json
import math
import operator
import os
import platform
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_size_t, c_void_p
from itertools import accumulate, chain
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, NoReturn, TypeVar

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

__all__ = ["GpuArray", "LoadError", "Model", "Port", "describe", "load"]

FORMAT_VERSION = 2
DESCRIPTION_SECTION = ".qcompile"
SEAL_SECTION = ".qcompile.seal"
INTERFACE_SYMBOL = "qcompile_interface"
GPU_INTERFACE_SYMBOL = "qcompile_gpu_interface"
MOST_THREADS = 1024

# These sections are checked before any of the library's code runs. That code checks the weights.
_CODE_SECTIONS = (
    *(".text", ".plt", ".rodata", ".data.rel.ro", ".init_array", ".fini_array"),
    *(".rela.dyn", ".rela.plt", ".rel.dyn", ".rel.plt"),
)

_FOREIGN = "not a qcompile library"
_ARCHIVE = "a static archive can only be linked into a program; compile to a .so file for this"
_Result = TypeVar("_Result")

_NO_RESOURCES = 4  # qcompile_status
ErrorText = c_char * 512  # qcompile_error

_SUB_BYTE_TYPES = "int4", "uint4", "int2", "uint2"

# From dlpack.h.
_DL_CPU, _DL_CUDA, _DL_ON_A_GPU = 1, 2, (2, 13)  # the last is managed memory
_DL_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_DL_VERSIONED_HEADER_BYTES = 32  # before the tensor: the version, two pointers and the flags

# Looked up once, since a call takes only microseconds.
_as_array, _empty, _word_at = np.asarray, np.empty, c_size_t.from_address
# In NumPy's C ABI an array's address follows Python's header. `ctypes.data` is ten times slower.
_DATA_OFFSET = object.__basicsize__


class LoadError(Exception):
    """A file that is no qcompile library, or one that cannot run on this machine."""


class Port(NamedTuple):  # a dataclass would add half to the time of importing this file
    """An input or output. If it is quantized, a real value is `scale * (stored - zero_point)`.

    An extent that is given at run time is the `range` of its values.
    `alias` is a second name that `Model.run` knows it by: the one in a TFLite model's signature.
    """

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype
    scale: float | None = None
    zero_point: int | None = None
    alias: str | None = None


def load(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """Loads a library and packs its weights.

    `threads` defaults to QCOMPILE_THREADS, or else to the cores that this process may use.
    It is never more than the cores that the process may run on.
    """
    return _model_of(*open_library(path, threads))


def _model_of(library: _Library, context: int) -> Model:
    return (Model if library.gpu is None else _GpuModel)(library, context)


def open_library(path: str | os.PathLike[str], threads: int | None) -> tuple[_Library, int]:
    """Loads a library, and returns it with its first context."""
    count = thread_count(threads)
    library = _Library(Path(path))
    return library, library.new_context(library.interface.open, count)


def describe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A library's description, read without running any of its code."""
    return read_library(path, _checked_description)


def _checked_description(elf: ElfFile) -> dict[str, Any]:
    description: dict[str, Any] = json.loads(elf.read(DESCRIPTION_SECTION).rstrip(b"\0"))
    if (version := operator.index(description["format_version"])) > FORMAT_VERSION:
        raise LoadError(
            f"the library has format {version}, and this "
            f"qcompile reads up to {FORMAT_VERSION}; upgrade it"
        )
    if "crc32" in description and description.pop("crc32") != checksum_of(description):
        raise ValueError("the description is damaged")
    if SEAL_SECTION in elf.sections:  # the libraries of qcompile 0.1.0 have none
        (expected,) = struct.unpack_from("<Q", elf.read(SEAL_SECTION))
        if crc_of_code(elf) != expected:
            raise LoadError("the library is damaged in its code or data; copy or compile it again")
    return description


def checksum_of(description: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(description).encode())


def crc_of_code(elf: ElfFile) -> int:
    crc = 0
    for name in _CODE_SECTIONS:
        if name in elf.sections:
            crc = zlib.crc32(elf.read(name), crc)
    return crc


def read_json(path: str | os.PathLike[str], section: str, decode: Callable[[bytes], bytes]) -> Any:
    return read_library(path, lambda elf: json.loads(decode(elf.read(section))))


def read_library(path: str | os.PathLike[str], read: Callable[[ElfFile], _Result]) -> _Result:
    """Whatever goes wrong in `read` becomes a LoadError that names the file."""
    try:
        if Path(path).exists() and not Path(path).is_file():
            raise LoadError(_FOREIGN)
        with Path(path).open("rb") as file:
            return read(ElfFile(file))
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from None
    except OSError as error:
        raise LoadError(f"{path}: {error.strerror}") from None
    except (struct.error, LookupError, TypeError, ValueError):
        raise LoadError(f"{path}: the library is truncated or damaged") from None


class Model:
    """A context of a loaded model: an arena and threads, over weights that contexts share.

    Calls on one context take turns, so any thread may make them. They release the GIL.
    `inputs` and `outputs` are those of the first variant; `variants` has that pair for each.
    `level` names the target whose kernels were chosen for this CPU.
    """

    def __init__(self, library: _Library, context: int) -> None:
        self._library, self._context = library, c_void_p(context)
        self._call, self._signature = library.interface.call, library.signature
        self.variants = library.signature.ports
        self.inputs, self.outputs = self.variants[0]
        self.threads: int = library.interface.thread_count(context)
        self.level: str = library.interface.level_name(context).decode()
        self._run_simple = _simple_call(self._call, context, library.signature)
        # The context is not freed at exit, when a daemon thread may still be in a call.
        weakref.finalize(self, library.free_context, context).atexit = False

    def __call__(self, *inputs: ArrayLike) -> Any:
        """Takes the inputs in order. Returns a new array, or a tuple of several."""
        if self._run_simple and len(inputs) == 1:
            output = self._run_simple(inputs[0])
            if output is not None:
                return output
        outputs = self._run(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Takes the inputs by name, and returns new arrays by name."""
        signature = self._signature
        if self._run_simple and type(inputs) is dict and len(inputs) == 1:
            output = self._run_simple(inputs.get(signature.input_order[0]))
            if output is not None:
                if signature.output_aliases:
                    return signature.by_name((output,))
                return {signature.output_names[0]: output}
        return signature.by_name(self._run(signature.in_order(inputs)))

    def context(self, threads: int | None = None) -> Model:
        """A context over the same weights that can run at the same time as this one."""
        library, count = self._library, thread_count(threads)
        context = library.new_context(library.interface.share, self._context, count)
        return _model_of(library, context)

    def reset(self) -> None:
        """Clears what the model remembers between calls, if anything."""
        self._library.interface.clear_state(self._context)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a loaded model cannot be copied or pickled; use context() or load()")

    def __repr__(self) -> str:
        inputs, outputs = _listed(self.inputs), _listed(self.outputs)
        return f"<qcompile model {self._library.path}: {inputs} -> {outputs}>"

    def _run(self, inputs: Sequence[ArrayLike]) -> list[np.ndarray]:
        # Every call pays for this code, so it has plain loops and calls no helpers.
        arrays, addresses = [], []
        key: tuple[Any, ...] = ()
        for value in inputs:
            array = _as_array(value, None, "C")
            arrays.append(array)
            addresses.append(_word_at(id(array) + _DATA_OFFSET).value)
            key += array.shape, array.dtype
        variant = self._signature.by_inputs.get(key)
        if variant is None:
            return self._run_sized(self._signature.variant_for(arrays), arrays)
        outputs = []
        for port in variant.outputs:
            array = _empty(port.shape, port.dtype)
            outputs.append(array)
            addresses.append(_word_at(id(array) + _DATA_OFFSET).value)
        error = ErrorText()
        if status := self._call(self._context, variant.index, variant.pack(*addresses), error):
            raise call_error(status, error.value)
        return outputs

    def _run_sized(
        self, variant: _Variant, arrays: list[np.ndarray], times: int | None = None
    ) -> list[np.ndarray]:
        """Calls a variant that has run-time sizes. `times` is the address for the steps' times."""
        interface, error = self._library.interface, ErrorText()
        extents = variant.extents(*[extent for array in arrays for extent in array.shape])
        if status := interface.resolve(self._context, variant.index, extents, error):
            raise call_error(status, error.value)
        shapes = variant.output_shapes(extents)
        outputs = [_empty(shape, port.dtype) for shape, port in zip(shapes, variant.outputs)]
        buffers = variant.pack(*[_word_at(id(x) + _DATA_OFFSET).value for x in arrays + outputs])
        call = self._context, variant.index, buffers, extents, c_void_p(times), error
        if status := interface.call_sized(*call):
            raise call_error(status, error.value)
        for array, before, shape in zip(outputs, shapes, variant.output_shapes(extents)):
            if shape != before:  # values have decided, so the array had room for the most
                array.resize(shape, refcheck=False)
        return outputs


class _GpuModel(Model):
    """A model that also takes tensors on its GPU, by DLPack. Its outputs then stay there."""

    def _run(self, inputs: Sequence[Any]) -> list[Any]:
        on_gpu = [*map(_is_on_a_gpu, inputs)]
        if not any(on_gpu):
            return super()._run(inputs)
        library = self._library
        # A surplus input gets a number for a name, and `variant_for` then refuses the call.
        names = chain(self._signature.input_names, map(str, range(len(self.inputs), len(inputs))))
        arrays: list[Any] = [
            _BorrowedTensor(self, x, name) if borrowed else _as_array(x, None, "C")
            for x, name, borrowed in zip(inputs, names, on_gpu)
        ]
        variant = self._signature.variant_for(arrays)
        extents = variant.extents(*[extent for array in arrays for extent in array.shape])
        shapes: list[Any] = [port.shape for port in variant.outputs]
        if variant.has_run_time_sizes:
            _checked(library.interface.resolve, self._context, variant.index, extents)
            shapes = variant.output_shapes(extents)
        outputs = [GpuArray(self, x, port.dtype) for x, port in zip(shapes, variant.outputs)]
        addresses = [x.address if there else x.ctypes.data for x, there in zip(arrays, on_gpu)]
        buffers = variant.pack(*addresses, *(y.address for y in outputs))
        # It waits for the GPU, so the inputs are free again and any stream may read the outputs.
        _checked(library.gpu.call, self._context, variant.index, buffers, extents)
        if variant.has_run_time_sizes:
            for array, shape in zip(outputs, variant.output_shapes(extents)):
                array.shape = tuple(shape)
        return outputs


class GpuArray:
    """A dense output in the GPU's memory, for `torch.from_dlpack` and the like.

    The memory lasts as long as this object or any tensor made from it. `np.asarray` copies it.
    """

    def __init__(self, model: Model, shape: Sequence[int], dtype: np.dtype) -> None:
        self.shape, self.dtype, self._library = tuple(shape), dtype, model._library
        self._handle, nbytes = c_void_p(), math.prod(shape) * dtype.itemsize
        _checked(self._library.gpu.allocate, model._context, nbytes, ctypes.byref(self._handle))
        weakref.finalize(self, self._library.free_tensor, self._handle).atexit = False
        self.address: int = ctypes.cast(self._handle, POINTER(c_size_t))[0]

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, 0

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: Any = None,
        dl_device: Any = None,
        copy: Any = None,
    ) -> Any:
        """The values are complete, so the consumer's `stream` has nothing to wait for."""
        wanted = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if wanted == (_DL_CPU, 0) and copy is not False:
            return _capsule_of(np.asarray(self), max_version)
        if wanted != self.__dlpack_device__() or copy:
            raise BufferError("a GpuArray can only be shared on its GPU, or copied to the host")
        # NumPy makes the capsule, without reading the data. Its deleter is C code that any thread
        # may call at any time, which a callback of ctypes is not.
        layout = {
            "data": (self.address, False),
            "shape": self.shape,
            "typestr": f"<u{self.dtype.itemsize}",
            "version": 3,
        }
        view = SimpleNamespace(owner=self, __array_interface__=layout)
        capsule = _capsule_of(np.asarray(view), max_version)
        tensor, kind = _tensor_in(capsule), self.dtype.name.rstrip("0123456789")
        tensor.device_type, tensor.device_id = wanted
        if self.dtype.name not in _SUB_BYTE_TYPES:  # those go as a byte each
            tensor.code = _DL_TYPE_CODES[kind]
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a GpuArray cannot be brought to the host without a copy")
        array = _empty(self.shape, self.dtype)
        _checked(self._library.gpu.read, self._handle, array.ctypes.data, array.nbytes)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a GpuArray cannot be copied or pickled; np.asarray copies it to the host")

    def __repr__(self) -> str:
        return f"<qcompile GpuArray {self.dtype} {list(self.shape)}>"


class _BorrowedTensor:
    """An input on the GPU. It holds the capsule unconsumed, so dropping it releases the tensor."""

    def __init__(self, model: Model, value: Any, name: str) -> None:
        if device := value.__dlpack_device__()[1]:
            raise ValueError(
                f"{name!r} is on GPU {device}, but the model is on GPU 0; "
                "CUDA_VISIBLE_DEVICES chooses its GPU"
            )
        # The producer makes the context's stream wait for whatever still writes the tensor.
        stream = model._library.gpu.stream(model._context)
        self._model, self._capsule = model, _capsule_of(value, (1, 0), stream=stream)
        tensor = _tensor_in(self._capsule)
        self.address, self.ndim = (tensor.data or 0) + tensor.byte_offset, tensor.ndim
        self.shape = tuple(tensor.shape[axis] for axis in range(self.ndim))
        kind = next((k for k, code in _DL_TYPE_CODES.items() if code == tensor.code), None)
        try:
            self.dtype = _dtype(kind if kind == "bool" else f"{kind}{tensor.bits * tensor.lanes}")
        except TypeError:
            raise TypeError(
                f"{name!r} has DLPack's type {tensor.code}, which no port has"
            ) from None
        for axis, extent in enumerate(self.shape if tensor.strides and all(self.shape) else ()):
            if extent > 1 and tensor.strides[axis] != math.prod(self.shape[axis + 1 :]):
                raise ValueError(f"{name!r} is not contiguous; on a GPU it must be, in C order")

    def __bool__(self) -> bool:
        """The value of a flag that chooses the variant."""
        flag, model = ctypes.c_bool(), self._model
        _checked(model._library.gpu.read_input, model._context, ctypes.byref(flag), self.address, 1)
        return flag.value


class _DLTensor(ctypes.Structure):
    """`DLTensor` of dlpack.h."""

    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int), ("device_id", c_int), ("ndim", c_int)),
        *(("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)),
        *(("shape", POINTER(ctypes.c_int64)), ("strides", POINTER(ctypes.c_int64))),
        ("byte_offset", ctypes.c_uint64),
    )


def _is_on_a_gpu(value: Any) -> bool:
    device = getattr(value, "__dlpack_device__", None)
    return type(value) is not np.ndarray and bool(device and device()[0] in _DL_ON_A_GPU)


def _capsule_of(producer: Any, max_version: Any, **options: int) -> Any:
    try:
        return producer.__dlpack__(max_version=max_version, **options)
    except TypeError:  # it is older than DLPack 1.0
        return producer.__dlpack__(**options)


def _tensor_in(capsule: Any) -> _DLTensor:
    def python(name: str, result: type, *arguments: type) -> Any:
        return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))

    name = python("PyCapsule_GetName", c_char_p)(capsule)
    address = python("PyCapsule_GetPointer", c_void_p, c_char_p)(capsule, name)
    if name == b"dltensor":
        return _DLTensor.from_address(address)
    if name != b"dltensor_versioned" or ctypes.c_uint32.from_address(address).value != 1:
        raise BufferError("a tensor's capsule is used already, or of a DLPack after version 1")
    return _DLTensor.from_address(address + _DL_VERSIONED_HEADER_BYTES)


def _checked(function: Callable[..., int], *arguments: object) -> None:
    if status := function(*arguments, error := ErrorText()):
        raise call_error(status, error.value)


def _simple_call(
    call: Callable[..., int], context: int, signature: Signature
) -> Callable[[Any], np.ndarray | None] | None:
    """A call without loops, for a model of one input and one output, as the smallest ones are.

    It gives None for anything but an array that the first variant takes.
    """
    inputs, outputs = signature.ports[0]
    if len(inputs) != 1 or len(outputs) != 1 or _key(inputs) not in signature.by_inputs:
        return None
    variant, handle = signature.by_inputs[_key(inputs)], c_void_p.from_param(context)
    index, pack, (shape, dtype), ndarray = variant.index, variant.pack, variant.key, np.ndarray
    output_shape, output_dtype = variant.outputs[0].shape, variant.outputs[0].dtype

    def run(x: Any) -> np.ndarray | None:
        if type(x) is not ndarray or x.dtype is not dtype or x.shape != shape:
            return None
        x, y, error = _as_array(x, None, "C"), _empty(output_shape, output_dtype), ErrorText()
        buffers = pack(_word_at(id(x) + _DATA_OFFSET).value, _word_at(id(y) + _DATA_OFFSET).value)
        if status := call(handle, index, buffers, error):
            raise call_error(status, error.value)
        return y

    return run


class Signature:
    """The inputs that a library takes, from its description."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        variants = [_Variant(*pair) for pair in enumerate(description["variants"])]
        self.ports = tuple((variant.inputs, variant.outputs) for variant in variants)
        self.by_inputs = {v.key: v for v in reversed(variants) if not v.has_run_time_sizes}
        self._sized = [variant for variant in variants if variant.has_run_time_sizes]
        self.input_names = dict.fromkeys(port.name for port in variants[0].inputs)
        self.input_order = [*self.input_names]
        self.output_names = [port.name for port in variants[0].outputs]
        self._input_aliases, self.output_aliases = (
            {port.alias: port.name for port in ports if port.alias} for ports in self.ports[0]
        )

    def in_order(self, inputs: Mapping[str, ArrayLike]) -> list[ArrayLike]:
        if type(inputs) is dict and [*inputs] == self.input_order:
            return [*inputs.values()]
        if not isinstance(inputs, Mapping):
            raise TypeError(f"run takes a dict of arrays with the keys {[*self.input_names]}")
        named = {self._input_aliases.get(key, key): value for key, value in inputs.items()}
        if len(named) != len(inputs) or named.keys() != self.input_names.keys():
            raise ValueError(f"got the inputs {[*inputs]}; expected {[*self.input_names]}")
        return [named[name] for name in self.input_names]

    def by_name(self, outputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        named: dict[str, np.ndarray] = {}
        if self.output_aliases:
            named = _Outputs()
            named.names = self.output_aliases
        if len(outputs) == 1:  # several times faster
            named[self.output_names[0]] = outputs[0]
        else:
            named.update(zip(self.output_names, outputs))
        return named

    def variant_for(self, arrays: Sequence[np.ndarray]) -> _Variant:
        if variant := self.by_inputs.get(_key(arrays)):
            return variant
        for variant in self._sized:
            fits = len(arrays) == len(variant.inputs) and all(map(_fits, arrays, variant.inputs))
            if fits and all(bool(arrays[index]) == value for index, value in variant.flags):
                return variant
        raise self.mismatch(arrays)

    def mismatch(self, arrays: Sequence[np.ndarray]) -> Exception:
        ports = self.ports[0][0]
        if len(arrays) != len(ports):
            return TypeError(f"got {len(arrays)} inputs; expected {len(ports)}: {_listed(ports)}")
        for port, array in zip(ports, arrays):
            if array.dtype != port.dtype:
                return TypeError(f"got {port.name!r} of dtype {array.dtype}; expected {port.dtype}")
        for variant in self._sized:
            for index, axis in variant.cache_axes:
                port, shape = variant.inputs[index], arrays[index].shape
                if len(shape) == len(port.shape) and shape[axis] > (room := port.shape[axis][-1]):
                    return ValueError(
                        f"the cache is full: {port.name!r} has {shape[axis]} positions, but there "
                        f"is room for {room}; reset the model, or compile it with a wider range"
                    )
        got = ", ".join(f"{p.name!r} of shape {list(a.shape)}" for p, a in zip(ports, arrays))
        shapes = (", ".join(shape_text(p.shape) for p in inputs) for inputs, _ in self.ports)
        return ValueError(f"got {got}; expected {' or '.join(shapes)}")


class _Interface(ctypes.Structure):
    """`qc_interface` of the C runtime."""

    _fields_ = (
        ("description", POINTER(c_char_p)),
        ("open", CFUNCTYPE(c_int, c_int, POINTER(c_void_p), c_char_p)),
        ("share", CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_void_p), c_char_p)),
        ("close", CFUNCTYPE(None, c_void_p)),
        ("call", CFUNCTYPE(c_int)),  # declared arguments would double its cost
        ("clear_state", CFUNCTYPE(None, c_void_p)),
        ("thread_count", CFUNCTYPE(c_int, c_void_p)),
        ("level_name", CFUNCTYPE(c_char_p, c_void_p)),
        ("step_count", CFUNCTYPE(c_int, c_void_p, c_int)),
        ("time_steps", CFUNCTYPE(c_int, c_void_p, c_int, c_char_p, c_void_p, POINTER(c_char))),
        ("measure", CFUNCTYPE(ctypes.c_double, c_void_p, c_int, c_size_t)),
        # Libraries of format 1 may end here.
        ("resolve", CFUNCTYPE(c_int)),
        ("call_sized", CFUNCTYPE(c_int)),
    )


class _GpuInterface(ctypes.Structure):
    """`qcompile_gpu_interface` of cuda/tensors.c."""

    _fields_ = (
        ("stream", CFUNCTYPE(c_void_p, c_void_p)),
        ("call", CFUNCTYPE(c_int, c_void_p, c_int, c_char_p, c_void_p, c_char_p)),
        ("read_input", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_char_p)),
        ("allocate", CFUNCTYPE(c_int, c_void_p, c_size_t, c_void_p, c_char_p)),
        ("read", CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t, c_char_p)),
        ("free", CFUNCTYPE(None, c_void_p)),
    )


class _Outputs(dict[str, np.ndarray]):
    """Arrays by name, which can be looked up by alias too."""

    __slots__ = ("names",)
    names: Mapping[str, str]

    def __missing__(self, alias: str) -> np.ndarray:
        return self[self.names[alias]]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _dtype(name: str) -> np.dtype:
    """NumPy lacks bfloat16, int4 and the like. Without ml_dtypes, such a port takes their bits."""
    if name not in ("bfloat16", *_SUB_BYTE_TYPES):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        return np.dtype("uint16" if name == "bfloat16" else "uint8")
    return np.dtype(getattr(ml_dtypes, name))


def _port(described: Mapping[str, Any]) -> Port:
    shape = tuple(
        x if isinstance(x, int) else range(x["low"], x["high"] + 1) for x in described["shape"]
    )
    dtype = _dtype(described["dtype"])
    encoding = described["scale"], described["zero_point"]
    return Port(described["name"], shape, dtype, *encoding, described["alias"])


def _fits(array: np.ndarray, port: Port) -> bool:
    if array.dtype != port.dtype or array.ndim != len(port.shape):
        return False
    for extent, allowed in zip(array.shape, port.shape):
        if extent != allowed and (type(allowed) is int or extent not in allowed):
            return False
    return True


def shape_text(shape: Sequence[int | range]) -> str:
    """A port's shape as messages show it, such as [1, 1..256]."""
    return f"[{', '.join(f'{x[0]}..{x[-1]}' if isinstance(x, range) else str(x) for x in shape)}]"


class _Variant:
    def __init__(self, index: int, described: Mapping[str, Any]) -> None:
        self.index = index
        self.inputs, self.outputs = (
            tuple(_port(p) for p in described[side]) for side in ("inputs", "outputs")
        )
        self.key = _key(self.inputs)
        self.pack = struct.Struct(f"{len(self.inputs) + len(self.outputs)}P").pack
        self.has_run_time_sizes = "dimensions" in described
        self.flags = described.get("flags", ())  # inputs, and the values that choose it
        self.cache_axes = described.get("cache_axes", ())  # inputs, and axes as long as a state
        # The C runtime takes the extents of all ports in a row.
        ends = [0, *accumulate(len(port.shape) for port in self.inputs + self.outputs)]
        self.extents = ctypes.c_int64 * ends[-1]
        self._output_spans = [*map(slice, ends, ends[1:])][len(self.inputs) :]

    def output_shapes(self, extents: Any) -> list[list[int]]:
        return [extents[span] for span in self._output_spans]


class _Library:
    """An open shared library. It is closed after its last context."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The system's loader crashes on a truncated file, runs a foreign one, and says that one
        # of another architecture does not exist.
        _expect_architecture(path, target := describe(path)["target"])
        try:
            name = _name_for_loader(path)
            handle = ctypes.CDLL(name)
        except OSError as error:
            _expect_platform(path, target["triple"])
            raise LoadError(f"{path}: cannot load it: {str(error).rpartition(': ')[2]}") from None
        except UnicodeDecodeError:  # of the loader's message, which quotes a symbol's name
            raise LoadError(f"{path}: the library is truncated or damaged") from None
        weakref.finalize(self, _ctypes.dlclose, handle._handle).atexit = False
        try:
            self.interface = _Interface.in_dll(handle, INTERFACE_SYMBOL)
        except ValueError:
            raise LoadError(f"{path}: {_FOREIGN}") from None
        is_gpu = hasattr(handle, GPU_INTERFACE_SYMBOL)
        self.gpu: Any = _GpuInterface.in_dll(handle, GPU_INTERFACE_SYMBOL) if is_gpu else None
        # The description is read from the loaded library, since the file may have been replaced.
        self.signature = Signature(json.loads(self.interface.description[0]))

    def new_context(self, create: Callable[..., int], *arguments: object) -> int:
        context, error = c_void_p(), ErrorText()
        create(*arguments, ctypes.byref(context), error)
        if context.value is None:
            raise LoadError(f"{self.path}: {error.value.decode(errors='replace')}")
        return context.value

    def free_context(self, context: int) -> None:
        self.interface.close(context)

    def free_tensor(self, handle: c_void_p) -> None:
        self.gpu.free(handle)


def thread_count(threads: int | None) -> int:
    """Validates a thread count, and returns it for the C runtime, where 0 means the default."""
    if threads is not None and not 1 <= operator.index(threads) <= MOST_THREADS:
        raise ValueError(f"threads is {threads}, but must be from 1 to {MOST_THREADS}")
    return int(threads or 0)


def call_error(status: int, text: bytes | bytearray) -> Exception:
    return (OSError if status == _NO_RESOURCES else ValueError)(text.decode(errors="replace"))


def host_architecture() -> str:
    """The architecture of this process, which may be a 32-bit one on a 64-bit kernel."""
    machine = platform.machine().lower()
    wide = struct.calcsize("P") == 8
    if machine in ("aarch64", "arm64", "armv8l", "armv7l"):
        return "aarch64" if wide else "armv7"
    if machine in ("x86_64", "amd64"):
        return "x86_64" if wide else "i686"
    return machine


def _expect_architecture(path: Path, target: Mapping[str, str]) -> None:
    needed = f"{target['triple'].partition('-')[0]} Linux"
    system = platform.system().replace("Android", "Linux")
    if (found := f"{host_architecture()} {system}") != needed:
        raise LoadError(
            f"{path}: the target {target['name']} needs {needed}, and this Python runs on {found}; "
            "compile for another --target, or run it on another --device"
        )


def _expect_platform(path: Path, triple: str) -> None:
    """Explains a failed load. It is not checked before, since some systems have two C libraries."""
    needed = next((name for name in ("musl", "android") if name in triple), "glibc")
    found = "glibc" if platform.libc_ver()[0] == "glibc" else "musl"
    found = "android" if hasattr(sys, "getandroidapilevel") else found
    if found != needed:
        raise LoadError(
            f"{path}: the library is for {needed}, and this Python uses {found}; "
            f"compile with --platform {found}"
        ) from None


def _key(inputs: Sequence[Port | np.ndarray]) -> tuple[object, ...]:
    return tuple(part for each in inputs for part in (each.shape, each.dtype))


def _listed(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name!r} {port.dtype} {shape_text(port.shape)}" for port in ports)


def _name_for_loader(path: Path) -> str:
    """A spelling of `path` that is particular to the file that is there now.

    Given a name that it has seen, `dlopen` returns the library already loaded, even if the file was
    replaced. So the name spells out the inode number in binary, as "./" and "/".
    """
    path = path.resolve()
    inode = f"{path.stat().st_ino:b}".replace("1", "./").replace("0", "/")
    return f"{path.parent}/{inode}{path.name}"


class ElfFile:
    """The sections of a little-endian ELF file. Their table comes last, so truncation shows."""

    def __init__(self, file: BinaryIO) -> None:
        layouts = {  # a word's size, and the fields of the file's header and of a section's
            b"\x7fELF\x01\x01": (4, "<32xI10xHHH", "<I8xIII"),
            b"\x7fELF\x02\x01": (8, "<40xQ10xHHH", "<I12xQQQ"),
        }
        if (layout := layouts.get(magic := file.read(6))) is None:
            raise LoadError(_ARCHIVE if magic == b"!<arch" else _FOREIGN)
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        self.word_bytes, header, entry = layout
        start, stride, count, names_at = struct.unpack(header, self._at(0, struct.calcsize(header)))
        table = self._at(start, stride * count)
        entries = [struct.unpack_from(entry, table, i * stride) for i in range(count)]
        names = self._at(*entries[names_at][2:]) if entries else b""
        # By name: the address, the offset in the file and the size.
        self.sections: dict[str, tuple[int, int, int]] = {
            names[name : names.index(0, name)].decode("latin-1"): (address, offset, size)
            for name, address, offset, size in entries
        }

    def read(self, section: str) -> bytes:
        if section not in self.sections:
            raise LoadError(_FOREIGN)
        return self._at(*self.sections[section][1:])

    def _at(self, offset: int, count: int) -> bytes:
        if offset + count > self._size:
            raise ValueError("past the end of the file")
        self._file.seek(offset)
        return self._file.read(count)
