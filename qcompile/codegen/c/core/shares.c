/* Divides a step's iterations among threads of different speeds, so that the last ends soonest. */
#include "runtime.h"

/* What `thread` would have to do with one iteration more, in the units of a halo. */
static int64_t next_load(const int32_t *counts, int thread, int halo) {
  return (counts[thread] + INT64_C(1)) * QC_HALO_UNIT + halo;
}

void qc_divide_by_speed(int32_t extent, int halo, int threads, const uint8_t *speeds,
                        int32_t *starts) {
  int32_t *counts = starts + 1, left = extent;
  int sum = 0, whole_halo = (halo + QC_HALO_UNIT - 1) / QC_HALO_UNIT;
  for (int i = 0; i < threads; i++) sum += speeds[i];
  for (int i = 0; i < threads; i++) {
    int32_t proportional = (int32_t)((int64_t)extent * speeds[i] / sum);
    left -= counts[i] = proportional > whole_halo ? proportional - whole_halo : 0;
  }
  /* Each further iteration goes to the thread that would finish it first, or the faster of two. */
  while (left) {
    int best = 0;
    for (int i = 1; i < threads; i++) {
      int64_t lead =
          next_load(counts, best, halo) * speeds[i] - next_load(counts, i, halo) * speeds[best];
      if (lead > 0 || (!lead && speeds[i] > speeds[best])) best = i;
    }
    int32_t count = counts[best];
    for (int i = best; left && i < threads; i++)
      if (speeds[i] == speeds[best] && counts[i] == count) counts[i]++, left--;
  }
  starts[0] = 0;
  for (int i = 0; i < threads; i++) starts[i + 1] += starts[i];
}

int qc_pieces_to_steal(int left, int halo, int thief_speed, int owner_speed) {
  /* The owner is taken to have one more piece in hand. A thief that is as fast always takes one. */
  int gain = (left + 1) * thief_speed * QC_HALO_UNIT;
  if (thief_speed < owner_speed) gain -= halo * owner_speed;
  return gain > 0 ? gain / ((thief_speed + owner_speed) * QC_HALO_UNIT) : 0;
}
