/* Loading a model onto a GPU, and its contexts. */
#include "context.h"

#include <stdlib.h>

enum { PORT_ALIGNMENT = 256 };

/* Every variant lays its inputs and outputs out in a row, at their greatest sizes. */
size_t qc_port_offset(int variant, int port) {
  size_t offset = 0;
  for (int i = 0; i < port; i++) {
    offset += qc_model.ports[variant][i].bytes;
    offset += -offset % PORT_ALIGNMENT;
  }
  return offset;
}

static int allocate(const qc_driver *cuda, char **address, size_t bytes) {
  return cuda->cuMemAlloc(address, bytes ? bytes : 1); /* the driver refuses zero */
}

/* The caller's own CUDA context is current again when a function returns. */
static int enter(const qc_weights *weights) {
  return weights->cuda.cuCtxPushCurrent(weights->primary);
}

static void leave(const qc_weights *weights) { weights->cuda.cuCtxPopCurrent(&(qc_handle){0}); }

/* Loading */

static int load_image(const qc_weights *weights, qc_image image, qc_handle *module) {
  if (qc_takes_cubins(&weights->gpu) && !weights->cuda.cuModuleLoadData(module, image.cubin))
    return 0;
  return weights->cuda.cuModuleLoadData(module, image.ptx);
}

static int load_kernels(qc_weights *weights) {
  qc_handle *modules = weights->handles, *kernels = modules + qc_code.image_count;
  for (int i = 0; i < qc_code.image_count; i++)
    QC_TRY(load_image(weights, qc_code.images[i], &modules[i]));
  for (int i = 0; i < qc_code.kernel_count; i++)
    QC_TRY(weights->cuda.cuModuleGetFunction(&kernels[i], modules[qc_code.kernels[i].image],
                                             qc_code.kernels[i].name));
  return 0;
}

/* The load has an arena of its own, which is freed before the context gets one. */
static int load_weights(qc_context *context) {
  qc_weights *weights = context->weights;
  const qc_driver *cuda = &weights->cuda;
  QC_TRY(load_kernels(weights));
  QC_TRY(allocate(cuda, &weights->constants, qc_code.constant_bytes));
  QC_TRY(allocate(cuda, &weights->packed, qc_model.levels->packed_bytes));
  QC_TRY(allocate(cuda, &context->arena, qc_model.levels->load_memory.shared));
  qc_executor work;
  qc_begin_work(&work, context, context->stream);
  if (qc_code.constant_bytes)
    QC_DO(&work, cuMemcpyHtoDAsync, weights->constants, qc_model.constants, qc_code.constant_bytes,
          work.stream);
  qc_take_steps(&work, qc_model.levels->load, &work.memory, NULL, NULL);
  qc_await_stream(&work);
  if (!QC_DO(&work, cuMemFree, context->arena)) context->arena = NULL;
  qc_end_work(&work, QCOMPILE_OK, NULL);
  return work.failure;
}

/* Contexts */

static int queue_reset(qc_context *context) {
  qc_executor work;
  qc_begin_work(&work, context, context->stream);
  qc_reset_states(&work, qc_model.levels, &work.memory);
  qc_end_work(&work, QCOMPILE_OK, NULL);
  return work.failure;
}

static int prepare(qc_context *context, bool first) {
  const qc_driver *cuda = &context->weights->cuda;
  QC_TRY(cuda->cuStreamCreate(&context->stream, QC_CUDA_STREAM_NON_BLOCKING));
  QC_TRY(cuda->cuEventCreate(&context->done, QC_CUDA_EVENT_DISABLE_TIMING));
  if (first) QC_TRY(load_weights(context));
  size_t most = 0;
  for (int i = 0; i < qc_model.variant_count; i++)
    if (qc_port_offset(i, qc_port_count()) > most) most = qc_port_offset(i, qc_port_count());
  QC_TRY(allocate(cuda, &context->arena, qc_model.levels->run_memory.shared));
  QC_TRY(allocate(cuda, &context->ports, most));
  /* Kernels load whole vectors of a cache, and ignore what lies behind its end. It starts as zeros,
   * as on a CPU, so that tools which look for reads of unwritten memory find only faults. */
  size_t states = qc_model.levels->state_offset, bytes = qc_model.levels->run_memory.shared - states;
  if (bytes) QC_TRY(cuda->cuMemsetD8Async(context->arena + states, 0, bytes, context->stream));
  QC_TRY(cuda->cuEventRecord(context->done, context->stream));
  return queue_reset(context);
}

static void release(qc_weights *weights) {
  if (--weights->contexts) return;
  const qc_driver *cuda = &weights->cuda;
  if (weights->primary && !enter(weights)) {
    if (weights->constants) cuda->cuMemFree(weights->constants);
    if (weights->packed) cuda->cuMemFree(weights->packed);
    for (int i = 0; i < qc_code.image_count; i++)
      if (weights->handles[i]) cuda->cuModuleUnload(weights->handles[i]);
    leave(weights);
  }
  if (weights->primary) cuda->cuDevicePrimaryCtxRelease(weights->gpu.device);
  free(weights);
}

static qcompile_status create(qc_weights *weights, bool first, int threads, qc_context **result,
                              qcompile_error *error) {
  if (threads < 0 || threads > QC_MOST_THREADS) return qc_bad_thread_count(threads, error);
  int key_length = qc_key_length();
  qc_context *context = calloc(1, sizeof *context + QC_KEPT_GRAPHS * key_length * sizeof(int64_t));
  if (!context || !qc_allocate_sizes(&context->sizes, qc_model.levels)) {
    free(context);
    return qc_no_memory(error);
  }
  for (int i = 0; i < QC_KEPT_GRAPHS; i++) context->replays[i].key = context->keys + i * key_length;
  qc_mutex_init(&context->call_lock);
  context->weights = weights;
  weights->contexts++;
  int driver_result = enter(weights);
  if (!driver_result) {
    driver_result = prepare(context, first);
    leave(weights);
  }
  qcompile_status status = qc_driver_status(&weights->cuda, driver_result, error);
  if (status)
    qc_close(context);
  else
    *result = context;
  return status;
}

qcompile_status qc_open(int threads, qc_context **result, qcompile_error *error) {
  if (!result) return qc_fail(error, QCOMPILE_BAD_ARGUMENT, "the place for the context is NULL");
  *result = NULL;
  qcompile_status status = qc_check_seal(error);
  if (status) return status;
  size_t handles = qc_code.image_count + qc_code.kernel_count;
  qc_weights *weights = calloc(1, sizeof *weights + handles * sizeof(qc_handle));
  if (!weights) return qc_no_memory(error);
  weights->contexts = 1;
  qc_driver *cuda = &weights->cuda;
  status = qc_find_gpu(cuda, &weights->gpu, error);
  if (!status)
    status = qc_driver_status(
        cuda, cuda->cuDevicePrimaryCtxRetain(&weights->primary, weights->gpu.device), error);
  if (!status) status = create(weights, true, threads, result, error);
  release(weights);
  return status;
}

qcompile_status qc_share(qc_context *other, int threads, qc_context **result,
                         qcompile_error *error) {
  if (result) *result = NULL;
  if (!other || !result) return qc_fail(error, QCOMPILE_BAD_ARGUMENT, "a context is NULL");
  return create(other->weights, false, threads, result, error);
}

void qc_close(qc_context *context) {
  if (!context) return;
  const qc_driver *cuda = &context->weights->cuda;
  if (!enter(context->weights)) {
    if (context->done) cuda->cuEventSynchronize(context->done);
    if (context->stream) cuda->cuStreamSynchronize(context->stream);
    for (int i = 0; i < QC_KEPT_GRAPHS; i++)
      if (context->replays[i].graph) cuda->cuGraphExecDestroy(context->replays[i].graph);
    if (context->done) cuda->cuEventDestroy(context->done);
    if (context->ports) cuda->cuMemFree(context->ports);
    if (context->arena) cuda->cuMemFree(context->arena);
    if (context->stream) cuda->cuStreamDestroy(context->stream);
    leave(context->weights);
  }
  release(context->weights);
  qc_mutex_destroy(&context->call_lock);
  free(context->sizes.values);
  free(context);
}

int qc_thread_count(const qc_context *context) { return context ? 1 : 0; }

const char *qc_level_name(const qc_context *context) {
  return context ? qc_model.levels->name : NULL;
}

/* A failure here is reported only if it lasts until the next call. */
void qc_clear_state(qc_context *context) {
  if (context) queue_reset(context);
}

int qc_step_count(const qc_context *context, int variant) {
  return qc_model.levels->variants[variant].routine.count;
}

double qc_measure(const qc_context *context, enum qc_peak peak, size_t bytes) { return 0; }
