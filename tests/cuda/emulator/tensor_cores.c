/* Matrix instructions on bytes: wmma, mma and ldmatrix.
 *
 * The ISA gives the layout of mma's fragments. Four neighbouring lanes share a row (of B, a
 * column), and each holds four of its bytes in a register, or two of its accumulators in a pair of
 * them. Further registers first go eight rows down, and then along the row.
 *
 * It leaves wmma's layout open. Here that is mma's with the lanes in reverse, which wants the same
 * banks of shared memory in each phase but gives wrong results to code that assumes a layout. */
#include <stdio.h>
#include <string.h>

#include "machine.h"

enum { MOST_ROWS = 16, MOST_DEPTH = 32 };

typedef struct {
  int row, column;
} Position;

/* Where the first element of a register lies. `rows` is 8 or 16. */
static Position operand_position(int lane, int index, int rows) {
  int down = rows / 8;
  return (Position){lane / 4 + index % down * 8, lane % 4 * 4 + index / down * 16};
}

static Position accumulator_position(int lane, int index, int rows) {
  int down = rows / 8, pair = index / 2;
  return (Position){lane / 4 + pair % down * 8, lane % 4 * 2 + index % 2 + pair / down * 8};
}

static int layout_lane(const Instruction *in, int lane) {
  return HAS(in->opcode, wmma) ? LANES - 1 - lane : lane;
}

/* Reads an operand from its registers, which start at `first`. Returns where they end. */
static int unpack(const Warp *warp, const Instruction *in, int first, int rows, int depth,
                  Type type, int16_t matrix[MOST_ROWS][MOST_DEPTH]) {
  int count = rows * depth / 4 / LANES;
  for (int index = 0; index < count; index++) {
    const u64 *words = operand(warp, in, first + index);
    FOR_ALL_LANES(lane) {
      Position at = operand_position(layout_lane(in, lane), index, rows);
      for (int i = 0; i < 4; i++)
        matrix[at.row][at.column + i] = extend(words[lane] >> 8 * i, type);
    }
  }
  return first + count;
}

static void multiply(Warp *warp, const Instruction *in) {
  int rows, columns, depth, count = in->first_count;
  const char *shape = in->opcode->text;
  while (sscanf(shape = strchr(shape + 1, '.'), ".m%dn%dk%d", &rows, &columns, &depth) < 3) {}
  int16_t a[MOST_ROWS][MOST_DEPTH] = {}, b[MOST_ROWS][MOST_DEPTH] = {};
  int b_start = unpack(warp, in, count, rows, depth, in->opcode->types[1], a);
  int c_start = unpack(warp, in, b_start, columns, depth, in->opcode->types[2], b);
  Row results[8];
  for (int index = 0; index < count; index++)
    FOR_ALL_LANES(lane) {
      Position at = accumulator_position(layout_lane(in, lane), index, rows);
      int sum = 0;
      for (int k = 0; k < MOST_DEPTH; k++) sum += a[at.row][k] * b[at.column][k];
      results[index][lane] = operand(warp, in, c_start + index)[lane] + sum;
    }
  for (int index = 0; index < count; index++) set_operand(warp, in, index, results[index]);
}

/* Moves a 16 x 16 tile between memory and the `count` registers that start at operand `first`. */
static void move_tile(Warp *warp, const Instruction *in, int address_position, int first, int count,
                      AccessKind kind) {
  int element_bytes = in->opcode->type.bits / 8;
  bool accumulators = element_bytes == 4, transposed = accumulators && HAS(in->opcode, col);
  Row starts, addresses;
  addresses_of(warp, in, address_position, starts);
  bool has_stride = in->count > count + 2;
  const u64 *strides = operand(warp, in, in->count - 1);
  u64 stride = element_bytes * (has_stride ? (u32)strides[0] : 16);
  FOR_ALL_LANES(lane)
    if ((u32)(starts[lane] ^ starts[0]) || (has_stride && (u32)(strides[lane] ^ strides[0])))
      trap_in(warp, in, lane, "the lanes of a warp name different tiles");
  if (starts[0] % 32 || stride % 16)
    trap_in(warp, in, 0, "misaligned tile, at %#lx with a stride of %lu bytes", starts[0], stride);

  int together = accumulators && !transposed ? 2 : 1; /* registers that are neighbours in memory */
  for (int index = 0; index < count; index += together) {
    FOR_ALL_LANES(lane) {
      Position at = accumulators ? accumulator_position(layout_lane(in, lane), index, 16)
                                 : operand_position(layout_lane(in, lane), index, 16);
      if (transposed) at = (Position){at.column, at.row};
      addresses[lane] = starts[0] + at.row * stride + at.column * element_bytes;
    }
    char *places[LANES];
    access_memory(warp, in, addresses, 4 * together, kind, places);
    for (int i = 0; i < together; i++) {
      int position = first + index + i;
      FOR_ALL_LANES(lane) {
        u32 *word = (u32 *)places[lane] + i;
        if (kind == READ)
          warp->registers[in->operands[position]][lane] = *word;
        else
          *word = operand(warp, in, position)[lane];
      }
    }
  }
}

static void load_tile(Warp *warp, const Instruction *in) {
  move_tile(warp, in, in->first_count, 0, in->first_count, READ);
}

static void store_tile(Warp *warp, const Instruction *in) { move_tile(warp, in, 0, 2, 8, WRITE); }

/* Each group of eight lanes names the rows of one matrix, of 16 bytes each. */
static void load_matrices(Warp *warp, const Instruction *in) {
  Row rows, addresses;
  addresses_of(warp, in, in->first_count, rows);
  for (int index = 0; index < in->first_count; index++) {
    FOR_ALL_LANES(lane) {
      int giver = 8 * index + lane / 4;
      if (rows[giver] % 16) trap_in(warp, in, giver, "misaligned row, at %#lx", rows[giver]);
      addresses[lane] = rows[giver] + lane % 4 * 4;
    }
    char *places[LANES];
    access_memory(warp, in, addresses, 4, READ, places);
    FOR_ALL_LANES(lane) warp->registers[in->operands[index]][lane] = *(u32 *)places[lane];
  }
}

#define TILE ".m16n16k16?(.shared|.global)"
#define BYTE_PRODUCT ".s32.[su]8.[su]8.s32"

const Operation tensor_core_operations[] = {
    {"wmma.load.@(a.sync.aligned.row|b.sync.aligned.col)" TILE ".[su]8", load_tile, WHOLE_WARP},
    {"wmma.load.c.sync.aligned.@(row|col)" TILE ".s32", load_tile, WHOLE_WARP},
    {"wmma.store.d.sync.aligned.@(row|col)" TILE ".s32", store_tile, WHOLE_WARP},
    {"wmma.mma.sync.aligned.row.col.m16n16k16" BYTE_PRODUCT, multiply, WHOLE_WARP},
    {"mma.sync.aligned.@(m8n8k16|m16n8k16|m16n8k32).row.col" BYTE_PRODUCT, multiply, WHOLE_WARP},
    {"ldmatrix.sync.aligned.@(m8n8.x[124]|x[124].m8n8)?(.shared).b16", load_matrices, WHOLE_WARP},
    {},
};
