/* Replays a call that repeats as one CUDA graph, which saves the host a launch for each kernel.
 *
 * A graph holds addresses, sizes and grids. So it serves only calls with the same ones, and only if
 * no value was read back to decide what runs. */
#include <string.h>

#include "context.h"

enum {
  CALLS_BEFORE_RECORDING = 2, /* recording costs several calls, so a size must recur first */
  MOST_GRAPH_NODES = 1 << 14  /* a long loop would take much of the driver's time and memory */
};

int qc_key_length(void) {
  int variables = 0;
  for (int i = 0; i < qc_model.variant_count; i++) {
    const qc_sizing *sizing = qc_model.levels->variants[i].sizing;
    if (sizing && sizing->variable_count > variables) variables = sizing->variable_count;
  }
  return 1 + qc_port_count() + variables;
}

/* The entry of this call. A new one takes the place of the one that was used longest ago. */
static qc_replay *replay_of(qc_executor *executor, int variant) {
  qc_context *context = executor->context;
  const qc_sizing *sizing = qc_model.levels->variants[variant].sizing;
  int64_t key[qc_key_length()], *next = memset(key, 0, sizeof key);
  *next++ = variant;
  for (int i = 0; i < qc_port_count(); i++) *next++ = (intptr_t)executor->memory.caller[i];
  for (int i = 0; sizing && i < sizing->variable_count; i++)
    *next++ = qc_size_of(&context->sizes, ~i);

  qc_replay *oldest = context->replays;
  for (qc_replay *each = oldest; each < context->replays + QC_KEPT_GRAPHS; each++) {
    if (each->last_use && !memcmp(each->key, key, sizeof key)) return each;
    if (each->last_use < oldest->last_use) oldest = each;
  }
  /* The driver lets a graph that is running finish. */
  if (oldest->graph) executor->cuda->cuGraphExecDestroy(oldest->graph);
  *oldest = (qc_replay){.key = memcpy(oldest->key, key, sizeof key)};
  return oldest;
}

/* The graph is built node by node. Capturing a stream would make any other thread's wait for the
 * whole GPU fail meanwhile. */
static void record_graph(const qc_executor *executor, qc_routine routine, qc_handle *result) {
  qc_executor recorder = *executor;
  if (QC_DO(&recorder, cuGraphCreate, &recorder.graph, 0)) return;
  qc_handle instance;
  if (!qc_take_steps(&recorder, routine, &recorder.memory, NULL, NULL) &&
      !QC_DO(&recorder, cuGraphInstantiateWithFlags, &instance, recorder.graph, 0))
    *result = instance;
  recorder.cuda->cuGraphDestroy(recorder.graph);
}

qcompile_status qc_queue_variant(qc_executor *executor, int variant, qcompile_error *error) {
  qc_routine routine = qc_model.levels->variants[variant].routine;
  qc_replay *replay = replay_of(executor, variant);
  replay->last_use = ++executor->context->calls;
  /* If the driver has no memory for a graph, the same kernels are launched one by one. */
  if (replay->calls == CALLS_BEFORE_RECORDING) {
    replay->calls = 0;
    record_graph(executor, routine, &replay->graph);
  }
  if (replay->graph) {
    executor->queued++;
    QC_DO(executor, cuGraphLaunch, replay->graph, executor->stream);
    return QCOMPILE_OK;
  }
  int64_t before = executor->queued;
  qcompile_status status = qc_take_steps(executor, routine, &executor->memory, NULL, error);
  int64_t nodes = executor->queued - before;
  if (!status && !executor->has_read_back && nodes > 1 && nodes <= MOST_GRAPH_NODES)
    replay->calls++;
  return status;
}
