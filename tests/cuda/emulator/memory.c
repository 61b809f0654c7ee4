/* Loads, stores and atomics, with the checks of their addresses. */
#include "machine.h"

static inline bool holds(ptx_allocation allocation, u64 address, u32 bytes) {
  u64 offset = address - (u64)allocation.data;
  return offset < allocation.bytes && offset + bytes <= allocation.bytes;
}

static ptx_allocation allocation_at(const Block *block, u64 address) {
  FOR_EACH(variable, block->launch->kernel->module->variables)
    if (holds(*variable, address, 1)) return *variable;
  return ptx_allocation_at((const char *)address);
}

static inline char *global_place(Warp *warp, const Instruction *in, int lane, u64 address,
                                 u32 bytes, AccessKind kind) {
  ptx_allocation *allocation = &warp->block->recent;
  if (!holds(*allocation, address, bytes)) {
    *allocation = allocation_at(warp->block, address);
    if (!holds(*allocation, address, bytes))
      trap_in(warp, in, lane, "global access out of bounds, at %#lx", address);
  }
  u64 offset = address - (u64)allocation->data;
  for (u32 i = 0; allocation->written && i < bytes; i++) {
    if (kind == WRITE) allocation->written[offset + i] = true;
    if (!allocation->written[offset + i])
      trap_in(warp, in, lane, "read of unwritten global memory, at byte %lu of %zu", offset + i,
              allocation->bytes);
  }
  return (char *)address;
}

void access_memory(Warp *warp, const Instruction *in, const Row addresses, u32 bytes,
                   AccessKind kind, char *places[LANES]) {
  Block *block = warp->block;
  u32 local_bytes = block->launch->kernel->local_bytes, shared_lanes = 0;
  FOR_LANES(lane, warp->active) {
    u64 address = addresses[lane];
    Space space = in->opcode->space;
    if (space == GENERIC) space = address >> SPACE_SHIFT;
    u32 offset = address; /* the spaces other than global have 32-bit addresses */
    if (address & (bytes - 1))
      trap_in(warp, in, lane, "misaligned access of %u bytes, at %#lx", bytes, address);
    if (space == SHARED) {
      check_shared_access(warp, in, lane, offset, bytes, kind);
      places[lane] = block->shared + offset;
      shared_lanes |= 1u << lane;
    } else if (space == LOCAL) {
      if ((u64)offset + bytes > local_bytes) trap_in(warp, in, lane, "local access out of bounds");
      places[lane] = warp->local + lane * local_bytes + offset;
    } else if (space == PARAMETER) {
      if (offset >= PTX_PARAMETER_BYTES) trap_in(warp, in, lane, "parameter out of bounds");
      places[lane] = (char *)block->launch->parameters + offset;
    } else {
      places[lane] = global_place(warp, in, lane, address, bytes, kind);
    }
  }
  if (shared_lanes) count_bank_conflicts(block, addresses, shared_lanes, bytes);
}

void addresses_of(const Warp *warp, const Instruction *in, int position, Row addresses) {
  const u64 *base = operand(warp, in, position), *offset = operand(warp, in, position + 1);
  FOR_ALL_LANES(lane) addresses[lane] = base[lane] + offset[lane];
}

static inline u64 read_element(const char *place, Type type) {
  u64 value = type.bits == 8    ? *(const uint8_t *)place
              : type.bits == 16 ? *(const uint16_t *)place
              : type.bits == 32 ? *(const u32 *)place
                                : *(const u64 *)place;
  return extend(value, type);
}

static inline void write_element(char *place, Type type, u64 value) {
  if (type.bits == 8) *(uint8_t *)place = value;
  if (type.bits == 16) *(uint16_t *)place = value;
  if (type.bits == 32) *(u32 *)place = value;
  if (type.bits == 64) *(u64 *)place = value;
}

/* Checks an access to `count` elements at the address that starts at operand `position`. */
static void access_elements(Warp *warp, const Instruction *in, int position, int count,
                            AccessKind kind, char *places[LANES]) {
  Row addresses;
  addresses_of(warp, in, position, addresses);
  access_memory(warp, in, addresses, count * in->opcode->type.bits / 8, kind, places);
}

static void load(Warp *warp, const Instruction *in) {
  const Type type = in->opcode->type;
  char *places[LANES];
  access_elements(warp, in, in->first_count, in->first_count, READ, places);
  for (int i = 0; i < in->first_count; i++) {
    u64 *results = warp->registers[in->operands[i]];
    FOR_LANES(lane, warp->active)
      results[lane] = read_element(places[lane] + i * type.bits / 8, type);
  }
}

static void store(Warp *warp, const Instruction *in) {
  const Type type = in->opcode->type;
  char *places[LANES];
  access_elements(warp, in, 0, in->count - 2, WRITE, places);
  for (int i = 0; i < in->count - 2; i++) {
    const u64 *values = operand(warp, in, 2 + i);
    FOR_LANES(lane, warp->active)
      write_element(places[lane] + i * type.bits / 8, type, values[lane]);
  }
}

u64 combine(const Opcode *opcode, u64 old, u64 value) {
  bool less = opcode->type.sign ? (s64)value < (s64)old : value < old;
  if (HAS(opcode, add)) return old + value;
  if (HAS(opcode, min)) return less ? value : old;
  if (HAS(opcode, max)) return less ? old : value;
  if (HAS(opcode, and)) return old & value;
  if (HAS(opcode, or)) return old | value;
  if (HAS(opcode, xor)) return old ^ value;
  if (HAS(opcode, inc)) return old >= value ? 0 : old + 1;
  if (HAS(opcode, dec)) return !old || old > value ? value : old - 1;
  return value;
}

/* `atom` returns the old value, and `red` does not. A GPU promises no order among lanes, so they
 * take the unlikely one, from last to first. */
static void atomic(Warp *warp, const Instruction *in) {
  const Opcode *opcode = in->opcode;
  int returns = HAS(opcode, atom);
  char *places[LANES];
  access_elements(warp, in, returns, 1, ATOMIC, places);
  Row old;
  for (int lane = LANES; lane--;) {
    if (!(warp->active >> lane & 1)) continue;
    u64 value = extend(operand(warp, in, returns + 2)[lane], opcode->type);
    old[lane] = read_element(places[lane], opcode->type);
    if (!HAS(opcode, cas))
      write_element(places[lane], opcode->type, combine(opcode, old[lane], value));
    else if (old[lane] == value)
      write_element(places[lane], opcode->type, operand(warp, in, returns + 3)[lane]);
  }
  if (returns) set_operand(warp, in, 0, old);
}

static void convert_address(Warp *warp, const Instruction *in) {
  Space space = in->opcode->space;
  const u64 *addresses = operand(warp, in, 1);
  u64 window = (u64)space << SPACE_SHIFT;
  Row results;
  FOR_ALL_LANES(lane)
    results[lane] = HAS(in->opcode, to) ? addresses[lane] - window : addresses[lane] + window;
  set_operand(warp, in, 0, results);
}

/* Accesses take effect at once here, so a fence has nothing to order. */
static void nothing(Warp *warp, const Instruction *in) {}

#define SPACE "?(.global|.shared|.local|.param|.const)"
#define ORDER "*(.volatile|.relaxed|.acquire|.release|.acq_rel|.cta|.gpu|.sys)"
#define CACHING "*(.nc|.ca|.cg|.cs|.lu|.cv|.wb|.wt)"
#define OPERATOR ".@(add|min|max|and|or|xor|inc|dec|exch|cas)"
#define ELEMENTS "?(.v2|.v4).[subf]@(8|16|32|64)"

/* Atomic sums of floats are left out, because their bits depend on the order of threads. */
const Operation memory_operations[] = {
    {"ld?(u)" ORDER SPACE CACHING ELEMENTS, load},
    {"st" ORDER SPACE CACHING ELEMENTS, store},
    {"@(atom|red)" ORDER SPACE ORDER OPERATOR ".[sub]@(16|32|64)", atomic},
    {"cvta?(.to)" SPACE ".u64", convert_address},
    {"@(membar.*|fence.*|prefetch*)", nothing},
    {},
};
