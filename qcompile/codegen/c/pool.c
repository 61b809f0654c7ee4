/* Runs steps on a pool of threads, of which the caller is the first.
 *
 * A step's iterations are divided evenly into one share for each thread, the same way in every
 * step, so that a thread finds its inputs in its own cache. A thread takes pieces from the front of
 * its share, then from the back of the others. A step ends when its pieces are done, whoever did
 * them: nobody waits for a worker that is asleep or has no core.
 *
 * To start a step the caller publishes one number, the ticket. Tickets only grow, and name their
 * step. A share records which ticket its claims belong to, so it needs no reset, and a worker that
 * comes late finds nothing to claim. A claim therefore proves that the call's memory is valid.
 */
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "runtime.h"

/* A waiting thread spins, then offers its core to others, and then, if it is a worker, sleeps. */
enum { SPIN_NS = 20 * 1000, AWAKE_NS = 500 * 1000, SPINS_PER_CLOCK_READING = 32 };

/* A share's claims are one word: the ticket, then the pieces taken from the front and the back. */
enum { COUNT_BITS = 4, MOST_PIECES = (1 << COUNT_BITS) - 1, TICKET_SHIFT = 2 * COUNT_BITS };

#define STOP UINT64_MAX
/* Two lines, because a CPU fetches them in pairs. */
#define APART _Alignas(2 * QC_CACHE_LINE)

typedef struct {
  APART _Atomic uint64_t claims;
  qc_pool *pool;
  pthread_t handle;
} qc_thread;

struct qc_pool {
  int count, started; /* both include the caller */
  APART qc_memory memory;
  APART uint64_t first_ticket; /* of the next routine; a multiple of the model's step count */
  APART _Atomic uint64_t ticket;
  APART _Atomic uint32_t alarm; /* a worker makes it odd to sleep; the caller counts on to wake */
  APART _Atomic uint32_t done;  /* iterations that the workers have run, ever */
  qc_thread threads[];
};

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
  if (now - wait->since >= SPIN_NS) sched_yield();
  return now - wait->since;
}

static void run_iterations(const qc_memory *memory, const qc_step *step, int thread, int32_t begin,
                           int32_t end) {
  void *buffers[step->buffer_count + 1];
  for (int i = 0; i < step->buffer_count; i++) {
    qc_place place = step->buffers[i];
    if (place.space == QC_THREAD) place.offset += thread * memory->thread_bytes;
    buffers[i] = qc_address(memory, place);
  }
  step->stage(buffers, begin, end, step->round);
}

/* Where part `index` of `parts` starts. Rounds up, so that the first part is never empty. */
static int32_t boundary(int32_t extent, int index, int parts) {
  return (int32_t)(((int64_t)extent * index + parts - 1) / parts);
}

/* Runs what is left of `owner`'s share. Returns the number of iterations. */
static uint32_t run_share(qc_pool *pool, uint64_t ticket, const qc_step *step, int owner,
                          int thread) {
  int32_t start = boundary(step->extent, owner, pool->count);
  int32_t length = boundary(step->extent, owner + 1, pool->count) - start;
  int pieces = length < MOST_PIECES ? length : MOST_PIECES;
  if (!pieces) return 0;

  _Atomic uint64_t *word = &pool->threads[owner].claims;
  uint64_t seen = atomic_load(word), unclaimed = ticket << TICKET_SHIFT;
  uint32_t iterations = 0;
  while (seen >> TICKET_SHIFT <= ticket) {
    uint64_t claims = seen < unclaimed ? unclaimed : seen;
    int front = claims >> COUNT_BITS & MOST_PIECES, back = claims & MOST_PIECES;
    if (front + back == pieces) break;
    claims += owner == thread ? 1 << COUNT_BITS : 1;
    if (!atomic_compare_exchange_weak(word, &seen, claims)) continue;
    seen = claims;
    int piece = owner == thread ? front : pieces - 1 - back;
    int32_t begin = boundary(length, piece, pieces), end = boundary(length, piece + 1, pieces);
    run_iterations(&pool->memory, step, thread, start + begin, start + end);
    iterations += end - begin;
  }
  return iterations;
}

static uint64_t await_ticket(qc_pool *pool, uint64_t last) {
  qc_wait wait = {0};
  uint64_t ticket;
  while ((ticket = atomic_load(&pool->ticket)) == last) {
    if (wait_a_moment(&wait) < AWAKE_NS) continue;
    uint32_t alarm = atomic_fetch_or(&pool->alarm, 1) | 1;
    if (atomic_load(&pool->ticket) == last)
      syscall(SYS_futex, &pool->alarm, FUTEX_WAIT_PRIVATE, alarm, NULL, NULL, 0);
  }
  return ticket;
}

static void publish(qc_pool *pool, uint64_t ticket) {
  atomic_store(&pool->ticket, ticket);
  if (atomic_load(&pool->alarm) & 1) {
    atomic_fetch_add(&pool->alarm, 1);
    syscall(SYS_futex, &pool->alarm, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
  }
}

static void *work(void *argument) {
  qc_thread *self = argument;
  qc_pool *pool = self->pool;
  int thread = (int)(self - pool->threads);
  qc_enter_float_mode();
  for (uint64_t ticket = 0; (ticket = await_ticket(pool, ticket)) != STOP;) {
    const qc_step *step = &qc_model.steps[ticket % qc_model.step_count];
    for (int i = 0; i < pool->count && atomic_load(&pool->ticket) == ticket; i++) {
      uint32_t iterations = run_share(pool, ticket, step, (thread + i) % pool->count, thread);
      if (iterations) atomic_fetch_add(&pool->done, iterations);
    }
  }
  return NULL;
}

static void run_step(qc_pool *pool, int index) {
  const qc_step *step = &qc_model.steps[index];
  if (step->extent == 1 || pool->count == 1)
    return run_iterations(&pool->memory, step, 0, 0, step->extent);
  uint64_t ticket = pool->first_ticket + index;
  uint32_t due = atomic_load(&pool->done) + step->extent;
  publish(pool, ticket);
  for (int owner = 0; owner < pool->count && (!owner || atomic_load(&pool->done) != due); owner++)
    due -= run_share(pool, ticket, step, owner, 0);
  for (qc_wait wait = {0}; atomic_load(&pool->done) != due;) wait_a_moment(&wait);
}

void qc_pool_execute(qc_pool *pool, qc_routine routine, const qc_memory *memory, int64_t *times) {
  uint64_t float_mode = qc_enter_float_mode();
  pool->memory = *memory;
  pool->first_ticket += qc_model.step_count;
  for (int i = 0; i < routine.count; i++) {
    int64_t start = times ? qc_now() : 0;
    run_step(pool, routine.first + i);
    if (times) times[i] = qc_now() - start;
  }
  qc_leave_float_mode(float_mode);
}

qc_pool *qc_pool_create(int threads) {
  size_t size = sizeof(qc_pool) + threads * sizeof(qc_thread);
  qc_pool *pool = aligned_alloc(_Alignof(qc_pool), size);
  if (!pool) return NULL;
  memset(pool, 0, size);
  pool->count = threads;
  pool->started = 1;
  return pool;
}

bool qc_pool_start(qc_pool *pool) {
  if (pool->started == pool->count) return true;
  sigset_t all, before; /* the program's signals are not for our threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  for (; pool->started < pool->count; pool->started++) {
    qc_thread *thread = &pool->threads[pool->started];
    thread->pool = pool;
    if (pthread_create(&thread->handle, NULL, work, thread)) break;
    pthread_setname_np(thread->handle, "qcompile");
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return pool->started == pool->count;
}

void qc_pool_forget_workers(qc_pool *pool) {
  pool->started = 1;
  atomic_store(&pool->ticket, 0); /* the fork may have come in the middle of a step */
}

void qc_pool_destroy(qc_pool *pool) {
  if (!pool) return;
  publish(pool, STOP);
  for (int i = 1; i < pool->started; i++) pthread_join(pool->threads[i].handle, NULL);
  free(pool);
}
