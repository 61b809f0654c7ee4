/* Runs the runtime's own thread pool against a virtual clock; see pool_simulation.py.
 *
 * Threads are coroutines, each with a core to itself. The one whose clock is earliest runs, so every
 * run is the same. Time passes in kernels, in atomic operations, and while a thread waits or sleeps.
 */
#include <setjmp.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define qc_model (*model)
#include "runtime.h"

enum { MOST_THREADS = 16, STACK_BYTES = 1 << 16, LINES = 256 };

/* In nanoseconds. The first three are on a fast core. */
enum { ATOMIC_NS = 3, CLOCK_NS = 25, STAGE_NS = 30, MISS_NS = 60, WAKE_NS = 50 * 1000 };
/* A spinning thread is parked until some thread writes, but no longer than this. */
enum { PARKED_NS = 2000 };
static const double JITTER = 0.1, NEVER = 1e30;

/* `StepCost` and `SimulatedCore` in pool_simulation.py. */
typedef struct {
  int32_t iterations, halo, threads;
  double nanoseconds;
} step_cost;

typedef struct {
  double slowness, later_slowness; /* in the first and the second half of the calls */
  double capacity;                 /* what the system says of it */
} core;

static struct {
  double clock, slowness;
  enum { RUNNING, PARKED, ASLEEP } state;
  uint64_t versions[LINES]; /* of the cache lines that it holds */
  jmp_buf registers;
  void *(*work)(void *), *argument;
  char stack[STACK_BYTES];
} threads[MOST_THREADS];

static int current, thread_count;
static uint64_t versions[LINES], random_bits;
static const core *cores;
const qc_program *model;

/* The scheduler */

static void pass_time(double nanoseconds) {
  threads[current].clock += nanoseconds;
  int before = current;
  for (int i = 0; i < thread_count; i++)
    if (threads[i].clock < threads[current].clock) current = i;
  if (current != before && !_setjmp(threads[before].registers))
    _longjmp(threads[current].registers, 1);
  threads[current].state = RUNNING;
}

static void compute(double nanoseconds) { pass_time(nanoseconds * threads[current].slowness); }

static void resume_all(unsigned state, double delay) {
  for (int i = 0; i < thread_count; i++)
    if (threads[i].state == state && threads[i].clock > threads[current].clock + delay)
      threads[i].clock = threads[current].clock + delay, threads[i].state = RUNNING;
}

static const char *pool_start;

static void touch(const volatile void *address, bool writes) {
  size_t line = (size_t)((const char *)address - pool_start) / QC_CACHE_LINE % LINES;
  uint64_t *held = &threads[current].versions[line];
  pass_time(ATOMIC_NS * threads[current].slowness + (*held != versions[line]) * MISS_NS);
  *held = versions[line] += writes;
  if (writes) resume_all(PARKED, 0);
}

static void *allocate_pool(size_t alignment, size_t bytes) {
  void *pool = aligned_alloc(alignment, bytes);
  pool_start = pool;
  return pool;
}

#define aligned_alloc allocate_pool
#undef atomic_load
#undef atomic_store
#undef atomic_fetch_add
#undef atomic_fetch_or
#undef atomic_compare_exchange_weak
#define atomic_load(at) (touch(at, false), *(at))
#define atomic_store(at, value) (touch(at, true), *(at) = (value))
#define atomic_fetch_add(at, value) (touch(at, true), *(at) += (value))
#define atomic_fetch_or(at, value) (touch(at, true), *(at) |= (value))
#define atomic_compare_exchange_weak(at, seen, value) \
  (touch(at, true), *(at) == *(seen) ? (*(at) = (value), true) : (*(seen) = *(at), false))

/* In place of os/os.h */

#define QC_OS_H
typedef struct qc_cores { int count; } qc_cores;
typedef int qc_thread_handle;

static int64_t qc_now(void) { return compute(CLOCK_NS), (int64_t)threads[current].clock; }
static void qc_cpu_relax(void) { threads[current].state = PARKED, pass_time(PARKED_NS); }
static void qc_yield(void) {}
static void qc_enter_float_mode(void) {}
static void qc_wake_all(_Atomic uint32_t *word) { (void)word, resume_all(ASLEEP, WAKE_NS); }
static void qc_join_thread(qc_thread_handle handle) { (void)handle; }
static void qc_rank_cores(qc_cores *unused, int count) { (void)unused, (void)count; }

static float qc_expected_speed(const qc_cores *unused, int thread) {
  return (void)unused, (float)cores[thread].capacity;
}

static void qc_sleep_if_equal(_Atomic uint32_t *word, uint32_t value) {
  if (*word == value) threads[current].state = ASLEEP, pass_time(NEVER);
}

static void enter_thread(int number) {
  if (!_setjmp(threads[number].registers)) _longjmp(threads[0].registers, 1);
  threads[current].work(threads[current].argument);
  pass_time(NEVER);
}

static bool qc_start_thread(qc_thread_handle *handle, void *(*work)(void *), void *argument,
                            const qc_cores *unused, int number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = (stack_t){.ss_sp = threads[number].stack, .ss_size = STACK_BYTES};
  makecontext(&context, (void (*)(void))enter_thread, 1, number);
  threads[number].work = work, threads[number].argument = argument;
  if (!_setjmp(threads[0].registers)) setcontext(&context);
  *handle = number, thread_count++;
  return (void)unused, true;
}

#include "core/pace.c"
#include "core/pool.c"
#include "core/shares.c"
#include "core/speeds.c"

/* In place of steps.c */

static const step_cost *costs;
static int step_under_way, faults;
static int64_t iterations_left, sum_left; /* of that step; the sum is of their numbers */
static int64_t *iterations_by_thread;

static void begin_step(int index) {
  while (index < model->step_count - 1 && !costs[index].iterations) index++;
  step_under_way = index;
  iterations_left = model->steps[index].extent;
  sum_left = iterations_left * (iterations_left - 1) / 2;
}

void qc_run_iterations(const qc_memory *memory, const qc_step *step, int thread, qc_range range,
                       bool continues) {
  int index = (int)(step - model->steps), count = range.end - range.begin;
  const step_cost *cost = &costs[index];
  faults += index != step_under_way || thread != current || !memory;
  faults += step->threads == QC_ONE_THREAD && count != step->extent;
  random_bits = random_bits * 6364136223846793005u + 1442695040888963407u;
  double work = count + (continues || !range.begin ? 0 : (double)cost->halo / QC_HALO_UNIT);
  double luck = 1 + JITTER * ((double)(random_bits >> 40) / (1 << 23) - 1);
  compute(STAGE_NS + work * luck * cost->nanoseconds / cost->iterations);
  iterations_by_thread[index * thread_count + thread] += count;
  sum_left -= ((int64_t)range.begin + range.end - 1) * count / 2;
  if (!(iterations_left -= count)) faults += sum_left != 0, begin_step(index + 1);
}

/* Writes each call's nanoseconds to `times`, and the last call's iterations, by step and thread, to
 * `iterations`. Returns how often an iteration was missed, repeated or run out of turn. */
int simulate(int step_count, const step_cost *step_costs, int count, const core *own_cores,
             double pause, int calls, double *times, int64_t *iterations) {
  qc_step steps[step_count + 1];
  qc_depth_first groups[step_count];
  memset(steps, 0, sizeof steps);
  for (int i = 0; i < step_count; i++) {
    groups[i] = (qc_depth_first){.halo = step_costs[i].halo};
    steps[i] = (qc_step){.extent = step_costs[i].iterations,
                         .threads = step_costs[i].threads,
                         .depth_first = step_costs[i].halo ? &groups[i] : NULL};
  }
  model = &(qc_program){.step_count = step_count + 1, .steps = steps};
  costs = step_costs, cores = own_cores, iterations_by_thread = iterations;
  memset(threads, 0, count * sizeof *threads), memset(versions, 0, sizeof versions);
  current = faults = 0, thread_count = 1, random_bits = 1;

  qc_pace pace = {0};
  qc_pool *pool = qc_pool_create(count, &(qc_cores){count}, NULL);
  qc_pool_start(pool);
  for (int call = 0; call < calls; call++) {
    for (int i = 0; i < count; i++)
      threads[i].slowness = call < calls / 2 ? cores[i].slowness : cores[i].later_slowness;
    memset(iterations, 0, step_count * count * sizeof *iterations);
    pass_time(pause);
    double start = threads[0].clock;
    begin_step(0);
    qc_pool_begin(pool, &(qc_memory){0});
    for (int i = 0; i < step_count; i++) qc_pool_run_step(pool, i, pace.alone, NULL);
    faults += step_under_way != step_count;
    times[call] = threads[0].clock - start;
    qc_pace_record(&pace, (int64_t)times[call], step_count);
  }
  qc_pool_destroy(pool);
  return faults;
}
