/* Runs steps on a work-stealing pool of threads, of which the caller is the first.
 *
 * A step's iterations are cut into one share for each thread, the same way in every step, so that a
 * thread finds its inputs in its own cache. A share is cut into pieces. A thread takes pieces from
 * the front of its share, then from the back of the others. A step ends when its pieces are done,
 * whoever did them: nobody waits for a worker that is asleep or has no core.
 *
 * Threads may differ in speed, which the pool measures now and then (speeds.c). Shares follow the
 * speeds, and a slow thread steals only what it would finish sooner than the owner (shares.c).
 *
 * One atomic word, `progress`, holds the current step's ticket in its high bits and a count of
 * finished pieces in its low bits. Tickets only grow, and modulo the number of steps a ticket is
 * its step's index. Finishing the last piece overflows the count into the ticket, so every thread
 * moves to the next step without a signal from the caller. The caller runs a serial step by itself,
 * unless a worker is faster, and an empty step ends each routine.
 *
 * A share records which ticket its claims belong to, so it needs no reset, and a worker that comes
 * late finds nothing to claim. A claim therefore proves that the call's memory is valid.
 *
 * Extents and speeds may change from call to call, and a worker needs them before it can claim
 * anything. So the caller moves `progress` to an empty step before it changes them, and a worker
 * trusts them only if the ticket is still current after it has read them.
 */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "os/os.h"
#include "runtime.h"

/* A waiting thread spins, then offers its core to others, and then, if it is a worker, sleeps. */
enum { SPIN_NS = 20 * 1000, AWAKE_NS = 500 * 1000, SPINS_PER_CLOCK_READING = 32 };

/* How long a thread waits before it steals. Even reading another's claims slows their owner. */
enum { STEAL_DELAY_NS = 1500 };

/* How long a slow caller leaves a share to a faster thread that has not started on it. */
enum { PATIENCE_NS = 10 * 1000 };

/* Speeds are measured in rounds of whole calls, as far as these numbers of steps allow. */
enum { MEASURING_PERIOD_NS = 20 * 1000 * 1000, FEWEST_MEASURED = 32, MOST_MEASURED = 128 };

/* A share's claims are one word: the ticket, then the pieces taken from the front and the back. */
enum { COUNT_BITS = 4, MOST_PIECES = (1 << COUNT_BITS) - 1, TICKET_SHIFT = 2 * COUNT_BITS };

/* Prevents false sharing. It takes two cache lines, because a CPU fetches them in pairs. */
#define OWN_LINES _Alignas(2 * QC_CACHE_LINE)

typedef struct {
  OWN_LINES _Atomic uint64_t claims;
  _Atomic uint64_t timed_ticket, timed_share; /* the second has the bits of a qc_share_time */
  bool delays_stealing; /* false while some thread seems to be absent */
  qc_pool *pool;
  qc_thread_handle handle;
} qc_thread;

struct qc_pool {
  int count, started; /* both include the caller */
  int piece_bits;     /* the low bits of `progress` that count pieces */
  const qc_sizes *sizes;
  atomic_bool is_uneven, is_measuring;
  _Atomic uint8_t speeds[QC_MOST_UNEVEN_THREADS]; /* the workers' copy of those in use */
  qc_cores cores;
  OWN_LINES qc_memory memory;
  /* These are the caller's own. */
  OWN_LINES uint64_t first_ticket; /* of this run of steps; a multiple of the model's step count */
  int steps_measured; /* since the speeds were revised */
  int64_t next_measuring;
  qc_speeds learned;
  OWN_LINES _Atomic uint64_t progress;
  /* The futex. A worker makes it odd before it sleeps, and the caller increments it to wake all. */
  OWN_LINES _Atomic uint32_t alarm;
  qc_thread threads[];
};

/* A step that is under way. Each thread works this out for itself, and all get the same. */
typedef struct {
  uint64_t ticket;
  const qc_step *step;
  int32_t extent;
  int halo, share_pieces, pieces; /* the most pieces of one share, and the pieces of all */
  bool is_uneven;                 /* the arrays are filled only if so */
  uint8_t speeds[QC_MOST_UNEVEN_THREADS];
  int32_t starts[QC_MOST_UNEVEN_THREADS + 1];
} qc_job;

typedef struct {
  int spins;
  int64_t since;
} qc_wait;

/* One turn of a waiting loop. Returns about how long the loop has waited. */
static int64_t wait_a_moment(qc_wait *wait) {
  if (++wait->spins % SPINS_PER_CLOCK_READING) {
    qc_cpu_relax();
    return 0;
  }
  int64_t now = qc_now();
  if (!wait->since) wait->since = now;
  if (now - wait->since >= SPIN_NS) qc_yield();
  return now - wait->since;
}

/* Where part `index` of `parts` starts. Rounds up, so that the first part is never empty. */
static int32_t boundary(int32_t extent, int index, int parts) {
  return (int32_t)(((int64_t)extent * index + parts - 1) / parts);
}

static uint64_t current_ticket(qc_pool *pool) {
  return atomic_load(&pool->progress) >> pool->piece_bits;
}

static int smaller(int a, int b) { return a < b ? a : b; }

static bool is_serial(const qc_step *step, int32_t extent) {
  return extent == 1 || step->threads == QC_ONE_THREAD;
}

/* Reads the speeds and cuts the shares. Returns false if the step has ended already. */
static bool plan_job(qc_pool *pool, qc_job *job, uint64_t ticket, const qc_step *step,
                     int32_t extent) {
  job->ticket = ticket, job->step = step, job->extent = extent;
  job->is_uneven = atomic_load(&pool->is_uneven);
  for (int i = 0; job->is_uneven && i < pool->count; i++)
    job->speeds[i] = atomic_load(&pool->speeds[i]);
  if (current_ticket(pool) != ticket) return false;

  bool serial = is_serial(step, extent);
  job->halo = step->depth_first ? step->depth_first->halo : 0;
  job->share_pieces = serial ? 1 : MOST_PIECES;
  job->pieces = smaller(extent, pool->count * MOST_PIECES);
  if (!job->is_uneven) return true;

  for (int i = 0, takers = 0; i < pool->count; i++)
    if (serial || step->threads == QC_FAST_THREADS)
      if (job->speeds[i] < QC_FULL_SPEED || (serial && takers++)) job->speeds[i] = 0;
  qc_divide_by_speed(extent, job->halo, pool->count, job->speeds, job->starts);
  job->pieces = 0;
  for (int i = 0; i < pool->count; i++)
    job->pieces += smaller(job->starts[i + 1] - job->starts[i], job->share_pieces);
  return true;
}

static int32_t share_start(const qc_pool *pool, const qc_job *job, int owner) {
  return job->is_uneven ? job->starts[owner] : boundary(job->extent, owner, pool->count);
}

static void record_time(qc_thread *self, const qc_job *job, int32_t iterations, int64_t time) {
  qc_share_time share = {{iterations + (float)job->halo / QC_HALO_UNIT, (float)time}};
  atomic_store(&self->timed_ticket, job->ticket);
  atomic_store(&self->timed_share, share.bits);
}

/* Runs what `thread` should of `owner`'s share, about half of what is left at a time. A `rescue`
 * disregards speeds until the owner starts. Returns whether it ran the whole share. */
static bool run_share(qc_pool *pool, const qc_job *job, int owner, int thread, bool rescue) {
  int32_t start = share_start(pool, job, owner), length = share_start(pool, job, owner + 1) - start;
  if (!length) return false;
  bool own = owner == thread, timed = own && atomic_load(&pool->is_measuring);
  int64_t started = timed ? qc_now() : 0;
  int pieces = smaller(length, job->share_pieces), finished = 0, carry = 0;

  _Atomic uint64_t *word = &pool->threads[owner].claims;
  uint64_t seen = atomic_load(word), unclaimed = job->ticket << TICKET_SHIFT;
  while (seen >> TICKET_SHIFT <= job->ticket) {
    uint64_t claims = seen < unclaimed ? unclaimed : seen;
    int front = claims >> COUNT_BITS & MOST_PIECES, back = claims & MOST_PIECES;
    int left = pieces - front - back, taken = (left + 1) / 2;
    if (job->is_uneven && !own && (front || !rescue))
      taken = qc_pieces_to_steal(left, job->halo, job->speeds[thread], job->speeds[owner]);
    if (!taken) break;
    claims += own ? taken << COUNT_BITS : taken;
    if (!atomic_compare_exchange_weak(word, &seen, claims)) continue;
    seen = claims;
    int first = own ? front : pieces - back - taken;
    qc_range range = {start + boundary(length, first, pieces),
                      start + boundary(length, first + taken, pieces)};
    qc_run_iterations(&pool->memory, job->step, thread, range, finished && own);
    finished += taken;
    if (!range.begin) carry = (1 << pool->piece_bits) - job->pieces;
  }
  if (!finished) return false;
  if (timed)
    record_time(&pool->threads[thread], job, boundary(length, finished, pieces), qc_now() - started);
  atomic_fetch_add(&pool->progress, finished + carry);
  return finished == pieces;
}

static void await_end(qc_pool *pool, uint64_t ticket, int64_t most_nanoseconds) {
  if (current_ticket(pool) != ticket) return;
  for (int64_t end = qc_now() + most_nanoseconds; current_ticket(pool) == ticket && qc_now() < end;)
    continue;
}

/* Returns whether it ran the whole of some share, whose owner thus seems to be absent. */
static bool steal(qc_pool *pool, const qc_job *job, int thread, bool rescue) {
  bool found_absence = false;
  for (int i = 1; i < pool->count && current_ticket(pool) == job->ticket; i++)
    found_absence |= run_share(pool, job, (thread + i) % pool->count, thread, rescue);
  return found_absence;
}

static void help(qc_pool *pool, const qc_job *job, int thread) {
  if (job->is_uneven && !job->speeds[thread]) return;
  qc_thread *self = &pool->threads[thread];
  run_share(pool, job, thread, thread, false);
  if (self->delays_stealing) await_end(pool, job->ticket, STEAL_DELAY_NS);
  self->delays_stealing = !steal(pool, job, thread, false);
}

static bool is_caller_slow(qc_pool *pool) {
  return atomic_load(&pool->is_uneven) && atomic_load(&pool->speeds[0]) < QC_FULL_SPEED;
}

static uint64_t await_ticket(qc_pool *pool, uint64_t last) {
  qc_wait wait = {0};
  uint64_t ticket;
  while ((ticket = current_ticket(pool)) == last) {
    if (wait_a_moment(&wait) < AWAKE_NS) continue;
    uint32_t alarm = atomic_fetch_or(&pool->alarm, 1) | 1;
    if (current_ticket(pool) == last) qc_sleep_if_equal(&pool->alarm, alarm);
  }
  return ticket;
}

/* Starts the step `ticket`, unless the workers have reached it already, and wakes any sleepers. */
static void publish(qc_pool *pool, uint64_t ticket) {
  if (current_ticket(pool) < ticket) atomic_store(&pool->progress, ticket << pool->piece_bits);
  if (atomic_load(&pool->alarm) & 1) {
    atomic_fetch_add(&pool->alarm, 1);
    qc_wake_all(&pool->alarm);
  }
}

static uint64_t ticket_to_stop(const qc_pool *pool) { return UINT64_MAX >> pool->piece_bits; }

static void *work(void *argument) {
  qc_thread *self = argument;
  qc_pool *pool = self->pool;
  qc_enter_float_mode();
  for (uint64_t ticket = 0; (ticket = await_ticket(pool, ticket)) != ticket_to_stop(pool);) {
    const qc_step *step = &qc_model.steps[ticket % qc_model.step_count];
    int32_t extent = (int32_t)qc_size_of(pool->sizes, step->extent);
    if (extent < 1 || (is_serial(step, extent) && !is_caller_slow(pool))) continue;
    qc_job job;
    if (plan_job(pool, &job, ticket, step, extent)) help(pool, &job, (int)(self - pool->threads));
  }
  return NULL;
}

/* Returns whether the speeds in use have changed. */
static bool revise_speeds(qc_pool *pool) {
  if (!qc_revise_speeds(&pool->learned)) return false;
  qc_pool_settle(pool);
  bool is_uneven = false;
  for (int i = 0; i < pool->count; i++) {
    atomic_store(&pool->speeds[i], pool->learned.in_use[i]);
    is_uneven |= pool->learned.in_use[i] < QC_FULL_SPEED;
  }
  atomic_store(&pool->is_uneven, is_uneven);
  return true;
}

/* A round of measuring starts when it is due, or if the last one has changed the speeds. */
static void schedule_measuring(qc_pool *pool) {
  bool was_measuring = atomic_load(&pool->is_measuring);
  if (was_measuring && pool->steps_measured < FEWEST_MEASURED) return;
  int64_t now = qc_now();
  bool is_due = (pool->steps_measured && revise_speeds(pool)) || now >= pool->next_measuring;
  pool->steps_measured = 0;
  if (is_due) pool->next_measuring = now + MEASURING_PERIOD_NS;
  if (is_due != was_measuring) atomic_store(&pool->is_measuring, is_due);
}

/* A worker may have gone on to record a later step, and is then left out. */
static void compare_times(qc_pool *pool, uint64_t ticket) {
  qc_share_time times[QC_MOST_UNEVEN_THREADS];
  for (int i = 0; i < pool->count; i++) {
    times[i].bits = atomic_load(&pool->threads[i].timed_share);
    if (atomic_load(&pool->threads[i].timed_ticket) != ticket) times[i].bits = 0;
  }
  qc_compare_speeds(&pool->learned, times);
  if (++pool->steps_measured == MOST_MEASURED) atomic_store(&pool->is_measuring, false);
}

void qc_pool_begin(qc_pool *pool, const qc_memory *memory) {
  pool->memory = *memory;
  pool->first_ticket += qc_model.step_count;
  if (pool->learned.count > 1) schedule_measuring(pool);
}

void qc_pool_rewind(qc_pool *pool) {
  if (current_ticket(pool) >= pool->first_ticket) pool->first_ticket += qc_model.step_count;
}

void qc_pool_settle(qc_pool *pool) {
  pool->first_ticket += qc_model.step_count;
  atomic_store(&pool->progress, (pool->first_ticket - 1) << pool->piece_bits);
}

/* Not inlined, so that a serial step does not pay for this frame. */
__attribute__((noinline)) static void share_step(qc_pool *pool, int index, int32_t extent) {
  const qc_step *step = &qc_model.steps[index];
  uint64_t ticket = pool->first_ticket + index;
  publish(pool, ticket);
  qc_job job;
  if (plan_job(pool, &job, ticket, step, extent)) {
    help(pool, &job, 0);
    if (is_caller_slow(pool)) {
      await_end(pool, ticket, PATIENCE_NS);
      steal(pool, &job, 0, true);
    }
    for (qc_wait wait = {0}; current_ticket(pool) == ticket;) wait_a_moment(&wait);
  }
  if (atomic_load(&pool->is_measuring) && !is_serial(step, extent)) compare_times(pool, ticket);
}

void qc_pool_run_step(qc_pool *pool, int index, bool alone, int64_t *time) {
  const qc_step *step = &qc_model.steps[index];
  int32_t extent = (int32_t)qc_size_of(pool->sizes, step->extent);
  if (extent < 1) return;
  if (time) pool->memory.step_time = time;
  if (alone || pool->count == 1 || (is_serial(step, extent) && !is_caller_slow(pool)))
    qc_run_iterations(&pool->memory, step, 0, (qc_range){0, extent}, false);
  else
    share_step(pool, index, extent);
}

qc_pool *qc_pool_create(int threads, const qc_cores *cores, const qc_sizes *sizes) {
  size_t size = sizeof(qc_pool) + threads * sizeof(qc_thread);
  qc_pool *pool = aligned_alloc(_Alignof(qc_pool), size);
  if (!pool) return NULL;
  memset(pool, 0, size);
  pool->count = threads;
  pool->started = 1;
  pool->cores = *cores;
  pool->sizes = sizes;
  while (1 << pool->piece_bits < threads * MOST_PIECES) pool->piece_bits++;
  if (threads > QC_MOST_UNEVEN_THREADS) return pool;
  qc_rank_cores(&pool->cores, threads);
  pool->learned.count = threads;
  for (int i = 0; i < threads; i++) pool->learned.estimates[i] = qc_expected_speed(&pool->cores, i);
  revise_speeds(pool);
  return pool;
}

bool qc_pool_start(qc_pool *pool) {
  for (; pool->started < pool->count; pool->started++) {
    qc_thread *thread = &pool->threads[pool->started];
    thread->pool = pool;
    if (!qc_start_thread(&thread->handle, work, thread, &pool->cores, pool->started)) return false;
  }
  return true;
}

void qc_pool_forget_workers(qc_pool *pool) {
  pool->started = 1;
  atomic_store(&pool->progress, 0); /* the fork may have come in the middle of a step */
}

void qc_pool_destroy(qc_pool *pool) {
  if (!pool) return;
  publish(pool, ticket_to_stop(pool));
  for (int i = 1; i < pool->started; i++) qc_join_thread(pool->threads[i].handle);
  free(pool);
}
