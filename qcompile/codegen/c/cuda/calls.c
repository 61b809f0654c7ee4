/* A call on a GPU, with its inputs and outputs in the host's memory or in the GPU's. */
#include "context.h"

/* Kernels load whole vectors, and may take any tensor to be aligned like those in the arena. */
enum { KERNEL_ALIGNMENT = 64 };

enum qc_whereabouts { QC_ON_HOST, QC_ON_DEVICE, QC_ON_EITHER };

typedef struct {
  int variant;
  void *const *buffers;
  int64_t *extents; /* may be NULL if the variant's sizes are fixed */
  int64_t *times;
  enum qc_whereabouts buffers_are;
} qc_request;

static const qc_sizing *sizing_of(int variant) { return qc_model.levels->variants[variant].sizing; }

static qcompile_status use_sizes(qc_context *context, int variant, const int64_t *extents,
                                 qcompile_error *error) {
  if (qc_sizes_fit(&context->sizes, sizing_of(variant), extents)) return QCOMPILE_OK;
  return qc_set_sizes(&context->sizes, sizing_of(variant), variant, extents, error);
}

qcompile_status qc_resolve(qc_context *context, int variant, int64_t *extents,
                           qcompile_error *error) {
  qc_lock(&context->call_lock);
  qcompile_status status = use_sizes(context, variant, extents, error);
  if (!status) qc_write_output_extents(&context->sizes, false, extents);
  qc_unlock(&context->call_lock);
  return status;
}

static void count_bytes(const qc_request *call, size_t *bytes) {
  const qcompile_port *ports = qc_model.ports[call->variant];
  for (int i = 0, first = 0; i < qc_port_count(); first += ports[i++].rank)
    bytes[i] =
        sizing_of(call->variant) ? qc_bytes_at(&ports[i], call->extents + first) : ports[i].bytes;
}

/* Asks the driver, since a kernel that touches other memory breaks the process's CUDA context. */
static qcompile_status locate(qc_executor *executor, enum qc_whereabouts allowed, int port,
                              const void *data, bool *on_device, qcompile_error *error) {
  int kind = 0, ordinal = 0, managed = 0;
  int attributes[] = {QC_CUDA_MEMORY_TYPE, QC_CUDA_DEVICE_ORDINAL, QC_CUDA_IS_MANAGED};
  void *values[] = {&kind, &ordinal, &managed};
  if (QC_DO(executor, cuPointerGetAttributes, 3, attributes, values, data))
    return qc_driver_status(executor->cuda, executor->failure, error);
  *on_device = kind == QC_CUDA_DEVICE_MEMORY && !(managed && allowed == QC_ON_HOST);
  const qcompile_status bad = QCOMPILE_BAD_ARGUMENT;
  const char *name = qc_model.ports[0][port].name;
  if (!*on_device && allowed == QC_ON_DEVICE)
    return qc_fail(error, bad, "the data of \"%s\" is not in a GPU's memory", name);
  /* Such a call has no stream of the caller's, so it could not wait for what writes the data. */
  if (*on_device && allowed == QC_ON_HOST)
    return qc_fail(error, bad, "the data of \"%s\" is in a GPU's memory, which only the function "
                   "that ends in _run_on_device takes", name);
  if (*on_device && ordinal != QC_GPU_ORDINAL)
    return qc_fail(error, bad,
                   "the data of \"%s\" is on GPU %d, but the model is on GPU %d; "
                   "CUDA_VISIBLE_DEVICES chooses its GPU",
                   name, ordinal, QC_GPU_ORDINAL);
  return QCOMPILE_OK;
}

/* Chooses where the kernels find each port, and brings the inputs there. */
static qcompile_status place_ports(qc_executor *executor, const qc_request *call, void **places,
                                   bool *on_device, qcompile_error *error) {
  size_t bytes[qc_port_count()];
  count_bytes(call, bytes);
  for (int i = 0; i < qc_port_count(); i++) {
    void *given = call->buffers[i];
    places[i] = executor->context->ports + qc_port_offset(call->variant, i);
    if (!bytes[i]) continue;
    qcompile_status status = locate(executor, call->buffers_are, i, given, &on_device[i], error);
    if (status) return status;
    if (on_device[i] && (uintptr_t)given % KERNEL_ALIGNMENT == 0)
      places[i] = given;
    else if (i < qc_model.inputs && on_device[i])
      qc_execute_copy(executor, places[i], given, bytes[i]);
    else if (i < qc_model.inputs)
      QC_DO(executor, cuMemcpyHtoDAsync, places[i], given, bytes[i], executor->stream);
  }
  return QCOMPILE_OK;
}

static void deliver_outputs(qc_executor *executor, const qc_request *call, void *const *places,
                            const bool *on_device) {
  size_t bytes[qc_port_count()];
  count_bytes(call, bytes);
  for (int i = qc_model.inputs; i < qc_port_count(); i++) {
    if (!bytes[i] || places[i] == call->buffers[i]) continue;
    if (on_device[i])
      qc_execute_copy(executor, call->buffers[i], places[i], bytes[i]);
    else
      QC_DO(executor, cuMemcpyDtoHAsync, call->buffers[i], places[i], bytes[i], executor->stream);
  }
}

static qcompile_status run_steps(qc_executor *executor, const qc_request *call,
                                 qcompile_error *error) {
  if (!call->times) return qc_queue_variant(executor, call->variant, error);
  qc_await_stream(executor); /* so that the first step's time has no copy in it */
  qc_routine routine = qc_model.levels->variants[call->variant].routine;
  return qc_take_steps(executor, routine, &executor->memory, call->times, error);
}

static qcompile_status run_request(qc_context *context, const qc_request *call, qc_handle stream,
                                   qcompile_error *error) {
  const qc_variant *variant = &qc_model.levels->variants[call->variant];
  void *places[qc_port_count()];
  bool on_device[qc_port_count()];
  qc_executor work;
  qc_begin_work(&work, context, stream);
  work.memory.caller = places;
  qcompile_status status = QCOMPILE_OK;
  if (variant->sizing) status = use_sizes(context, call->variant, call->extents, error);
  if (!status && variant->sizing) status = qc_expect_room(&context->sizes, call->extents, error);
  if (!status) status = place_ports(&work, call, places, on_device, error);
  if (!status) status = run_steps(&work, call, error);
  if (!status) status = qc_driver_status(work.cuda, work.failure, error);
  if (!status) status = qc_finish_call(&work, variant, &work.memory, error);
  if (!status && variant->sizing) qc_write_output_extents(&context->sizes, true, call->extents);
  if (!status) deliver_outputs(&work, call, places, on_device);
  if (call->buffers_are != QC_ON_DEVICE) qc_await_stream(&work);
  return qc_end_work(&work, status, error);
}

/* In the host's memory */

qcompile_status qc_call_sized(qc_context *context, int variant, void *const *buffers,
                              int64_t *extents, int64_t *times, qcompile_error *error) {
  qc_request call = {variant, buffers, extents, times, QC_ON_HOST};
  return run_request(context, &call, context->stream, error);
}

qcompile_status qc_time_steps(qc_context *context, int variant, void *const *buffers,
                              int64_t *times, qcompile_error *error) {
  return qc_call_sized(context, variant, buffers, NULL, times, error);
}

qcompile_status qc_call(qc_context *context, int variant, void *const *buffers,
                        qcompile_error *error) {
  return qc_time_steps(context, variant, buffers, NULL, error);
}

/* In the GPU's memory */

qcompile_status qc_call_anywhere(qc_context *context, int variant, void *const *buffers,
                                 int64_t *extents, qcompile_error *error) {
  qc_request call = {variant, buffers, extents, NULL, QC_ON_EITHER};
  return run_request(context, &call, context->stream, error);
}

static qcompile_status queue_call(qc_context *context, int variant, void *const *buffers,
                                  int64_t *extents, void *stream, qcompile_error *error) {
  qc_request call = {variant, buffers, extents, NULL, QC_ON_DEVICE};
  return run_request(context, &call, stream, error);
}

static bool chooses_variant(int input) {
  for (int v = 0; v < qc_model.variant_count; v++)
    for (int i = 0; i < qc_model.levels->variants[v].flag_count; i++)
      if (qc_model.levels->variants[v].flags[i].input == input) return true;
  return false;
}

static qcompile_status read_flag(qc_context *context, int input, const void *data, void *stream,
                                 char *flag, qcompile_error *error) {
  qc_executor work;
  qc_begin_work(&work, context, stream);
  qcompile_status status = locate(&work, QC_ON_DEVICE, input, data, &(bool){0}, error);
  if (!status) status = qc_read_back(&work, flag, data, 1, error);
  return qc_end_work(&work, status, error);
}

qcompile_status qc_call_on_device(qc_context *context, const qcompile_input *inputs,
                                  const qcompile_output *outputs, qcompile_shape *shapes,
                                  void *stream, qcompile_error *error) {
  qcompile_input readable[qc_model.inputs + 1]; /* with the flags in the host's memory */
  char flags[qc_model.inputs + 1];
  qcompile_status status = QCOMPILE_OK;
  for (int i = 0; !status && context && inputs && i < qc_model.inputs; i++) {
    readable[i] = inputs[i];
    if (!inputs[i].data || !chooses_variant(i)) continue;
    status = read_flag(context, i, inputs[i].data, stream, &flags[i], error);
    readable[i].data = &flags[i];
  }
  int variant;
  if (!status) status = qc_find_variant(context, inputs ? readable : NULL, &variant, error);
  if (status) return status;
  return qc_call_variant(context, variant, inputs, outputs, shapes, queue_call, stream, error);
}
