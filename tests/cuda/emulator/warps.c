/* Instructions by which threads exchange values: shuffles, votes and reductions. */
#include "machine.h"

/* The lanes that take part with `lane`. The mask is the last operand. */
static u32 members_with(const Warp *warp, const Instruction *in, int lane) {
  return operand(warp, in, in->count - 1)[lane] & warp->active;
}

static u32 lanes_that_agree(const Warp *warp, const Instruction *in, int position) {
  return true_lanes(operand(warp, in, position)) ^ -(u32)in->source_negated;
}

/* The third source holds the last lane of a segment, and above it the mask of the bits that number
 * the segments. A lane that is out of range gives the thread its own value back. */
static void shuffle(Warp *warp, const Instruction *in) {
  const Opcode *opcode = in->opcode;
  const u64 *values = operand(warp, in, in->first_count);
  const u64 *steps = operand(warp, in, in->first_count + 1);
  const u64 *limits = operand(warp, in, in->first_count + 2);
  Row results, in_range;
  FOR_ALL_LANES(lane) {
    int step = steps[lane] & 31, segment_bits = limits[lane] >> 8 & 31;
    int first = lane & segment_bits, limit = first | (limits[lane] & 31 & ~segment_bits);
    int source = HAS(opcode, up)     ? lane - step
                 : HAS(opcode, down) ? lane + step
                 : HAS(opcode, bfly) ? lane ^ step
                                     : first | (step & ~segment_bits);
    in_range[lane] = HAS(opcode, up) ? source >= limit : source <= limit;
    if (!in_range[lane]) source = lane;
    results[lane] = members_with(warp, in, lane) >> source & 1 ? values[source] : GARBAGE;
  }
  set_operand(warp, in, 0, results);
  if (in->first_count == 2) set_operand(warp, in, 1, in_range);
}

static void vote(Warp *warp, const Instruction *in) {
  u32 agreeing = lanes_that_agree(warp, in, 1);
  Row results;
  FOR_ALL_LANES(lane) {
    u32 members = members_with(warp, in, lane), ballot = agreeing & members;
    results[lane] = HAS(in->opcode, ballot) ? ballot
                    : HAS(in->opcode, any)  ? ballot != 0
                    : HAS(in->opcode, all)  ? ballot == members
                                            : ballot == members || !ballot;
  }
  set_operand(warp, in, 0, results);
}

static void match_any(Warp *warp, const Instruction *in) {
  const u64 *values = operand(warp, in, 1);
  Row results = {};
  FOR_LANES(lane, warp->active)
    FOR_LANES(other, members_with(warp, in, lane))
      if (!((values[lane] ^ values[other]) & in->opcode->type.mask)) results[lane] |= 1u << other;
  set_operand(warp, in, 0, results);
}

static void reduce(Warp *warp, const Instruction *in) {
  const u64 *values = operand(warp, in, 1);
  Row results;
  FOR_LANES(lane, warp->active) {
    results[lane] = extend(values[lane], in->opcode->type);
    FOR_LANES(other, members_with(warp, in, lane) & ~(1u << lane))
      results[lane] = combine(in->opcode, results[lane], extend(values[other], in->opcode->type));
  }
  set_operand(warp, in, 0, results);
}

static void active_mask(Warp *warp, const Instruction *in) {
  Row results;
  FOR_ALL_LANES(lane) results[lane] = warp->active;
  set_operand(warp, in, 0, results);
}

/* Of the instructions here, this alone orders accesses to memory. */
static void synchronize(Warp *warp, const Instruction *in) {
  u32 now = ++warp->block->now;
  FOR_LANES(lane, warp->active)
    FOR_LANES(other, members_with(warp, in, lane)) warp->synced_at[lane][other] = now;
}

void reduce_at_barrier(Warp *warps, int count, const Instruction *in) {
  int agreeing = 0, threads = 0;
  for (Warp *warp = warps; warp < warps + count; warp++) {
    agreeing += __builtin_popcount(lanes_that_agree(warp, in, 2) & warp->live);
    threads += __builtin_popcount(warp->live);
  }
  u64 result = HAS(in->opcode, popc) ? agreeing
               : HAS(in->opcode, or) ? agreeing > 0
                                     : agreeing == threads;
  for (Warp *warp = warps; warp < warps + count; warp++)
    FOR_ALL_LANES(lane) warp->registers[in->operands[0]][lane] = result;
}

const Operation warp_operations[] = {
    {"shfl.sync.@(up|down|bfly|idx).b32", shuffle, MEMBERS},
    {"vote.sync.@(@(all|any|uni).pred|ballot.b32)", vote, MEMBERS},
    {"match.any.sync.b@(32|64)", match_any, MEMBERS},
    {"redux.sync.@(add|min|max|and|or|xor).[sub]32", reduce, MEMBERS},
    {"bar.warp.sync", synchronize, MEMBERS},
    {"activemask.b32", active_mask},
    {},
};
