/* Finds races and unwritten reads in shared memory, and counts its bank conflicts.
 *
 * Two threads' accesses to a byte race unless a barrier lies between them, both are reads, or both
 * are atomic. Lanes of one warp get no exception: since Volta they need a bar.warp.sync. */
#include <stdlib.h>

#include "machine.h"

enum { BANKS = 32, BANK_BYTES = 4, SEVERAL_WARPS = -1 };

/* The accesses of one kind to one byte that a later access could race with. */
typedef struct {
  u32 time, lanes;
  int warp;
} Accesses;

struct SharedHistory {
  Accesses of_kind[3];
};

SharedHistory *new_shared_history(u32 bytes) { return calloc(bytes, sizeof(SharedHistory)); }

static inline bool happened_before(const Accesses *earlier, const Warp *warp, int lane) {
  if (earlier->time < warp->block->barrier_at) return true;
  if (earlier->warp != warp->index) return false;
  FOR_LANES(other, earlier->lanes & ~(1u << lane))
    if (earlier->time >= warp->synced_at[lane][other]) return false;
  return true;
}

static inline void record(Accesses *accesses, const Warp *warp, int lane) {
  if (happened_before(accesses, warp, lane)) *accesses = (Accesses){.warp = warp->index};
  if (accesses->warp != warp->index) accesses->warp = SEVERAL_WARPS;
  accesses->lanes |= 1u << lane;
  accesses->time = warp->block->now;
}

static bool is_declared(const ptx_launch *launch, u64 address, u32 bytes) {
  FOR_EACH(variable, launch->kernel->shared_variables)
    if (variable->start <= address && address + bytes <= variable->start + variable->bytes)
      return true;
  u32 start = launch->kernel->dynamic_shared_start;
  return start <= address && address + bytes <= start + launch->shared_bytes;
}

void check_shared_access(Warp *warp, const Instruction *in, int lane, u32 address, u32 bytes,
                         AccessKind kind) {
  static const char *const names[] = {"read", "write", "atomic"};
  const Block *block = warp->block;
  if (!is_declared(block->launch, address, bytes))
    trap_in(warp, in, lane, "shared access out of bounds, at %u", address);
  for (u32 at = address; at < address + bytes; at++) {
    Accesses *history = block->history[at].of_kind;
    if (kind != WRITE && history[WRITE].time < block->started_at)
      trap_in(warp, in, lane, "read of unwritten shared memory, at %u", at);
    for (AccessKind other = READ; other <= ATOMIC; other++)
      if ((other != kind || kind == WRITE) && !happened_before(&history[other], warp, lane))
        trap_in(warp, in, lane, "race in shared memory with another thread's %s, at %u",
                names[other], at);
    record(&history[kind], warp, lane);
  }
}

/* The passes that one phase takes: the most distinct words that it wants of any one bank. An
 * aligned access of several words meets another in all of its banks or in none, so its first word
 * stands for it. */
static int passes(const Row addresses, u32 lanes) {
  u32 words[BANKS][LANES];
  int counts[BANKS] = {}, most = 0;
  FOR_LANES(lane, lanes) {
    u32 word = (u32)addresses[lane] / BANK_BYTES, bank = word % BANKS;
    int i = 0;
    while (i < counts[bank] && words[bank][i] != word) i++;
    if (i == counts[bank]) words[bank][counts[bank]++] = word;
    if (counts[bank] > most) most = counts[bank];
  }
  return most;
}

/* A phase moves at most 128 bytes. It serves the whole warp for accesses of up to 4 bytes, half of
 * it for 8 bytes, and a quarter for 16. */
void count_bank_conflicts(Block *block, const Row addresses, u32 lanes, u32 bytes) {
  int width = bytes <= BANK_BYTES ? LANES : BANKS * BANK_BYTES / bytes;
  for (int first = 0; first < LANES; first += width) {
    u32 phase = lanes & ALL_LANES >> (LANES - width) << first;
    if (!phase) continue;
    block->banks.phases++;
    block->banks.conflicts += passes(addresses, phase) - 1;
  }
}
