/* What runtime.py needs to take and give tensors in the GPU's memory: `_GpuInterface` there. */
#include <stdlib.h>

#include "context.h"

/* A tensor's memory. It holds the CUDA context itself, since it may outlive the model. */
typedef struct {
  char *data;
  qc_driver cuda;
  int device;
  qc_handle primary;
} qc_allocation;

static void free_tensor(qc_allocation *tensor) {
  const qc_driver *cuda = &tensor->cuda;
  if (tensor->data && !cuda->cuCtxPushCurrent(tensor->primary)) {
    /* Whoever took the tensor may still have work queued on it, on any stream. */
    cuda->cuCtxSynchronize();
    cuda->cuMemFree(tensor->data);
    cuda->cuCtxPopCurrent(&(qc_handle){0});
  }
  if (tensor->primary) cuda->cuDevicePrimaryCtxRelease(tensor->device);
  free(tensor);
}

static qcompile_status allocate_tensor(qc_context *context, size_t bytes, qc_allocation **result,
                                       qcompile_error *error) {
  qc_allocation *tensor = malloc(sizeof *tensor);
  if (!tensor) return qc_no_memory(error);
  *tensor = (qc_allocation){.cuda = context->weights->cuda, .device = context->weights->gpu.device};
  qc_executor work;
  qc_begin_work(&work, context, context->stream);
  QC_DO(&work, cuDevicePrimaryCtxRetain, &tensor->primary, tensor->device);
  QC_DO(&work, cuMemAlloc, &tensor->data, bytes ? bytes : 1);
  qcompile_status status = qc_end_work(&work, QCOMPILE_OK, error);
  if (status)
    free_tensor(tensor);
  else
    *result = tensor;
  return status;
}

static qc_handle stream_of(const qc_context *context) { return context->stream; }

/* Waits for the context's work, and then copies any `bytes` to the host. */
static qcompile_status wait_and_read(qc_context *context, void *to, const char *from, size_t bytes,
                                     qcompile_error *error) {
  qc_executor work;
  qc_begin_work(&work, context, context->stream);
  if (bytes) QC_DO(&work, cuMemcpyDtoHAsync, to, from, bytes, work.stream);
  qc_await_stream(&work);
  return qc_end_work(&work, QCOMPILE_OK, error);
}

__attribute__((visibility("default"))) const struct {
  __typeof__(stream_of) *stream;
  qc_runner *queue_call;
  __typeof__(wait_and_read) *wait_and_read;
  __typeof__(allocate_tensor) *allocate;
  __typeof__(free_tensor) *free;
} qcompile_gpu_interface = {stream_of, qc_queue_call, wait_and_read, allocate_tensor, free_tensor};
