/* How a GPU does what core/routines.c asks for: by queueing it on a stream. */
#include "context.h"

void qc_begin_work(qc_executor *executor, qc_context *context, qc_handle stream) {
  const qc_weights *weights = context->weights;
  qc_lock(&context->call_lock);
  *executor = (qc_executor){context, &weights->cuda, stream};
  executor->memory = (qc_memory){
      .spaces = {[QC_CONSTANTS] = weights->constants,
                 [QC_PACKED] = weights->packed,
                 [QC_ARENA] = context->arena,
                 [QC_STATE] = context->arena + qc_model.levels->state_offset,
                 [QC_SIZES] = (char *)context->sizes.values},
      .sizes = &context->sizes,
  };
  executor->entered = !QC_DO(executor, cuCtxPushCurrent, weights->primary);
  QC_DO(executor, cuStreamWaitEvent, stream, context->done, 0);
}

qcompile_status qc_end_work(qc_executor *executor, qcompile_status status, qcompile_error *error) {
  const qc_driver *cuda = executor->cuda;
  if (executor->entered) {
    /* A call that has failed may have queued work too. */
    qc_handle done = executor->context->done;
    int recorded = executor->queued ? cuda->cuEventRecord(done, executor->stream) : 0;
    if (!executor->failure) executor->failure = recorded;
    cuda->cuCtxPopCurrent(&(qc_handle){0});
  }
  qc_unlock(&executor->context->call_lock);
  return executor->failure ? qc_driver_status(cuda, executor->failure, error) : status;
}

void qc_await_stream(qc_executor *executor) {
  QC_DO(executor, cuStreamSynchronize, executor->stream);
}

/* The driver's first arguments for a node that runs after the one that was added last. */
#define NEXT_NODE(executor)                                                                        \
  &(executor)->last_node, (executor)->graph,                                                       \
      (executor)->last_node ? (qc_handle[]){(executor)->last_node} : NULL, !!(executor)->last_node

/* A kernel takes its tensors' addresses, and then its sizes, which are adjacent in the table. */
int qc_launch(int index, void *const *work, int32_t blocks) {
  qc_executor *executor = work[0];
  const qc_step *step = work[1];
  const qc_kernel *kernel = &qc_code.kernels[index];
  int tensors = step->buffer_count - (kernel->sizes > 0);
  char *addresses[step->buffer_count];
  void *arguments[tensors + kernel->sizes];
  for (int i = 0; i < step->buffer_count; i++) {
    addresses[i] = qc_address(&executor->memory, step->buffers[i]);
    arguments[i] = &addresses[i];
  }
  for (int i = 0; i < kernel->sizes; i++) arguments[tensors + i] = (int64_t *)addresses[tensors] + i;
  qc_handle function = executor->context->weights->handles[qc_code.image_count + index];
  if (!executor->graph)
    return executor->cuda->cuLaunchKernel(function, blocks, 1, 1, kernel->threads, 1, 1, 0,
                                          executor->stream, arguments, NULL);
  qc_kernel_node node = {function, {blocks, 1, 1}, {kernel->threads, 1, 1}, 0, arguments};
  return executor->cuda->cuGraphAddKernelNode(NEXT_NODE(executor), &node);
}

void qc_execute_step(qc_executor *executor, int index, int64_t *time) {
  const qc_step *step = &qc_model.steps[index];
  int32_t blocks = (int32_t)qc_size_of(executor->memory.sizes, step->extent);
  if (blocks < 1 || executor->failure) return;
  executor->queued++;
  executor->failure = step->stage((void *[]){executor, (void *)step}, 0, blocks, step->round);
  if (time) qc_await_stream(executor);
}

void qc_execute_copy(qc_executor *executor, char *to, const char *from, size_t bytes) {
  executor->queued++;
  qc_copy_node node = {{.memory_type = QC_CUDA_DEVICE_MEMORY, .device = from},
                       {.memory_type = QC_CUDA_DEVICE_MEMORY, .device = to},
                       bytes, 1, 1};
  if (executor->graph)
    QC_DO(executor, cuGraphAddMemcpyNode, NEXT_NODE(executor), &node,
          executor->context->weights->primary);
  else
    QC_DO(executor, cuMemcpyDtoDAsync, to, from, bytes, executor->stream);
}

qcompile_status qc_read_back(qc_executor *executor, void *to, const char *from, size_t bytes,
                             qcompile_error *error) {
  executor->has_read_back = true;
  QC_DO(executor, cuMemcpyDtoHAsync, to, from, bytes, executor->stream);
  qc_await_stream(executor);
  return qc_driver_status(executor->cuda, executor->failure, error);
}

/* A launch takes its arguments by value, so queued work does not see what the host does next. */
void qc_before_repeating(qc_executor *executor) {}
void qc_before_resizing(qc_executor *executor) {}
