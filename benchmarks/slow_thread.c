/* Reads the table of steps of a loaded library, and slows some of its threads; see threads.py.
 *
 * The library is as it would be shipped. Each of its stages is replaced by one that calls the real
 * stage, and on a slowed thread then spins for a multiple of the time that this took.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "os/os.h"
#include "runtime.h"

static qc_step *real_steps;
static pthread_t caller;
static int caller_slowness, worker_slowness;

/* `index` stands in for the round. */
static int run_slowly(void *const *buffers, int32_t begin, int32_t end, int32_t index) {
  const qc_step *step = &real_steps[index];
  int slowness = pthread_equal(pthread_self(), caller) ? caller_slowness : worker_slowness;
  if (slowness == 1) return step->stage(buffers, begin, end, step->round);
  int64_t start = qc_now();
  int result = step->stage(buffers, begin, end, step->round);
  for (int64_t until = start + slowness * (qc_now() - start); qc_now() < until;) continue;
  return result;
}

/* Only the library that was wrapped last may be called. Returns 0, or -1 as `mprotect` does. */
int wrap_stages(const qc_program *program) {
  qc_step *steps = (qc_step *)program->steps;
  size_t bytes = program->step_count * sizeof *steps;
  size_t before = (uintptr_t)steps % sysconf(_SC_PAGESIZE);
  if (!(real_steps = realloc(real_steps, bytes))) return -1;
  if (mprotect((char *)steps - before, before + bytes, PROT_READ | PROT_WRITE)) return -1;
  memcpy(real_steps, steps, bytes);
  for (int i = 0; i < program->step_count; i++)
    if (steps[i].stage) steps[i].stage = run_slowly, steps[i].round = i;
  return 0;
}

/* For the calling thread, and for all others. */
void set_slowness(int own, int others) {
  caller = pthread_self(), caller_slowness = own, worker_slowness = others;
}

/* Writes the iterations and the halo of each step of the first variant of the first level. */
void describe_steps(const qc_program *program, int32_t *pairs) {
  qc_routine routine = program->levels->variants->routine;
  for (const qc_step *step = &program->steps[routine.first]; routine.count--; step++) {
    *pairs++ = step->extent;
    *pairs++ = step->depth_first ? step->depth_first->halo : 0;
  }
}
