/* Integer arithmetic, logic, comparisons and moves. */
#include "machine.h"

/* Defines an operation whose result is an expression of its sources a, b, c and d. The first two
 * are extended by the opcode's last type. */
#define LANEWISE(name, expression)                                                                 \
  static void name(Warp *warp, const Instruction *in) {                                            \
    const Opcode *opcode = in->opcode;                                                             \
    const Type type = opcode->type;                                                                \
    const u64 *as = operand(warp, in, 1), *bs = operand(warp, in, 2);                              \
    const u64 *cs = operand(warp, in, 3), *ds = operand(warp, in, 4);                              \
    Row results;                                                                                   \
    FOR_ALL_LANES(lane) {                                                                          \
      u64 a = extend(as[lane], type), b = extend(bs[lane], type), c = cs[lane], d = ds[lane];      \
      u32 amount = bs[lane]; /* b as a shift takes it, whatever the type */                        \
      (void)a, (void)b, (void)c, (void)d, (void)amount;                                            \
      results[lane] = (expression);                                                                \
    }                                                                                              \
    set_operand(warp, in, 0, results);                                                             \
  }

static inline bool less(u64 a, u64 b, Type type) {
  u64 bias = type.sign ? 1ull << 63 : 0;
  return (a ^ bias) < (b ^ bias);
}

static inline __int128 exact(u64 value, Type type) {
  return type.sign ? (__int128)(s64)value : (__int128)value;
}

static inline u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : UINT64_MAX; }

static u64 saturate(__int128 value, Type type) {
  __int128 least = -(__int128)type.sign, most = type.mask - type.sign;
  return value < least ? least : value > most ? most : value;
}

static u64 high_half(u64 a, u64 b, Type type) {
  return (unsigned __int128)exact(a, type) * exact(b, type) >> type.bits;
}

/* A division by zero has an unspecified result, and is no error. */
static u64 divide(u64 a, u64 b, Type type) {
  return !b ? GARBAGE : !type.sign ? a / b : b == UINT64_MAX ? -a : (u64)((s64)a / (s64)b);
}

static inline u64 shift_right(u64 a, u32 amount, Type type) {
  if (type.sign) return (s64)a >> (amount < 63 ? amount : 63);
  return amount < 64 ? a >> amount : 0;
}

static u64 funnel_shift(u64 low, u64 high, u32 amount, const Opcode *opcode) {
  amount = HAS(opcode, wrap) ? amount % 32 : amount < 32 ? amount : 32;
  return HAS(opcode, l) ? (high << 32 | low) << amount >> 32 : (high << 32 | low) >> amount;
}

static u64 extract_field(u64 a, uint8_t start, uint8_t length, Type type) {
  u64 field = shift_right(a, start, type) & low_bits(length);
  bool negative = type.sign && length && length < 64 && field >> (length - 1);
  return negative ? field | ~low_bits(length) : field;
}

static u64 insert_field(u64 field, u64 into, uint8_t start, uint8_t length) {
  if (start > 63) return into;
  u64 mask = low_bits(length) << start;
  return (into & ~mask) | (field << start & mask);
}

static u64 top_bit(u64 a, const Opcode *opcode) {
  if (opcode->type.sign && (s64)a < 0) a = ~a;
  if (!a) return UINT32_MAX;
  int position = 63 - __builtin_clzll(a);
  return HAS(opcode, shiftamt) ? opcode->type.bits - 1 - position : position;
}

/* Each nibble of the selector picks a byte. Its top bit asks for that byte's sign instead. */
static inline u64 permute_bytes(u64 bytes, u32 selector) {
  u64 result = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    int8_t byte = bytes >> 8 * (selector & 7);
    result |= (u64)(uint8_t)(selector & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}

static u64 look_up_bits(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return result;
}

/* The dot product of the `count` parts of `a` and as many bytes of `b`. */
static inline u32 dot(u32 a, u32 b, int count, const Opcode *opcode) {
  int width = 32 / count;
  u32 a_sign = opcode->types[0].sign >> (32 - width), b_sign = opcode->types[1].sign >> 24, sum = 0;
  for (int i = 0; i < count; i++) {
    u32 left = a >> width * i & low_bits(width), right = b >> 8 * i & 0xFF;
    sum += ((left ^ a_sign) - a_sign) * ((right ^ b_sign) - b_sign);
  }
  return sum;
}

LANEWISE(add, a + b)
LANEWISE(subtract, a - b)
LANEWISE(add_saturated, saturate((s64)(a + b), type))
LANEWISE(subtract_saturated, saturate((s64)(a - b), type))
LANEWISE(multiply, a * b)
LANEWISE(multiply_add, a * b + c)
LANEWISE(multiply_high, high_half(a, b, type))
LANEWISE(multiply_high_add, high_half(a, b, type) + c)
LANEWISE(quotient, divide(a, b, type))
LANEWISE(remainder_, b ? a - divide(a, b, type) * b : GARBAGE)
LANEWISE(negate, -a)
LANEWISE(absolute, (s64)a < 0 ? -a : a)
LANEWISE(minimum, less(a, b, type) ? a : b)
LANEWISE(maximum, less(a, b, type) ? b : a)
LANEWISE(difference_add, (less(a, b, type) ? b - a : a - b) + c)
LANEWISE(dp4a, dot(a, b, 4, opcode) + c)
LANEWISE(dp2a, dot(a, (u32)b >> 16 * HAS(opcode, hi), 2, opcode) + c)

LANEWISE(and, a & b)
LANEWISE(or, a | b)
LANEWISE(xor, a ^ b)
LANEWISE(not, ~a)
LANEWISE(lop3, look_up_bits(a, b, c, d))
LANEWISE(shl, amount < 64 ? a << amount : 0)
LANEWISE(shr, shift_right(a, amount, type))
LANEWISE(shf, funnel_shift(a, b, c, opcode))
LANEWISE(popc, __builtin_popcountll(a))
LANEWISE(clz, a ? __builtin_clzll(a) - (64 - type.bits) : type.bits)
LANEWISE(bfind, top_bit(a, opcode))
LANEWISE(brev, __builtin_bitreverse64(a) >> (64 - type.bits))
LANEWISE(bfe, extract_field(a, b, c, type))
LANEWISE(bfi, insert_field(a, b, c, d))
LANEWISE(prmt, permute_bytes(b << 32 | a, c))

LANEWISE(equal, a == b)
LANEWISE(unequal, a != b)
LANEWISE(below, less(a, b, type))
LANEWISE(at_most, !less(b, a, type))
LANEWISE(above, less(b, a, type))
LANEWISE(at_least, !less(a, b, type))
LANEWISE(selp, c & 1 ? a : b)

LANEWISE(convert, extend(a, opcode->types[0]))
LANEWISE(convert_saturated, saturate(exact(a, type), opcode->types[0]))

/* With a vector on one side, a move packs or unpacks it, lowest element first. */
static void move(Warp *warp, const Instruction *in) {
  if (in->count == 2) return set_operand(warp, in, 0, operand(warp, in, 1));
  int parts = in->count - 1, width = in->opcode->type.bits / parts;
  Row whole = {}, part;
  if (in->first_count == 1) {
    for (int i = 0; i < parts; i++) {
      const u64 *source = operand(warp, in, 1 + i);
      FOR_ALL_LANES(lane) whole[lane] |= (source[lane] & low_bits(width)) << width * i;
    }
    return set_operand(warp, in, 0, whole);
  }
  FOR_ALL_LANES(lane) whole[lane] = operand(warp, in, parts)[lane];
  for (int i = 0; i < parts; i++) {
    FOR_ALL_LANES(lane) part[lane] = whole[lane] >> width * i;
    set_operand(warp, in, i, part);
  }
}

#define INTEGER ".[su]@(16|32|64)"
#define BITS ".@(pred|b16|b32|b64)"
#define ANY_INTEGER ".[su]@(8|16|32|64)"

const Operation integer_operations[] = {
    {"add" INTEGER, add},
    {"sub" INTEGER, subtract},
    {"add.sat.s32", add_saturated},
    {"sub.sat.s32", subtract_saturated},
    {"mul.@(lo|wide)" INTEGER, multiply},
    {"mad.@(lo|wide)" INTEGER, multiply_add},
    {"mul.hi" INTEGER, multiply_high},
    {"mad.hi" INTEGER, multiply_high_add},
    {"div" INTEGER, quotient},
    {"rem" INTEGER, remainder_},
    {"neg" INTEGER, negate},
    {"abs" INTEGER, absolute},
    {"min" INTEGER, minimum},
    {"max" INTEGER, maximum},
    {"sad" INTEGER, difference_add},
    {"dp4a.[su]32.[su]32", dp4a},
    {"dp2a.@(lo|hi).[su]32.[su]32", dp2a},
    {"and" BITS, and},
    {"or" BITS, or},
    {"xor" BITS, xor},
    {"not" BITS, not},
    {"lop3.b32", lop3},
    {"shl" BITS, shl},
    {"shr.[sub]@(16|32|64)", shr},
    {"shf.[lr].@(wrap|clamp).b32", shf},
    {"popc" BITS, popc},
    {"clz" BITS, clz},
    {"bfind?(.shiftamt)" INTEGER, bfind},
    {"brev" BITS, brev},
    {"bfe" INTEGER, bfe},
    {"bfi" BITS, bfi},
    {"prmt.b32", prmt},
    {"setp.eq.[sub]@(16|32|64)", equal},
    {"setp.ne.[sub]@(16|32|64)", unequal},
    {"setp.@(lt|lo)" INTEGER, below},
    {"setp.@(le|ls)" INTEGER, at_most},
    {"setp.@(gt|hi)" INTEGER, above},
    {"setp.@(ge|hs)" INTEGER, at_least},
    {"selp.[subf]@(16|32|64)", selp},
    {"cvt" ANY_INTEGER ANY_INTEGER, convert},
    {"cvt.sat" ANY_INTEGER ANY_INTEGER, convert_saturated},
    {"mov.@(pred|[subf]@(16|32|64))", move},
    {},
};
