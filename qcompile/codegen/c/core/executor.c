/* How a CPU does what routines.c asks for: at once, with the pool's help for each step. */
#include <string.h>

#include "os/os.h"
#include "runtime.h"

struct qc_executor {
  qc_pool *pool;
  bool alone;
};

void qc_execute_step(qc_executor *executor, int index, int64_t *time) {
  qc_pool_run_step(executor->pool, index, executor->alone, time);
}

void qc_execute_copy(qc_executor *executor, char *to, const char *from, size_t bytes) {
  memcpy(to, from, bytes);
}

qcompile_status qc_read_back(qc_executor *executor, void *to, const char *from, size_t bytes,
                             qcompile_error *error) {
  memcpy(to, from, bytes);
  return QCOMPILE_OK;
}

void qc_before_repeating(qc_executor *executor) { qc_pool_rewind(executor->pool); }

void qc_before_resizing(qc_executor *executor) { qc_pool_settle(executor->pool); }

qcompile_status qc_run_routine(qc_pool *pool, qc_routine routine, const qc_memory *memory,
                               bool alone, int64_t *times, qcompile_error *error) {
  uint64_t float_mode = qc_enter_float_mode();
  qc_pool_begin(pool, memory);
  qcompile_status status =
      qc_take_steps(&(qc_executor){pool, alone}, routine, memory, times, error);
  qc_leave_float_mode(float_mode);
  return status;
}
