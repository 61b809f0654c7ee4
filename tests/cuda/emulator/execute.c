/* Runs a grid: one block at a time, and in it one warp at a time from barrier to barrier.
 *
 * Each lane has its own place in the code. Those at the earliest place run together, so lanes that
 * a branch has parted meet again where their paths join. */
#include <fenv.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "machine.h"

enum { MOST_SHARED_BYTES = 48 << 10, TRAP_STATUS = 70 };

const Operation control_operations[] = {
    {"bra?(.uni)", NULL, BRANCH},
    {"@(ret|exit)", NULL, EXIT},
    {"@(bar|barrier).@(sync|red.@(popc|and|or))?(.aligned)?(.u32|.pred)", NULL, BARRIER},
    {},
};

void trap(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("PTX trap: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  _exit(TRAP_STATUS);
}

void trap_in(const Warp *warp, const Instruction *in, int lane, const char *format, ...) {
  char cause[256];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  const Block *block = warp->block;
  trap("%s: `%s` at line %d, in thread %d of block (%u, %u, %u) of %s", cause, in->opcode->text,
       in->line, warp->index * LANES + lane, block->index[0], block->index[1], block->index[2],
       block->launch->kernel->name);
}

void set_operand(Warp *warp, const Instruction *in, int position, const Row values) {
  u64 *row = warp->registers[in->operands[position]];
  if (warp->active == ALL_LANES)
    memmove(row, values, sizeof(Row));
  else
    FOR_LANES(lane, warp->active) row[lane] = values[lane];
}

u32 true_lanes(const Row predicate) {
  u32 lanes = 0;
  FOR_ALL_LANES(lane) lanes |= (u32)(predicate[lane] & 1) << lane;
  return lanes;
}

/* A warp */

static void send(Warp *warp, u32 lanes, int place) {
  FOR_LANES(lane, lanes) warp->next[lane] = place;
}

static u32 lanes_at(const Warp *warp, u32 lanes, int place) {
  FOR_LANES(lane, lanes)
    if (warp->next[lane] != place) lanes &= ~(1u << lane);
  return lanes;
}

static int earliest_place(const Warp *warp, u32 lanes) {
  int place = INT_MAX;
  FOR_LANES(lane, lanes)
    if (warp->next[lane] < place) place = warp->next[lane];
  return place;
}

/* Whether all the lanes that an instruction needs have reached it. */
static bool all_arrived(const Warp *warp, const Instruction *in) {
  Control control = in->opcode->operation->control;
  if (control == BARRIER) return false;
  if (control == WHOLE_WARP) return warp->active == ALL_LANES;
  const u64 *members = operand(warp, in, in->count - 1);
  u32 needed = 0;
  FOR_LANES(lane, warp->active) {
    if (!(members[lane] >> lane & 1)) trap_in(warp, in, lane, "a thread is not in its own mask");
    needed |= members[lane];
  }
  return !(needed & warp->live & ~warp->active);
}

static void run_instruction(Warp *warp, const Instruction *in) {
  const Opcode *opcode = in->opcode;
  if (opcode->rounding != FE_TONEAREST) fesetround(opcode->rounding);
  opcode->operation->run(warp, in);
  if (opcode->rounding != FE_TONEAREST) fesetround(FE_TONEAREST);
}

/* Runs `group` from `place` until it parts, waits, exits or catches up with lanes at `limit`. */
static void run_group(Warp *warp, u32 group, int place, int limit) {
  const Instruction *code = warp->block->launch->kernel->instructions.items;
  while (place < limit) {
    const Instruction *in = &code[place++];
    u32 active = group;
    if (in->guard) active &= true_lanes(warp->registers[in->guard]) ^ -(u32)in->guard_negated;
    if (!(warp->active = active)) continue;
    Control control = in->opcode->operation->control;
    if (control == PLAIN) {
      run_instruction(warp, in);
    } else if (control == BRANCH && active == group) {
      place = in->operands[0];
    } else if (control == BRANCH) {
      send(warp, active, in->operands[0]);
      return send(warp, group & ~active, place);
    } else if (control == EXIT) {
      warp->live &= ~active;
      warp->waiting = 0; /* those that waited for these lanes look again */
      return send(warp, group & ~active, place);
    } else {
      u32 earlier = lanes_at(warp, warp->waiting, place - 1);
      warp->active |= earlier;
      if (!all_arrived(warp, in)) {
        warp->waiting |= active;
        send(warp, active, place - 1);
        return send(warp, group & ~active, place);
      }
      warp->waiting &= ~earlier;
      group |= earlier;
      run_instruction(warp, in);
    }
  }
  send(warp, group, place);
}

/* Until each lane has exited or waits. */
static void run_warp(Warp *warp) {
  for (u32 ready; (ready = warp->live & ~warp->waiting);) {
    int place = earliest_place(warp, ready);
    u32 group = lanes_at(warp, ready, place);
    run_group(warp, group, place, earliest_place(warp, ready & ~group));
  }
}

/* A block */

static unsigned volume(const unsigned size[3]) { return size[0] * size[1] * size[2]; }

static u32 lanes_of(const Warp *warp) {
  unsigned rest = volume(warp->block->launch->block) - warp->index * LANES;
  return rest < LANES ? (1u << rest) - 1 : ALL_LANES;
}

/* The barrier at which all threads wait, or null if they have all exited. */
static const Instruction *common_barrier(Warp *warps, int count) {
  const Instruction *code = warps->block->launch->kernel->instructions.items, *barrier = NULL;
  for (Warp *warp = warps; warp < warps + count; warp++)
    FOR_LANES(lane, warp->live) {
      const Instruction *in = &code[warp->next[lane]];
      if (in->opcode->operation->control != BARRIER)
        trap_in(warp, in, lane, "mismatched warp synchronization: some lanes never arrive");
      if (barrier && barrier != in)
        trap_in(warp, in, lane, "mismatched barriers: others wait at line %d", barrier->line);
      barrier = in;
    }
  for (Warp *warp = warps; barrier && warp < warps + count; warp++)
    FOR_LANES(lane, lanes_of(warp) & ~warp->live)
      trap_in(warp, barrier, lane, "mismatched barriers: a thread has exited before this one");
  return barrier;
}

static void fill_register(Warp *warp, int number, u64 value) {
  FOR_ALL_LANES(lane) warp->registers[number][lane] = value;
}

static void run_block(Block *block, Warp *warps, int count, bool backwards) {
  const ptx_kernel *kernel = block->launch->kernel;
  block->started_at = block->barrier_at = ++block->now;
  for (Warp *warp = warps; warp < warps + count; warp++) {
    warp->live = lanes_of(warp);
    send(warp, warp->live, 0);
    for (int axis = 0; axis < 3; axis++) fill_register(warp, CTAID + axis, block->index[axis]);
    memset(warp->local, (char)GARBAGE, LANES * kernel->local_bytes);
  }
  for (;;) {
    for (int i = 0; i < count; i++) run_warp(&warps[backwards ? count - 1 - i : i]);
    const Instruction *barrier = common_barrier(warps, count);
    if (!barrier) return;
    bool reduces = barrier->opcode->type.bits;
    if (barrier->count != (reduces ? 3 : 1))
      trap_in(warps, barrier, 0, "unknown instruction: a barrier for part of a block");
    if (reduces) reduce_at_barrier(warps, count, barrier);
    block->barrier_at = ++block->now;
    for (Warp *warp = warps; warp < warps + count; warp++) {
      warp->waiting = 0;
      send(warp, warp->live, barrier - kernel->instructions.items + 1);
    }
  }
}

/* A grid */

static void split_index(u64 index, const unsigned size[3], unsigned parts[3]) {
  for (int axis = 0; axis < 3; index /= size[axis++]) parts[axis] = index % size[axis];
}

static void make_warp(Warp *warp, Block *block, int index) {
  const ptx_launch *launch = block->launch;
  size_t bytes = launch->kernel->registers * sizeof(Row);
  warp->block = block;
  warp->index = index;
  warp->registers = memset(aligned_alloc(sizeof(Row), bytes), (char)GARBAGE, bytes);
  warp->constants = launch->kernel->constants.items;
  warp->local = malloc(LANES * launch->kernel->local_bytes);
  for (int axis = 0; axis < 3; axis++) {
    fill_register(warp, NTID + axis, launch->block[axis]);
    fill_register(warp, NCTAID + axis, launch->grid[axis]);
  }
  FOR_ALL_LANES(lane) {
    unsigned thread[3];
    split_index(index * LANES + lane, launch->block, thread);
    for (int axis = 0; axis < 3; axis++) warp->registers[TID + axis][lane] = thread[axis];
    warp->registers[LANEID][lane] = lane;
  }
}

/* Blocks run from last to first, and the order of warps alternates, so that code which counts on
 * either order gives wrong results. */
ptx_bank_counts ptx_run(const ptx_launch *launch) {
  u32 shared_bytes = launch->kernel->dynamic_shared_start + launch->shared_bytes;
  Block block = {launch, .shared = malloc(shared_bytes), new_shared_history(shared_bytes)};
  int count = (volume(launch->block) + LANES - 1) / LANES;
  Warp *warps = calloc(count, sizeof(Warp));
  for (int i = 0; i < count; i++) make_warp(&warps[i], &block, i);
  for (u64 index = (u64)launch->grid[0] * launch->grid[1] * launch->grid[2]; index--;) {
    split_index(index, launch->grid, block.index);
    run_block(&block, warps, count, index % 2 == 0);
  }
  for (int i = 0; i < count; i++) {
    free(warps[i].registers);
    free(warps[i].local);
  }
  free(warps);
  free(block.shared);
  free(block.history);
  return block.banks;
}

bool ptx_prepare(ptx_launch *launch, void *const *arguments) {
  static const unsigned largest_grid[] = {INT_MAX, 65535, 65535};
  static const unsigned largest_block[] = {1024, 1024, 64};
  for (int axis = 0; axis < 3; axis++) {
    if (!launch->grid[axis] || launch->grid[axis] > largest_grid[axis]) return false;
    if (!launch->block[axis] || launch->block[axis] > largest_block[axis]) return false;
  }
  FOR_EACH(parameter, launch->kernel->parameters)
    memcpy(launch->parameters + parameter->start, *arguments++, parameter->bytes);
  u64 shared_bytes = launch->shared_bytes;
  FOR_EACH(variable, launch->kernel->shared_variables) shared_bytes += variable->bytes;
  return volume(launch->block) <= launch->kernel->most_threads && shared_bytes <= MOST_SHARED_BYTES;
}
