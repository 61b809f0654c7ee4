/* Starting threads, putting them to sleep and waking them. */
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "os/os.h"

/* musl's default is an eighth of this. Pages that are never touched cost no memory. */
enum { LEAST_STACK_BYTES = 1 << 20 };

static bool create_thread(pthread_t *handle, void *(*work)(void *), void *argument) {
  pthread_attr_t attributes;
  if (pthread_attr_init(&attributes)) return false;
  size_t bytes = 0;
  pthread_attr_getstacksize(&attributes, &bytes);
  if (bytes < LEAST_STACK_BYTES) pthread_attr_setstacksize(&attributes, LEAST_STACK_BYTES);
  bool created = !pthread_create(handle, &attributes, work, argument);
  pthread_attr_destroy(&attributes);
  return created;
}

bool qc_start_thread(qc_thread_handle *handle, void *(*work)(void *), void *argument,
                     const qc_cores *cores, int number) {
  sigset_t all, before; /* the new thread inherits the blocked signals */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  bool started = create_thread(handle, work, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!started) return false;
  pthread_setname_np(*handle, "qcompile");
  if (cores->is_ranked) qc_hold_to_kind(*handle, cores, number);
  /* A pinned caller cannot make way for a worker, so workers keep off its cores while they can. */
  if (cores->other_count)
    qc_pin_thread(*handle, number <= cores->other_count ? cores->others : cores->mask,
                  sizeof cores->mask);
  return true;
}

void qc_join_thread(qc_thread_handle handle) { pthread_join(handle, NULL); }

void qc_yield(void) { sched_yield(); }

void qc_sleep_if_equal(_Atomic uint32_t *word, uint32_t value) {
  syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, value, NULL, NULL, 0);
}

void qc_wake_all(_Atomic uint32_t *word) {
  syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}
