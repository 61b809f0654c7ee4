/* What runtime.py needs to take and give tensors in the GPU's memory: `_GpuInterface` there. */
#include <stdlib.h>

#include "context.h"

/* A tensor's memory. It holds the CUDA context itself, since it may outlive the model. */
typedef struct {
  char *data; /* runtime.py reads this field */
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

static qcompile_status read_tensor(const qc_allocation *tensor, void *to, size_t bytes,
                                   qcompile_error *error) {
  qc_executor work = {.cuda = &tensor->cuda};
  if (bytes && !QC_DO(&work, cuCtxPushCurrent, tensor->primary)) {
    QC_DO(&work, cuCtxSynchronize); /* whoever took the tensor may have written to it */
    qc_read_back(&work, to, tensor->data, bytes, NULL);
    work.cuda->cuCtxPopCurrent(&(qc_handle){0});
  }
  return qc_driver_status(work.cuda, work.failure, error);
}

/* Reads an input that the context's stream is ordered behind. */
static qcompile_status read_input(qc_context *context, void *to, const char *from, size_t bytes,
                                  qcompile_error *error) {
  qc_executor work;
  qc_begin_work(&work, context, context->stream);
  return qc_end_work(&work, qc_read_back(&work, to, from, bytes, error), error);
}

__attribute__((visibility("default"))) const struct {
  __typeof__(stream_of) *stream;
  __typeof__(qc_call_anywhere) *call;
  __typeof__(read_input) *read_input;
  __typeof__(allocate_tensor) *allocate;
  __typeof__(read_tensor) *read;
  __typeof__(free_tensor) *free;
} qcompile_gpu_interface = {stream_of,       qc_call_anywhere, read_input,
                            allocate_tensor, read_tensor,      free_tensor};
