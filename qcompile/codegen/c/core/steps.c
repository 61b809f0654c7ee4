/* Runs a part of one step, or some tasks of a depth-first group; see plan/depth_first.py. */
#include <string.h>

#include "os/os.h"
#include "runtime.h"

/* A step of a tiny model takes tens of nanoseconds, so the usual spaces are tested for first. */
static inline char *own_address(const qc_memory *memory, qc_place place, int thread) {
  if (__builtin_expect(place.space >= QC_MOVING, false)) return qc_address(memory, place);
  size_t own = place.space == QC_THREAD ? thread * memory->thread_bytes : 0;
  return (char *)((uintptr_t)memory->spaces[place.space] + (size_t)place.offset + own);
}

static inline void find_buffers(const qc_memory *memory, const qc_step *step, int thread,
                                void **buffers) {
  const qc_place *places = step->buffers;
  for (int i = 0, count = step->buffer_count; i < count; i++)
    buffers[i] = own_address(memory, places[i], thread);
}

/* A tensor in a line buffer is passed as the address that its first byte would have. */
static void run_grouped_stage(const qc_memory *memory, const qc_step *step, int thread,
                              qc_range range, const qc_depth_first *group, const qc_view *views) {
  void *buffers[step->buffer_count + 1];
  find_buffers(memory, step, thread, buffers);
  for (int i = 0; i < step->buffer_count; i++) {
    /* The line buffers lie in order after the other scratch memory. A view starts inside one. */
    int n = step->buffers[i].space == QC_THREAD ? group->line_buffer_count - 1 : -1;
    while (n >= 0 && group->line_buffers[n].offset > step->buffers[i].offset) n--;
    if (n >= 0) buffers[i] = (void *)((uintptr_t)buffers[i] - (uintptr_t)views[n].start);
  }
  step->stage(buffers, range.begin, range.end, step->round);
}

/* Where a line buffer moves on, shifts the bytes that this task keeps to its start. */
static void slide_line_buffers(const qc_memory *memory, const qc_depth_first *group, int thread,
                               const qc_view *views) {
  for (int n = 0; n < group->line_buffer_count; n++) {
    qc_view view = views[n], before = views[n - group->line_buffer_count];
    char *buffer = own_address(memory, group->line_buffers[n], thread);
    if (view.start != before.start && view.kept < view.kept_end)
      memmove(buffer, buffer + (view.kept - before.start), view.kept_end - view.kept);
  }
}

__attribute__((noinline)) static void run_tasks(const qc_memory *memory, const qc_step *step,
                                                int thread, qc_range range, bool continues) {
  const qc_depth_first *group = step->depth_first;
  int64_t *times = thread ? NULL : memory->step_time;
  for (int task = range.begin; task < range.end; task++, continues = true) {
    const qc_view *views = group->views + task * group->line_buffer_count;
    if (continues) slide_line_buffers(memory, group, thread, views);
    for (int back = group->length - 1; back >= 0; back--) {
      const qc_range *own = &group->ranges[(task + 1) * group->length - 1 - back];
      qc_range rest = *own;
      if (continues && own[-group->length].end > rest.begin) rest.begin = own[-group->length].end;
      if (rest.begin >= rest.end) continue;
      int64_t start = times ? qc_now() : 0;
      run_grouped_stage(memory, step - back, thread, rest, group, views);
      int64_t spent = times ? qc_now() - start : 0;
      if (times) times[-back] += spent, times[0] -= spent;
    }
  }
}

void qc_run_iterations(const qc_memory *memory, const qc_step *step, int thread, qc_range range,
                       bool continues) {
  if (step->depth_first) return run_tasks(memory, step, thread, range, continues);
  void *buffers[step->buffer_count + 1];
  find_buffers(memory, step, thread, buffers);
  step->stage(buffers, range.begin, range.end, step->round);
}
