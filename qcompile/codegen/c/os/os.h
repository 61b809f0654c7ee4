/* All that the runtime asks of the system, beyond standard C. This folder has it for Linux.
 * A library takes one of glibc.c, musl.c and android.c, and all the other files. */
#ifndef QC_OS_H
#define QC_OS_H

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

/* Tests put a made-up /proc and /sys here. */
#ifndef QC_ROOT
#define QC_ROOT ""
#endif

/* The monotonic clock, in nanoseconds. */
static inline int64_t qc_now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* Locks */

typedef pthread_mutex_t qc_mutex;
#define QC_MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER

static inline void qc_mutex_init(qc_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
static inline void qc_mutex_destroy(qc_mutex *mutex) { pthread_mutex_destroy(mutex); }
static inline void qc_lock(qc_mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void qc_unlock(qc_mutex *mutex) { pthread_mutex_unlock(mutex); }

/* cores.c */

enum { QC_MOST_RANKED_CORES = 64 };

typedef struct {
  int number, capacity;
} qc_core;

/* The cores that a context's threads may run on. */
typedef struct qc_cores {
  int count;
  cpu_set_t mask[8]; /* the kernel refuses a mask that is smaller than its own */
  /* If OpenMP has pinned the caller, these are the cores outside its pin. Otherwise none. */
  int other_count;
  cpu_set_t others[8];
  /* If the threads need cores of several kinds, these are all the cores, the fastest first. */
  bool is_ranked;
  qc_core ranked[QC_MOST_RANKED_CORES];
} qc_cores;

void qc_find_cores(qc_cores *cores);
/* How many of `count` cores the cgroup's CPU quota lets the process keep busy; at least 1. */
int qc_cores_within_quota(int count);

/* threads.c */

typedef pthread_t qc_thread_handle;

/* Starts worker `number`, from 1 on. It takes no signals. Returns false if the system refuses. */
bool qc_start_thread(qc_thread_handle *handle, void *(*work)(void *), void *argument,
                     const qc_cores *cores, int number);
void qc_join_thread(qc_thread_handle handle);
void qc_yield(void);
/* A futex wait: sleeps if `word` has that value, until it is woken, perhaps spuriously. */
void qc_sleep_if_equal(_Atomic uint32_t *word, uint32_t value);
void qc_wake_all(_Atomic uint32_t *word);

/* kinds.c */

/* Ranks the cores, if the system says that `threads` of them cannot all be of the fastest kind. */
void qc_rank_cores(qc_cores *cores, int threads);
/* The speed of a thread's kind of core, as a fraction of the fastest. The caller is thread 0. */
float qc_expected_speed(const qc_cores *cores, int thread);
void qc_hold_to_kind(qc_thread_handle handle, const qc_cores *cores, int thread);

/* The platform's own file */

void qc_pin_thread(qc_thread_handle handle, const cpu_set_t *mask, size_t bytes);
/* The handlers run around each fork, until the library is unloaded. */
void qc_watch_forks(void (*before)(void), void (*in_parent)(void), void (*in_child)(void));

/* memory.c */

typedef struct {
  char *data;
  void *mapping;
  size_t mapped_bytes;
} qc_region;

/* Maps zeroed pages. Returns false if there is not enough memory. */
bool qc_map_region(qc_region *region, size_t bytes);
void qc_unmap_region(qc_region region);
/* Whether these constant bytes are enough to be worth evicting, and would come back from a file. */
bool qc_can_evict(const char *start, size_t bytes);
/* Takes their whole pages out of the resident memory, until they are read again. */
void qc_evict(const char *start, size_t bytes);
/* Whether this code was written to after it was loaded, as for a breakpoint. */
bool qc_is_patched(const char *start, size_t bytes);

/* shared_library.c */

/* The library is never closed. After a failure, the result is NULL and `reason` says why. */
void *qc_open_shared_library(const char *name, const char **reason);
void *qc_find_symbol(void *library, const char *name);

/* cpu.c: all that depends on the architecture. */

/* The first feature that this CPU lacks, or NULL. The list has a profile's names, then NULL. */
const char *qc_missing_feature(const char *const *features);
void qc_cpu_relax(void);
/* Rounds to nearest, keeps subnormals and masks exceptions. Returns the mode before. */
uint64_t qc_enter_float_mode(void);
void qc_leave_float_mode(uint64_t before);

#endif
