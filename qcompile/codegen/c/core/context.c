/* Loading a model, its contexts, and a call. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "os/os.h"
#include "runtime.h"

typedef struct {
  atomic_int contexts;
  qc_region packed;
} qc_weights;

struct qc_context {
  qc_mutex call_lock;
  int threads;
  const qc_plan *level;
  qc_weights *weights;
  qc_region arena;
  qc_sizes sizes;
  qc_pool *pool;
  qc_context *next; /* in all_contexts */
  qc_pace paces[]; /* by variant */
};

/* Memory */

static bool map_arena(qc_region *arena, qc_arena_size size, int threads) {
  return qc_map_region(arena, size.shared + threads * size.per_thread);
}

static qc_memory memory_of(qc_context *context, qc_region arena, qc_arena_size size) {
  return (qc_memory){
      .spaces = {[QC_CONSTANTS] = (char *)qc_model.constants,
                 [QC_PACKED] = context->weights->packed.data,
                 [QC_ARENA] = arena.data,
                 [QC_THREAD] = arena.data + size.shared,
                 [QC_STATE] = context->arena.data + context->level->state_offset,
                 [QC_SIZES] = (char *)context->sizes.values},
      .sizes = &context->sizes,
      .thread_bytes = size.per_thread,
  };
}

/* After packing, few of the file's weights are read again, and those are paged back in. */
static void release_constants(void) {
  size_t bytes = qc_model.constants_end - qc_model.constants;
  if (qc_can_evict(qc_model.constants, bytes)) qc_evict(qc_model.constants, bytes);
}

/* Forks. The child has no workers, and may inherit a lock that another thread held in a call. */

static qc_context *all_contexts;
static qc_mutex all_contexts_lock = QC_MUTEX_INITIALIZER;

static void lock_contexts(void) { qc_lock(&all_contexts_lock); }
static void unlock_contexts(void) { qc_unlock(&all_contexts_lock); }

static void recover_in_child(void) {
  for (qc_context *context = all_contexts; context; context = context->next) {
    qc_mutex_init(&context->call_lock);
    if (context->pool) qc_pool_forget_workers(context->pool);
  }
  unlock_contexts();
}

__attribute__((constructor)) static void watch_forks(void) {
  qc_watch_forks(lock_contexts, unlock_contexts, recover_in_child);
}

/* Contexts */

static qcompile_status choose_level(const qc_plan **level, qcompile_error *error) {
  const char *missing = NULL;
  for (int i = 0; i < qc_model.level_count; i++)
    if (!(missing = qc_missing_feature(qc_model.levels[i].features))) {
      *level = &qc_model.levels[i];
      return QCOMPILE_OK;
    }
  return qc_fail(error, QCOMPILE_UNSUPPORTED,
                 "this CPU lacks %s, which the target %s needs; compile for another --target",
                 missing, qc_model.target);
}

static qcompile_status default_threads(const qc_cores *cores, int *threads, qcompile_error *error) {
  const char *text = getenv("QCOMPILE_THREADS");
  if (!text || !*text) {
    *threads = qc_cores_within_quota(cores->count);
    if (*threads > QC_MOST_THREADS) *threads = QC_MOST_THREADS;
    return QCOMPILE_OK;
  }
  char *end;
  long count = strtol(text, &end, 10);
  if (*end || count < 1 || count > QC_MOST_THREADS)
    return qc_fail(error, QCOMPILE_BAD_ARGUMENT,
                   "QCOMPILE_THREADS is \"%.40s\", but must be a number from 1 to %d", text,
                   QC_MOST_THREADS);
  *threads = (int)count;
  return QCOMPILE_OK;
}

static qcompile_status start_workers(qc_context *context, qcompile_error *error) {
  if (qc_pool_start(context->pool)) return QCOMPILE_OK;
  return qc_fail(error, QCOMPILE_NO_RESOURCES, "cannot start %d threads", context->threads);
}

static qcompile_status pack_weights(qc_context *context, qcompile_error *error) {
  qc_weights *weights = context->weights = calloc(1, sizeof *weights);
  if (!weights) return qc_no_memory(error);
  weights->contexts = 1;
  const qc_plan *level = context->level;
  qc_region arena;
  if (!qc_map_region(&weights->packed, level->packed_bytes) ||
      !map_arena(&arena, level->load_memory, context->threads))
    return qc_no_memory(error);
  qc_memory memory = memory_of(context, arena, level->load_memory);
  qcompile_status status = qc_run_routine(context->pool, level->load, &memory, false, NULL, error);
  qc_unmap_region(arena);
  release_constants();
  return status;
}

/* Creates a context that shares `weights`, or packs its own if that is NULL. */
static qcompile_status create(const qc_plan *level, qc_weights *weights, int threads,
                              const qc_cores *cores, qc_context **result, qcompile_error *error) {
  if (threads < 1 || threads > QC_MOST_THREADS) return qc_bad_thread_count(threads, error);
  /* Further threads could only take turns on the same cores, and hold each other up. */
  if (threads > cores->count) threads = cores->count;
  qc_context *context = calloc(1, sizeof *context + qc_model.variant_count * sizeof(qc_pace));
  if (!context) return qc_no_memory(error);
  *context = (qc_context){.call_lock = QC_MUTEX_INITIALIZER,
                          .threads = threads,
                          .level = level,
                          .weights = weights,
                          .pool = qc_pool_create(threads, cores, &context->sizes)};
  if (weights) weights->contexts++;
  lock_contexts();
  context->next = all_contexts;
  all_contexts = context;
  unlock_contexts();

  bool allocated = context->pool && qc_allocate_sizes(&context->sizes, level) &&
                   map_arena(&context->arena, level->run_memory, threads);
  qcompile_status status = allocated ? start_workers(context, error) : qc_no_memory(error);
  if (!status && !weights) status = pack_weights(context, error);
  if (!status) qc_clear_state(context);
  if (status)
    qc_close(context);
  else
    *result = context;
  return status;
}

qcompile_status qc_open(int threads, qc_context **result, qcompile_error *error) {
  if (!result) return qc_fail(error, QCOMPILE_BAD_ARGUMENT, "the place for the context is NULL");
  *result = NULL;
  const qc_plan *level = NULL;
  qc_cores cores;
  qcompile_status status = qc_check_seal(error);
  if (!status) status = choose_level(&level, error);
  if (status) return status;
  qc_find_cores(&cores);
  if (!threads) status = default_threads(&cores, &threads, error);
  return status ? status : create(level, NULL, threads, &cores, result, error);
}

qcompile_status qc_share(qc_context *other, int threads, qc_context **result,
                         qcompile_error *error) {
  if (result) *result = NULL;
  if (!other || !result) return qc_fail(error, QCOMPILE_BAD_ARGUMENT, "a context is NULL");
  qc_cores cores;
  qc_find_cores(&cores);
  if (!threads) threads = other->threads;
  return create(other->level, other->weights, threads, &cores, result, error);
}

void qc_close(qc_context *context) {
  if (!context) return;
  lock_contexts();
  qc_context **link = &all_contexts;
  while (*link != context) link = &(*link)->next;
  *link = context->next;
  unlock_contexts();
  qc_pool_destroy(context->pool);
  qc_unmap_region(context->arena);
  if (context->weights && --context->weights->contexts == 0) {
    qc_unmap_region(context->weights->packed);
    free(context->weights);
  }
  qc_mutex_destroy(&context->call_lock);
  free(context->sizes.values);
  free(context);
}

int qc_thread_count(const qc_context *context) { return context ? context->threads : 0; }

const char *qc_level_name(const qc_context *context) {
  return context ? context->level->name : NULL;
}

void qc_clear_state(qc_context *context) {
  if (!context) return;
  const qc_plan *level = context->level;
  qc_memory memory = memory_of(context, context->arena, level->run_memory);
  qc_lock(&context->call_lock);
  qc_reset_states(NULL, level, &memory);
  qc_unlock(&context->call_lock);
}

/* A call */

static qcompile_status use_sizes(qc_context *context, int variant, const int64_t *extents,
                                 qcompile_error *error) {
  const qc_sizing *sizing = context->level->variants[variant].sizing;
  if (qc_sizes_fit(&context->sizes, sizing, extents)) return QCOMPILE_OK;
  qc_pool_settle(context->pool);
  context->paces[variant] = (qc_pace){0}; /* the times at other sizes say nothing about these */
  return qc_set_sizes(&context->sizes, sizing, variant, extents, error);
}

qcompile_status qc_resolve(qc_context *context, int variant, int64_t *extents,
                           qcompile_error *error) {
  qc_lock(&context->call_lock);
  qcompile_status status = use_sizes(context, variant, extents, error);
  if (!status) qc_write_output_extents(&context->sizes, false, extents);
  qc_unlock(&context->call_lock);
  return status;
}

static qcompile_status run_variant(qc_context *context, int index, const qc_memory *memory,
                                   int64_t *times, qcompile_error *error) {
  const qc_variant *variant = &context->level->variants[index];
  qc_pace *pace = &context->paces[index];
  bool timed = context->threads > 1 && !pace->rest;
  int64_t start = timed ? qc_now() : 0;
  qcompile_status status =
      qc_run_routine(context->pool, variant->routine, memory, pace->alone, times, error);
  if (status) return status;
  /* Profiled calls are not recorded, so that all of them run either with workers or without. */
  if (context->threads > 1 && !times)
    qc_pace_record(pace, timed ? qc_now() - start : 0, variant->routine.count);
  return qc_finish_call(NULL, variant, memory, error);
}

qcompile_status qc_call_sized(qc_context *context, int variant, void *const *buffers,
                              int64_t *extents, int64_t *times, qcompile_error *error) {
  qc_memory memory = memory_of(context, context->arena, context->level->run_memory);
  memory.caller = buffers;
  bool sized = context->level->variants[variant].sizing;
  qc_lock(&context->call_lock);
  qcompile_status status = start_workers(context, error); /* a fork's child has none yet */
  if (!status && sized) status = use_sizes(context, variant, extents, error);
  if (!status && sized) status = qc_expect_room(&context->sizes, extents, error);
  if (!status) status = run_variant(context, variant, &memory, times, error);
  if (!status && sized) qc_write_output_extents(&context->sizes, true, extents);
  qc_unlock(&context->call_lock);
  return status;
}

qcompile_status qc_time_steps(qc_context *context, int variant, void *const *buffers,
                              int64_t *times, qcompile_error *error) {
  return qc_call_sized(context, variant, buffers, NULL, times, error);
}

qcompile_status qc_call(qc_context *context, int variant, void *const *buffers,
                        qcompile_error *error) {
  return qc_time_steps(context, variant, buffers, NULL, error);
}

int qc_step_count(const qc_context *context, int variant) {
  return context->level->variants[variant].routine.count;
}

double qc_measure(const qc_context *context, enum qc_peak peak, size_t bytes) {
  if (peak == QC_BYTES) return qc_byte_rate(bytes);
  return qc_multiply_add_rate(&context->level->probes[peak]);
}
