/* Learns how fast each thread is, from the times that threads take for iterations of one step.
 *
 * A single time says little: a thread may have been interrupted, or have had the short iterations.
 * So each one moves an estimate by a bounded factor, and the estimate settles near their median.
 */
#include "runtime.h"

static const float LARGEST_MOVE = 1.08f;
/* About what a share of any size costs in cache misses. If it counted, a small share would make its
 * thread seem slow, and so grow smaller still. A time under twice this says nothing. */
static const float OVERHEAD_NS = 700;
/* Threads that are this close to the fastest count as its equals; stealing evens out the rest. */
static const float NEARLY_FULL = 0.7f;
/* A slow thread that is late holds all others up, while one that is early wastes little. */
static const float CAUTION = 0.92f;
/* A thread that gets no work cannot be timed, so its estimate rises until it gets some. */
static const float RECOVERY = 1.02f;
static const float SLOWEST = 2.0f / QC_FULL_SPEED, WORTH_A_CHANGE = 1.12f;

static float clamped(float value, float low, float high) {
  return value < low ? low : value > high ? high : value;
}

static float rate_of(qc_share_time time) {
  return time.iterations / (time.nanoseconds - clamped(time.nanoseconds / 2, 0, OVERHEAD_NS));
}

void qc_compare_speeds(qc_speeds *speeds, const qc_share_time *times) {
  float *estimates = speeds->estimates;
  int fastest = -1;
  for (int i = 0; i < speeds->count; i++)
    if (times[i].nanoseconds && (fastest < 0 || estimates[i] > estimates[fastest])) fastest = i;
  for (int i = 0; i < speeds->count; i++) {
    if (times[i].nanoseconds < 2 * OVERHEAD_NS) continue;
    speeds->has_news = true;
    if (i == fastest) continue;
    float seen = estimates[fastest] * rate_of(times[i]) / rate_of(times[fastest]);
    estimates[i] = clamped(seen, estimates[i] / LARGEST_MOVE, estimates[i] * LARGEST_MOVE);
    speeds->compared[i] = speeds->compared[fastest] = true;
  }
}

bool qc_revise_speeds(qc_speeds *speeds) {
  float *estimates = speeds->estimates, best = 0;
  for (int i = 0; i < speeds->count; i++)
    if (estimates[i] > best) best = estimates[i];
  uint8_t rounded[QC_MOST_UNEVEN_THREADS];
  bool changed = false;
  for (int i = 0; i < speeds->count; i++) {
    float rise = speeds->has_news && !speeds->compared[i] ? RECOVERY : 1;
    estimates[i] = clamped(estimates[i] / best * rise, SLOWEST, 1);
    speeds->compared[i] = false;
    float cautious = estimates[i] < NEARLY_FULL ? estimates[i] * CAUTION : 1;
    rounded[i] = (uint8_t)(cautious * QC_FULL_SPEED + 0.5f);
    int old = speeds->in_use[i];
    changed |= rounded[i] > old * WORTH_A_CHANGE || old > rounded[i] * WORTH_A_CHANGE;
  }
  for (int i = 0; changed && i < speeds->count; i++) speeds->in_use[i] = rounded[i];
  speeds->has_news = false;
  return changed;
}
