/* Runs steps on a work-stealing pool of threads, of which the caller is the first.
 *
 * A step's iterations are cut into pieces, and those into one share for each thread, the same way
 * in every step, so that a thread finds its inputs in its own cache. A thread takes pieces from the
 * front of its share, then from the back of the others. A step ends when its pieces are done,
 * whoever did them: nobody waits for a worker that is asleep or has no core.
 *
 * One atomic word, `progress`, holds the current step's ticket in its high bits and a count of
 * finished pieces in its low bits. Tickets only grow, and modulo the number of steps a ticket is
 * its step's index. Finishing the last piece overflows the count into the ticket, so every thread
 * moves to the next step without a signal from the caller. The caller runs a step of one iteration
 * by itself, and an empty step ends each routine.
 *
 * A share records which ticket its claims belong to, so it needs no reset, and a worker that comes
 * late finds nothing to claim. A claim therefore proves that the call's memory is valid.
 *
 * An extent may change from call to call, and a worker needs it before it can claim anything. So
 * the caller moves `progress` to an empty step before it changes the sizes, and a worker trusts an
 * extent only if the ticket is still current after it has read that.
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

/* A share's claims are one word: the ticket, then the pieces taken from the front and the back. */
enum { COUNT_BITS = 4, MOST_PIECES = (1 << COUNT_BITS) - 1, TICKET_SHIFT = 2 * COUNT_BITS };

/* Prevents false sharing. It takes two cache lines, because a CPU fetches them in pairs. */
#define OWN_LINES _Alignas(2 * QC_CACHE_LINE)

typedef struct {
  OWN_LINES _Atomic uint64_t claims;
  bool delays_stealing; /* false while some thread seems to be absent */
  qc_pool *pool;
  qc_thread_handle handle;
} qc_thread;

struct qc_pool {
  int count, started; /* both include the caller */
  int piece_bits;     /* the low bits of `progress` that count pieces */
  qc_cores cores;
  const qc_sizes *sizes;
  OWN_LINES qc_memory memory;
  OWN_LINES uint64_t first_ticket; /* of this run of steps; a multiple of the model's step count */
  OWN_LINES _Atomic uint64_t progress;
  /* The futex. A worker makes it odd before it sleeps, and the caller increments it to wake all. */
  OWN_LINES _Atomic uint32_t alarm;
  qc_thread threads[];
};

/* A step that is under way. */
typedef struct {
  uint64_t ticket;
  const qc_step *step;
  int32_t extent;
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

/* Runs what is left of `owner`'s share, half at a time. Returns whether it ran the whole share. */
static bool run_share(qc_pool *pool, const qc_job *job, int owner, int thread) {
  uint64_t ticket = job->ticket;
  int total = job->extent < pool->count * MOST_PIECES ? job->extent : pool->count * MOST_PIECES;
  int start = boundary(total, owner, pool->count);
  int pieces = boundary(total, owner + 1, pool->count) - start, finished = 0, carry = 0;

  _Atomic uint64_t *word = &pool->threads[owner].claims;
  uint64_t seen = pieces ? atomic_load(word) : UINT64_MAX, unclaimed = ticket << TICKET_SHIFT;
  while (seen >> TICKET_SHIFT <= ticket) {
    uint64_t claims = seen < unclaimed ? unclaimed : seen;
    int front = claims >> COUNT_BITS & MOST_PIECES, back = claims & MOST_PIECES;
    int taken = (pieces - front - back + 1) / 2;
    if (!taken) break;
    claims += owner == thread ? taken << COUNT_BITS : taken;
    if (!atomic_compare_exchange_weak(word, &seen, claims)) continue;
    seen = claims;
    int first = start + (owner == thread ? front : pieces - back - taken);
    qc_range range = {boundary(job->extent, first, total),
                      boundary(job->extent, first + taken, total)};
    qc_run_iterations(&pool->memory, job->step, thread, range, finished && owner == thread);
    finished += taken;
    if (!first) carry = (1 << pool->piece_bits) - total;
  }
  if (finished) atomic_fetch_add(&pool->progress, finished + carry);
  return finished && finished == pieces;
}

static void help(qc_pool *pool, const qc_job *job, int thread) {
  uint64_t ticket = job->ticket;
  qc_thread *self = &pool->threads[thread];
  run_share(pool, job, thread, thread);
  if (self->delays_stealing && current_ticket(pool) == ticket)
    for (int64_t end = qc_now() + STEAL_DELAY_NS; current_ticket(pool) == ticket && qc_now() < end;)
      continue;
  self->delays_stealing = true;
  for (int i = 1; i < pool->count && current_ticket(pool) == ticket; i++)
    if (run_share(pool, job, (thread + i) % pool->count, thread))
      self->delays_stealing = false;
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
    qc_job job = {ticket, step, (int32_t)qc_size_of(pool->sizes, step->extent)};
    if (step->threads == QC_ONE_THREAD) continue;
    if (job.extent > 1 && (step->extent > 0 || current_ticket(pool) == ticket))
      help(pool, &job, (int)(self - pool->threads));
  }
  return NULL;
}

void qc_pool_begin(qc_pool *pool, const qc_memory *memory) {
  pool->memory = *memory;
  pool->first_ticket += qc_model.step_count;
}

void qc_pool_rewind(qc_pool *pool) {
  if (current_ticket(pool) >= pool->first_ticket) pool->first_ticket += qc_model.step_count;
}

void qc_pool_settle(qc_pool *pool) {
  pool->first_ticket += qc_model.step_count;
  atomic_store(&pool->progress, (pool->first_ticket - 1) << pool->piece_bits);
}

void qc_pool_run_step(qc_pool *pool, int index, bool alone, int64_t *time) {
  const qc_step *step = &qc_model.steps[index];
  qc_job job = {pool->first_ticket + index, step, (int32_t)qc_size_of(pool->sizes, step->extent)};
  if (job.extent < 1) return;
  if (time) pool->memory.step_time = time;
  if (job.extent == 1 || alone || pool->count == 1 || step->threads == QC_ONE_THREAD)
    return qc_run_iterations(&pool->memory, step, 0, (qc_range){0, job.extent}, false);
  publish(pool, job.ticket);
  help(pool, &job, 0);
  for (qc_wait wait = {0}; current_ticket(pool) == job.ticket;) wait_a_moment(&wait);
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
