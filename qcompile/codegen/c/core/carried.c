/* The run-time extents of states, such as a cache's length, which last from call to call. */
#include <inttypes.h>

#include "runtime.h"

/* What a call must take the extent to be, if `given` is what its inputs say. */
static int64_t held_value(const qc_sizes *sizes, const qc_carried *carried, int64_t given) {
  int64_t stored = sizes->cells[carried->cell];
  return stored ? stored - 1 : carried->starts_as_given ? given : carried->low;
}

bool qc_carried_sizes_fit(const qc_sizes *sizes, const qc_sizing *sizing) {
  for (int i = 0; i < sizing->carried_count; i++) {
    int64_t value = qc_size_of(sizes, ~sizing->carried[i].variable);
    if (value != held_value(sizes, &sizing->carried[i], value)) return false;
  }
  return true;
}

qcompile_status qc_recall_size(const qc_sizes *sizes, const qc_carried *carried, int64_t *value,
                               qcompile_error *error) {
  const qcompile_status bad = QCOMPILE_BAD_ARGUMENT;
  int64_t given = *value;
  *value = held_value(sizes, carried, given);
  if (*value < carried->low || *value > carried->high)
    return qc_fail(error, bad,
                   "the cache is %s: %s is %" PRId64 ", but its range is %" PRId64 "..%" PRId64
                   "; reset the model, or compile it with a wider range",
                   *value < carried->low ? "too short" : "full", carried->name, *value,
                   carried->low, carried->high);
  if (carried->is_given && given != *value)
    return qc_fail(error, bad,
                   "%s is %" PRId64 " in the inputs, but %" PRId64
                   " in the state; reset the model to start anew",
                   carried->name, given, *value);
  return QCOMPILE_OK;
}

void qc_commit_sizes(const qc_sizes *sizes, const qc_sizing *sizing) {
  for (int i = 0; i < sizing->carried_count; i++)
    sizes->cells[sizing->carried[i].cell] = qc_size_of(sizes, sizing->carried[i].following) + 1;
}
