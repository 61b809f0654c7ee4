/* Finding NVIDIA's driver and a GPU, and saying what is wrong with them. */
#include "driver.h"

#include "os/os.h"

static qcompile_status open_driver(qc_driver *cuda, qcompile_error *error) {
  const char *reason;
  /* Never closed: the driver has threads of its own. */
  void *library = qc_open_shared_library("libcuda.so.1", &reason);
  if (!library)
    return qc_fail(error, QCOMPILE_UNSUPPORTED,
                   "the target %s needs NVIDIA's driver, which cannot be loaded (%s)",
                   qc_model.target, reason);
  const char *missing = NULL;
#define QC_FIND(name, suffix, ...)                                                                 \
  if (!(cuda->name = qc_find_symbol(library, #name #suffix))) missing = #name #suffix;
  QC_DRIVER_FUNCTIONS(QC_FIND)
  int version = 0;
  if (cuda->cuDriverGetVersion && !cuda->cuDriverGetVersion(&version) && version < QC_OLDEST_DRIVER)
    return qc_fail(error, QCOMPILE_UNSUPPORTED,
                   "NVIDIA's driver is too old: it supports CUDA %d.%d, and the library needs %d.0",
                   version / 1000, version % 1000 / 10, QC_OLDEST_DRIVER / 1000);
  if (missing) return qc_fail(error, QCOMPILE_UNSUPPORTED, "NVIDIA's driver lacks %s", missing);
  return QCOMPILE_OK;
}

static int query(const qc_driver *cuda, qc_gpu *gpu) {
  QC_TRY(cuda->cuInit(0));
  QC_TRY(cuda->cuDeviceGet(&gpu->device, QC_GPU_ORDINAL));
  QC_TRY(cuda->cuDeviceGetName(gpu->name, sizeof gpu->name - 1, gpu->device));
  QC_TRY(cuda->cuDeviceGetAttribute(&gpu->integrated, QC_CUDA_INTEGRATED, gpu->device));
  QC_TRY(cuda->cuDeviceGetAttribute(&gpu->major, QC_CUDA_CAPABILITY_MAJOR, gpu->device));
  return cuda->cuDeviceGetAttribute(&gpu->minor, QC_CUDA_CAPABILITY_MINOR, gpu->device);
}

qcompile_status qc_find_gpu(qc_driver *cuda, qc_gpu *gpu, qcompile_error *error) {
  qcompile_status status = open_driver(cuda, error);
  if (!status) status = qc_driver_status(cuda, query(cuda, gpu), error);
  if (status || gpu->major * 10 + gpu->minor >= qc_code.capability) return status;
  return qc_fail(error, QCOMPILE_UNSUPPORTED,
                 "the GPU %s has compute capability %d.%d, and the target %s needs %d.%d; "
                 "compile for another --target",
                 gpu->name, gpu->major, gpu->minor, qc_model.target, qc_code.capability / 10,
                 qc_code.capability % 10);
}

/* A cubin carries over to the later GPUs of its generation, but neither to a Tegra nor from one. */
bool qc_takes_cubins(const qc_gpu *gpu) {
  enum { ORIN = 87 };
  if (gpu->major * 10 + gpu->minor == qc_code.capability) return true;
  return gpu->major == qc_code.capability / 10 && !gpu->integrated && qc_code.capability != ORIN;
}

qcompile_status qc_driver_status(const qc_driver *cuda, int result, qcompile_error *error) {
  const char *text = NULL;
  switch (result) {
  case 0:
    return QCOMPILE_OK;
  case QC_CUDA_OUT_OF_MEMORY:
    return qc_fail(error, QCOMPILE_NO_RESOURCES, "there is not enough GPU memory for the model");
  case QC_CUDA_NO_DEVICE:
    return qc_fail(error, QCOMPILE_UNSUPPORTED,
                   "NVIDIA's driver sees no GPU; check CUDA_VISIBLE_DEVICES");
  case QC_CUDA_UNSUPPORTED_PTX_VERSION:
    return qc_fail(error, QCOMPILE_UNSUPPORTED,
                   "NVIDIA's driver is too old to translate the target %s for this GPU; "
                   "upgrade it, or compile for the GPU's own --target with an NVRTC of the"
                   " driver's version",
                   qc_model.target);
  default:
    cuda->cuGetErrorString(result, &text);
    return qc_fail(error, QCOMPILE_NO_RESOURCES, "NVIDIA's driver failed with error %d: %s", result,
                   text ? text : "unknown");
  }
}
