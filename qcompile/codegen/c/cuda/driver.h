/* The part of NVIDIA's driver API that the runtime uses, so that building needs no toolkit. */
#ifndef QC_DRIVER_H
#define QC_DRIVER_H

#include <runtime.h>

/* A CUcontext, CUmodule, CUfunction, CUstream, CUevent or CUgraph(Node, Exec). A CUdeviceptr is
 * declared as a `char *`, which the 64-bit hosts pass in the same way. */
typedef void *qc_handle;

enum {
  QC_OLDEST_DRIVER = 12000, /* a cubin of CUDA 12 runs on any driver of CUDA 12 or later */
  QC_CUDA_OUT_OF_MEMORY = 2,
  QC_CUDA_NO_DEVICE = 100,
  QC_CUDA_UNSUPPORTED_PTX_VERSION = 222,
  QC_CUDA_INTEGRATED = 18, /* attributes of a device */
  QC_CUDA_CAPABILITY_MAJOR = 75,
  QC_CUDA_CAPABILITY_MINOR = 76,
  QC_CUDA_MEMORY_TYPE = 2, /* attributes of a pointer */
  QC_CUDA_IS_MANAGED = 8,
  QC_CUDA_DEVICE_ORDINAL = 9,
  QC_CUDA_DEVICE_MEMORY = 2, /* a type of memory */
  QC_CUDA_EVENT_DISABLE_TIMING = 2,
  QC_CUDA_STREAM_NON_BLOCKING = 1
};

/* CUDA_KERNEL_NODE_PARAMS_v2 */
typedef struct {
  qc_handle function;
  unsigned grid[3], block[3], shared_bytes;
  void **arguments, **extra;
  qc_handle kernel, context;
} qc_kernel_node;

/* CUDA_MEMCPY3D_v2 */
typedef struct {
  struct {
    size_t x, y, z, level;
    int memory_type;
    const void *host, *device, *array, *reserved;
    size_t pitch, height;
  } from, to;
  size_t bytes, height, depth;
} qc_copy_node;

/* Each function with the suffix that cuda.h gives its symbol, and its parameters. */
#define QC_DRIVER_FUNCTIONS(F)                                                                     \
  F(cuDriverGetVersion, , int *)                                                                   \
  F(cuGetErrorString, , int, const char **)                                                        \
  F(cuInit, , unsigned)                                                                            \
  F(cuDeviceGet, , int *, int)                                                                     \
  F(cuDeviceGetName, , char *, int, int)                                                           \
  F(cuDeviceGetAttribute, , int *, int, int)                                                       \
  F(cuDevicePrimaryCtxRetain, , qc_handle *, int)                                                  \
  F(cuDevicePrimaryCtxRelease, _v2, int)                                                           \
  F(cuCtxPushCurrent, _v2, qc_handle)                                                              \
  F(cuCtxPopCurrent, _v2, qc_handle *)                                                             \
  F(cuCtxSynchronize, , void)                                                                      \
  F(cuModuleLoadData, , qc_handle *, const void *)                                                 \
  F(cuModuleGetFunction, , qc_handle *, qc_handle, const char *)                                   \
  F(cuModuleUnload, , qc_handle)                                                                   \
  F(cuMemAlloc, _v2, char **, size_t)                                                              \
  F(cuMemFree, _v2, char *)                                                                        \
  F(cuPointerGetAttributes, , unsigned, int *, void **, const char *)                              \
  F(cuMemcpyHtoDAsync, _v2, char *, const void *, size_t, qc_handle)                               \
  F(cuMemcpyDtoHAsync, _v2, void *, const char *, size_t, qc_handle)                               \
  F(cuMemcpyDtoDAsync, _v2, char *, const char *, size_t, qc_handle)                               \
  F(cuMemsetD8Async, , char *, unsigned char, size_t, qc_handle)                                   \
  F(cuEventCreate, , qc_handle *, unsigned)                                                        \
  F(cuEventDestroy, _v2, qc_handle)                                                                \
  F(cuEventRecord, , qc_handle, qc_handle)                                                         \
  F(cuEventSynchronize, , qc_handle)                                                               \
  F(cuStreamWaitEvent, , qc_handle, qc_handle, unsigned)                                           \
  F(cuStreamCreate, , qc_handle *, unsigned)                                                       \
  F(cuStreamDestroy, _v2, qc_handle)                                                               \
  F(cuStreamSynchronize, , qc_handle)                                                              \
  F(cuLaunchKernel, , qc_handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,       \
    unsigned, qc_handle, void **, void **)                                                         \
  F(cuGraphCreate, , qc_handle *, unsigned)                                                        \
  F(cuGraphAddKernelNode, _v2, qc_handle *, qc_handle, const qc_handle *, size_t,                  \
    const qc_kernel_node *)                                                                        \
  F(cuGraphAddMemcpyNode, , qc_handle *, qc_handle, const qc_handle *, size_t,                     \
    const qc_copy_node *, qc_handle)                                                               \
  F(cuGraphInstantiateWithFlags, , qc_handle *, qc_handle, unsigned long long)                     \
  F(cuGraphLaunch, , qc_handle, qc_handle)                                                         \
  F(cuGraphDestroy, , qc_handle)                                                                   \
  F(cuGraphExecDestroy, , qc_handle)

typedef struct {
#define QC_MEMBER(name, suffix, ...) int (*name)(__VA_ARGS__);
  QC_DRIVER_FUNCTIONS(QC_MEMBER)
} qc_driver;

/* If the call fails, returns the driver's error from the enclosing function. */
#define QC_TRY(call)                                                                               \
  do {                                                                                             \
    int failure = (call);                                                                          \
    if (failure) return failure;                                                                   \
  } while (0)

/* The kernels, as the compiler built them. */

typedef struct {
  const char *cubin, *ptx;
} qc_image;

typedef struct {
  const char *name;
  int32_t image, threads;
  int32_t sizes; /* how many run-time sizes it takes */
} qc_kernel;

typedef struct {
  int32_t capability; /* 87 for 8.7 */
  size_t constant_bytes;
  int32_t image_count;
  const qc_image *images;
  int32_t kernel_count;
  const qc_kernel *kernels;
} qc_device_code;

extern const qc_device_code qc_code;

/* What a step's stage does here: it queues `blocks` blocks of a kernel. `work` has the executor
 * and the step. */
int qc_launch(int kernel, void *const *work, int32_t blocks);

/* driver.c */

enum { QC_GPU_ORDINAL = 0 };

typedef struct {
  int device, major, minor, integrated;
  char name[128];
} qc_gpu;

/* Opens the driver and finds the first visible GPU, if both suit the library. */
qcompile_status qc_find_gpu(qc_driver *cuda, qc_gpu *gpu, qcompile_error *error);
/* Whether NVIDIA promises that the GPU runs the target's machine code. */
bool qc_takes_cubins(const qc_gpu *gpu);
/* Converts the driver's result, which may be success, to a status and a message. */
qcompile_status qc_driver_status(const qc_driver *cuda, int result, qcompile_error *error);

#endif
