/* Takes the steps of a routine in turn, and ends a call. The calling thread does this, for a CPU and
 * for a GPU. Only the executor touches the tensors' memory. */
#include <string.h>

#include "os/os.h"
#include "runtime.h"

typedef struct {
  qc_executor *executor;
  const qc_memory *memory;
  int32_t first;  /* the step whose time is times[0] */
  int64_t *times; /* NULL unless profiling */
  qcompile_error *error;
} qc_walk;

static qcompile_status take_steps(const qc_walk *walk, qc_routine routine);

/* Each copy reads and writes entries of its own size, at these positions. */
static void copy_entries(const qc_walk *walk, qc_copies copies, int64_t from, int64_t to) {
  const qc_memory *memory = walk->memory;
  for (const qc_copy *copy = copies.items; copies.count--; copy++) {
    size_t bytes = qc_size_of(memory->sizes, copy->bytes);
    if (bytes)
      qc_execute_copy(walk->executor, qc_address(memory, copy->to) + to * bytes,
                      qc_address(memory, copy->from) + from * bytes, bytes);
  }
}

static qcompile_status read_value(const qc_walk *walk, qc_place place, void *value, size_t bytes) {
  return qc_read_back(walk->executor, value, qc_address(walk->memory, place), bytes, walk->error);
}

static qcompile_status bind_count(const qc_walk *walk, const qc_count *count) {
  int64_t value;
  qcompile_status status = read_value(walk, count->value, &value, sizeof value);
  if (status) return status;
  qc_before_resizing(walk->executor);
  return qc_set_count(walk->memory->sizes, count, value, walk->error);
}

static qcompile_status run_nested(const qc_walk *walk, const qc_nested *nested, qc_routine body) {
  const qc_sizes *sizes = walk->memory->sizes;
  int64_t length = qc_size_of(sizes, nested->length);
  copy_entries(walk, nested->first, 0, 0);
  for (int64_t i = 0; i < length; i++) {
    char flag = nested->wanted;
    qcompile_status status =
        nested->is_tested ? read_value(walk, nested->flag, &flag, 1) : QCOMPILE_OK;
    if (status || (flag != 0) != nested->wanted) return status;
    if (i)
      qc_before_repeating(walk->executor);
    else
      status = qc_check_conditions(sizes, nested->conditions, QCOMPILE_BAD_VALUE, walk->error);
    if (status) return status;
    int64_t entry = nested->reverse ? length - 1 - i : i;
    copy_entries(walk, nested->entries, entry, 0);
    if ((status = take_steps(walk, body))) return status;
    copy_entries(walk, nested->stacks, 0, entry);
    copy_entries(walk, nested->following, 0, 0);
  }
  return QCOMPILE_OK;
}

static qcompile_status take_steps(const qc_walk *walk, qc_routine routine) {
  qcompile_status status = QCOMPILE_OK;
  for (int i = routine.first; !status && i < routine.first + routine.count; i++) {
    const qc_step *step = &qc_model.steps[i];
    if (step->nested) {
      status = run_nested(walk, step->nested, (qc_routine){i + 1, step->nested->steps});
      i += step->nested->steps + 1;
      continue;
    }
    int64_t *time = walk->times ? &walk->times[i - walk->first] : NULL;
    if (time) *time -= qc_now();
    if (step->count)
      status = bind_count(walk, step->count);
    else
      qc_execute_step(walk->executor, i, time);
    if (time) *time += qc_now();
  }
  return status;
}

qcompile_status qc_take_steps(qc_executor *executor, qc_routine routine, const qc_memory *memory,
                              int64_t *times, qcompile_error *error) {
  if (times) memset(times, 0, routine.count * sizeof *times);
  return take_steps(&(qc_walk){executor, memory, routine.first, times, error}, routine);
}

qcompile_status qc_finish_call(qc_executor *executor, const qc_variant *variant,
                               const qc_memory *memory, qcompile_error *error) {
  qc_walk walk = {executor, memory, .error = error};
  for (int i = 0; i < variant->check_count; i++) {
    char passed;
    qcompile_status status = read_value(&walk, variant->checks[i].passed, &passed, 1);
    if (status) return status;
    if (!passed) return qc_fail(error, QCOMPILE_BAD_VALUE, "%s", variant->checks[i].message);
  }
  /* Steps write only behind the end of a cache, so a call that fails leaves the state alone. */
  copy_entries(&walk, (qc_copies){variant->copy_count, variant->copies}, 0, 0);
  if (variant->sizing) qc_commit_sizes(memory->sizes, variant->sizing);
  return QCOMPILE_OK;
}

void qc_reset_states(qc_executor *executor, const qc_plan *level, const qc_memory *memory) {
  copy_entries(&(qc_walk){executor, memory}, (qc_copies){level->reset_count, level->resets}, 0, 0);
  memset(memory->sizes->cells, 0, level->cell_count * sizeof(int64_t));
}
