/* The state of a running block, and what operations use of it. */
#pragma once
#include "program.h"

#define ALL_LANES 0xFFFFFFFFu
#define GARBAGE 0xA5A5A5A5A5A5A5A5u

#define FOR_ALL_LANES(lane) for (int lane = 0; lane < LANES; lane++)
#define FOR_LANES(lane, mask)                                                                      \
  for (u32 rest_ = (mask), lane; rest_ && (lane = __builtin_ctz(rest_), true); rest_ &= rest_ - 1)

typedef struct SharedHistory SharedHistory;

typedef struct {
  const ptx_launch *launch;
  unsigned index[3];
  char *shared;
  SharedHistory *history; /* of each byte of shared memory */
  /* A clock that ticks at each synchronization, and what it showed at the block's start and after
   * its latest barrier. */
  u32 now, started_at, barrier_at;
  ptx_allocation recent; /* where the last global access went */
  ptx_bank_counts banks;
} Block;

struct Warp {
  Block *block;
  int index;
  Row *registers;
  const Row *constants;
  char *local;
  /* Masks of lanes: those that have not exited, those that wait for others at their instruction,
   * and those that execute the present one. */
  u32 live, waiting, active;
  int next[LANES];
  u32 synced_at[LANES][LANES]; /* when two lanes last left a bar.warp.sync together */
};

static inline const u64 *operand(const Warp *warp, const Instruction *in, int position) {
  int number = in->operands[position];
  return number < 0 ? warp->constants[~number] : warp->registers[number];
}

/* Writes a register in the active lanes. */
void set_operand(Warp *warp, const Instruction *in, int position, const Row values);

/* The lanes in which a predicate holds. */
u32 true_lanes(const Row predicate);

_Noreturn void trap_in(const Warp *warp, const Instruction *in, int lane, const char *format, ...)
    __attribute__((format(printf, 4, 5)));

/* memory.c */

typedef enum { READ, WRITE, ATOMIC } AccessKind;

/* The address in each lane, from the two operands that start at `position`. */
void addresses_of(const Warp *warp, const Instruction *in, int position, Row addresses);

/* Checks one access by the active lanes, and gives the place of each lane's bytes. */
void access_memory(Warp *warp, const Instruction *in, const Row addresses, u32 bytes,
                   AccessKind kind, char *places[LANES]);

/* Applies the operator that an atomic or a reduction names, to values that are extended. */
u64 combine(const Opcode *opcode, u64 old, u64 value);

/* shared_memory.c */

SharedHistory *new_shared_history(u32 bytes);
void check_shared_access(Warp *warp, const Instruction *in, int lane, u32 address, u32 bytes,
                         AccessKind kind);
void count_bank_conflicts(Block *block, const Row addresses, u32 lanes, u32 bytes);

/* warps.c */

/* Gives each thread the result of a bar.red. */
void reduce_at_barrier(Warp *warps, int count, const Instruction *in);
