"""What a framework on the GPU would do, for code that runs beside the stand-in driver.

The tensors' capsules are read and written by NumPy, and only their device is changed here.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np

driver = ctypes.CDLL("libcuda.so.1")
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def count(what):
    return c_int.in_dll(driver, f"stand_in_{what}").value


def enter():
    """Makes the primary context current, and returns a stream of the framework's own."""
    context, stream = c_void_p(), c_void_p()
    driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    driver.cuCtxPushCurrent_v2(context)
    driver.cuStreamCreate(byref(stream), 1)
    return stream


def device_in(capsule, versioned):
    """A capsule's `DLDevice`, in place."""
    address = _pointer_in(capsule, b"dltensor_versioned" if versioned else b"dltensor")
    return (c_int * 2).from_address(address + 32 * versioned + 8)


class FrameworkTensor:
    """An array whose upload is queued on `stream`, and not waited for."""

    def __init__(self, array, stream, offset=0, device=0, versioned=True):
        self.host, self.stream, self.device, self.versioned = array, stream, device, versioned
        memory, size = c_void_p(), c_size_t(array.nbytes)
        driver.cuMemAlloc_v2(byref(memory), c_size_t(array.nbytes + offset + 1))
        self.address = memory.value + offset
        driver.cuMemcpyHtoDAsync_v2(
            c_void_p(self.address), c_void_p(array.ctypes.data), size, stream
        )

    def __dlpack_device__(self):
        return 2, self.device

    def __dlpack__(self, stream, **newer):
        if newer and not self.versioned:
            raise TypeError("unexpected keyword argument")
        driver.cuEventCreate(byref(event := c_void_p()), 0)
        driver.cuEventRecord(event, self.stream)
        driver.cuStreamWaitEvent(c_void_p(stream), event, 0)
        driver.cuEventDestroy_v2(event)
        layout = self.host.__array_interface__ | {"data": (self.address, False)}
        view = np.asarray(SimpleNamespace(owner=self, __array_interface__=layout))
        capsule = view.__dlpack__(**newer)
        device_in(capsule, self.versioned)[:] = self.__dlpack_device__()
        return capsule


class TakenTensor:
    """A tensor that shares an array's memory, as `from_dlpack` makes it."""

    def __init__(self, array, stream, versioned=True):
        capsule = array.__dlpack__(stream=stream.value, max_version=(1, 0) if versioned else None)
        device, self.stream = device_in(capsule, versioned), stream
        assert tuple(device) == array.__dlpack_device__() == (2, 0)
        device[0] = 1  # or NumPy would not take it
        self._view = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))

    def download(self):
        assert self._view.flags.c_contiguous
        array = np.empty(self._view.shape, self._view.dtype)
        ends = c_void_p(array.ctypes.data), c_void_p(self._view.ctypes.data)
        driver.cuMemcpyDtoHAsync_v2(*ends, c_size_t(array.nbytes), self.stream)
        driver.cuStreamSynchronize(self.stream)
        return array
