"""Runs kernels that a test writes in CUDA C++ or PTX, through the stand-in driver."""

from dataclasses import dataclass

import numpy as np

# Runs in the stand-in's process. An array is passed by its address, and anything else by value.
_LAUNCHER = """
from ctypes import CDLL, addressof, byref, c_char_p, c_size_t, c_void_p
import numpy as np
cuda, (ptx, launches), result = CDLL("libcuda.so.1"), arguments, []
def call(name, *given):
    assert not getattr(cuda, name)(*given), name
def create(name, *given):
    call(name, byref(handle := c_void_p()), *given)
    return handle
call("cuInit", 0)
call("cuCtxPushCurrent_v2", create("cuDevicePrimaryCtxRetain", 0))
module, stream = create("cuModuleLoadData", c_char_p(ptx)), create("cuStreamCreate", 1)
for name, values, grid, block, shared_bytes, unwritten in launches:
    pointers, arrays = [], []
    for i, value in enumerate(values):
        if isinstance(value, bytes):
            pointers.append(np.frombuffer(value, np.uint8).ctypes.data)
            continue
        host, size = c_void_p(value.ctypes.data), c_size_t(value.nbytes)
        device = create("cuMemAlloc_v2", size)
        if i not in unwritten:
            call("cuMemcpyHtoDAsync_v2", device, host, size, stream)
        pointers.append(addressof(device))
        arrays.append((value, (host, device, size)))
    kernel = create("cuModuleGetFunction", module, name.encode())
    pointers = (c_void_p * len(pointers))(*pointers)
    call("cuLaunchKernel", kernel, *grid, *block, shared_bytes, stream, pointers, None)
    for _, copy in arrays:
        call("cuMemcpyDtoHAsync_v2", *copy, stream)
    call("cuStreamSynchronize", stream)
    result.append([value for value, _ in arrays])
"""


@dataclass(frozen=True)
class HandwrittenLaunch:
    kernel: str
    values: tuple  # arrays, and NumPy scalars for what is passed by value
    grid: tuple = (1, 1, 1)
    block: tuple = (32, 1, 1)
    shared_bytes: int = 0
    unwritten: tuple = ()  # the positions of arrays that are allocated but not uploaded


def kernel(name, parameters, body):
    return f'extern "C" __global__ void {name}({parameters}) {{ int t = threadIdx.x; {body} }}\n'


def launch(stand_in, ptx, *launches):
    """For each launch, what its arrays hold afterwards."""

    def plain(each):
        values = [v.copy() if isinstance(v, np.ndarray) else v.tobytes() for v in each.values]
        return each.kernel, values, each.grid, each.block, each.shared_bytes, each.unwritten

    return stand_in.evaluate(_LAUNCHER, ptx, list(map(plain, launches)))
