/* Cores of several kinds, as in ARM's big.LITTLE: which threads go on which.
 *
 * The pool learns each thread's speed, which is of use only while the thread stays on one kind of
 * core. So where a pool needs more than the fastest kind, each worker is held to one kind. The
 * caller is not held, but one of the fastest cores is left free for it.
 */
#include <stdio.h>

#include "os/os.h"

/* The cores of one kind may differ a little in their highest frequency. */
static const float SAME_KIND = 0.85f;

/* Fills in the cores' numbers and what `file` says of each. False unless it says so of all. */
static bool read_capacities(const qc_cores *cores, const char *file, qc_core *found) {
  for (int number = 0, count = 0; count < cores->count; number++) {
    if (!CPU_ISSET_S(number, sizeof cores->mask, cores->mask)) continue;
    char path[128];
    snprintf(path, sizeof path, QC_ROOT "/sys/devices/system/cpu/cpu%d/%s", number, file);
    FILE *stream = fopen(path, "re");
    if (!stream) return false;
    int capacity;
    bool is_read = fscanf(stream, "%d", &capacity) == 1 && capacity > 0;
    fclose(stream);
    if (!is_read) return false;
    int at = count++;
    for (; at && found[at - 1].capacity < capacity; at--) found[at] = found[at - 1];
    found[at] = (qc_core){number, capacity};
  }
  return true;
}

void qc_rank_cores(qc_cores *cores, int threads) {
  qc_core *ranked = cores->ranked;
  if (threads < 2 || cores->count > QC_MOST_RANKED_CORES || cores->other_count) return;
  if (!read_capacities(cores, "cpu_capacity", ranked) &&
      !read_capacities(cores, "cpufreq/cpuinfo_max_freq", ranked))
    return;
  for (int i = 1; i < cores->count; i++)
    if (ranked[i].capacity >= SAME_KIND * ranked[i - 1].capacity)
      ranked[i].capacity = ranked[i - 1].capacity;
  cores->is_ranked = ranked[threads - 1].capacity < ranked[0].capacity;
}

float qc_expected_speed(const qc_cores *cores, int thread) {
  return cores->is_ranked ? (float)cores->ranked[thread].capacity / cores->ranked[0].capacity : 1;
}

void qc_hold_to_kind(qc_thread_handle handle, const qc_cores *cores, int thread) {
  qc_cores kind = {0};
  for (int i = 0; i < cores->count; i++)
    if (cores->ranked[i].capacity == cores->ranked[thread].capacity)
      CPU_SET_S(cores->ranked[i].number, sizeof kind.mask, kind.mask);
  qc_pin_thread(handle, kind.mask, sizeof kind.mask);
}
