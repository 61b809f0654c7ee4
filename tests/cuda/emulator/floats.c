/* Float arithmetic, comparisons and conversions. They run in the opcode's rounding mode.
 *
 * Narrower floats are computed as doubles and then rounded. For a sum, product, quotient or square
 * root that gives the correctly rounded result, because a double has more than twice their digits.
 *
 * Instructions whose bits the ISA leaves open are not here, and so are refused: those with .approx
 * or .full, and a sum or product that names no rounding, which the assembler may fuse. */
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "machine.h"

typedef double Doubles[LANES];

static inline float float_of(u32 bits) { return (union { u32 bits; float value; }){bits}.value; }
static inline u32 bits_of(float value) { return (union { float value; u32 bits; }){value}.bits; }

/* The two 16-bit formats differ in how many bits the fraction takes from the exponent. */
static int fraction_bits(Type type) { return type.kind == 'B' ? 7 : 10; }
static int exponent_bias(Type type) { return type.kind == 'B' ? 127 : 15; }

static double widen_16_bits(u64 bits, Type type) {
  int digits = fraction_bits(type), bias = exponent_bias(type);
  int exponent = (bits & 0x7FFF) >> digits, fraction = bits & ((1 << digits) - 1);
  double magnitude = exponent == 2 * bias + 1 ? (fraction ? NAN : INFINITY)
                     : exponent ? ldexp(fraction + (1 << digits), exponent - bias - digits)
                                : ldexp(fraction, 1 - bias - digits);
  return bits & 0x8000 ? -magnitude : magnitude;
}

static u64 round_to_16_bits(double value, Type type) {
  if (isnan(value)) return 0x7FFF;
  int digits = fraction_bits(type), bias = exponent_bias(type);
  u64 sign = signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1) << digits;
  if (isinf(value)) return sign | infinity;
  int exponent = fabs(value) < ldexp(1, 1 - bias) ? 1 - bias : ilogb(value);
  /* The significand's leading one adds the last unit to the exponent's field. */
  u64 significand = fabs(nearbyint(ldexp(value, digits - exponent)));
  u64 magnitude = ((u64)(exponent + bias - 1) << digits) + significand;
  if (magnitude < infinity) return sign | magnitude;
  int mode = fegetround();
  bool overflows = mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD);
  return sign | (overflows ? infinity : infinity - 1);
}

static void read_floats(const Row row, Type type, Doubles values) {
  if (type.bits == 64)
    memcpy(values, row, sizeof(Doubles));
  else if (type.bits == 32)
    FOR_ALL_LANES(lane) values[lane] = float_of(row[lane]);
  else
    FOR_ALL_LANES(lane) values[lane] = widen_16_bits(row[lane], type);
}

/* Rounds to the opcode's first type. Only a double keeps the payload of a NaN. */
static void set_floats(Warp *warp, const Instruction *in, Doubles values) {
  Type type = in->opcode->types[0];
  Row row;
  if (HAS(in->opcode, sat))
    FOR_ALL_LANES(lane) values[lane] = values[lane] > 1 ? 1 : values[lane] > 0 ? values[lane] : 0;
  if (type.bits == 64)
    memcpy(row, values, sizeof row);
  else if (type.bits == 32)
    FOR_ALL_LANES(lane) row[lane] = isnan(values[lane]) ? 0x7FFFFFFF : bits_of(values[lane]);
  else
    FOR_ALL_LANES(lane) row[lane] = round_to_16_bits(values[lane], type);
  set_operand(warp, in, 0, row);
}

/* Defines an operation whose result is an expression of the first `count` of a, b and c. */
#define FLOATWISE(name, count, expression)                                                         \
  static void name(Warp *warp, const Instruction *in) {                                            \
    const Opcode *opcode = in->opcode;                                                             \
    Doubles sources[count], results;                                                               \
    for (int i = 0; i < count; i++)                                                                \
      read_floats(operand(warp, in, 1 + i), opcode->type, sources[i]);                             \
    FOR_ALL_LANES(lane) {                                                                          \
      double a = sources[0][lane], b = sources[1 % count][lane], c = sources[2 % count][lane];     \
      (void)b, (void)c;                                                                            \
      results[lane] = (expression);                                                                \
    }                                                                                              \
    set_floats(warp, in, results);                                                                 \
  }

/* -0 counts as less than 0. A NaN loses to a number, unless the opcode says .NaN. */
static inline double lesser(double a, double b, const Opcode *opcode) {
  if (isnan(a) || isnan(b)) return HAS(opcode, NaN) ? NAN : isnan(a) ? b : a;
  return a < b || (a == b && signbit(a)) ? a : b;
}

FLOATWISE(add, 2, a + b)
FLOATWISE(subtract, 2, a - b)
FLOATWISE(multiply, 2, a * b)
FLOATWISE(divide, 2, a / b)
FLOATWISE(reciprocal, 1, 1 / a)
FLOATWISE(square_root, 1, sqrt(a))
FLOATWISE(fma_32, 3, fmaf(a, b, c))
FLOATWISE(fma_64, 3, fma(a, b, c))
FLOATWISE(minimum, 2, lesser(a, b, opcode))
FLOATWISE(maximum, 2, -lesser(-a, -b, opcode))
FLOATWISE(change_width, 1, a)
FLOATWISE(round_to_whole, 1, nearbyint(a))

/* abs, neg and copysign touch only the sign bit. copysign takes it from its first source. */
static void change_sign(Warp *warp, const Instruction *in) {
  const u64 sign = 1ull << (in->opcode->type.bits - 1);
  const u64 *a = operand(warp, in, 1), *b = operand(warp, in, 2);
  Row results;
  FOR_ALL_LANES(lane)
    results[lane] = HAS(in->opcode, abs)   ? a[lane] & ~sign
                    : HAS(in->opcode, neg) ? a[lane] ^ sign
                                           : (a[lane] & sign) | (b[lane] & ~sign);
  set_operand(warp, in, 0, results);
}

static void compare(Warp *warp, const Instruction *in) {
  const Opcode *op = in->opcode;
  bool if_unequal = HAS(op, ne) || HAS(op, neu) || HAS(op, num);
  bool if_less = if_unequal || HAS(op, lt) || HAS(op, le) || HAS(op, ltu) || HAS(op, leu);
  bool if_greater = if_unequal || HAS(op, gt) || HAS(op, ge) || HAS(op, gtu) || HAS(op, geu);
  bool if_equal = HAS(op, eq) || HAS(op, le) || HAS(op, ge) || HAS(op, equ) || HAS(op, leu) ||
                  HAS(op, geu) || HAS(op, num);
  bool if_unordered = HAS(op, equ) || HAS(op, neu) || HAS(op, ltu) || HAS(op, leu) ||
                      HAS(op, gtu) || HAS(op, geu) || HAS(op, nan);
  Doubles a, b;
  read_floats(operand(warp, in, 1), op->type, a);
  read_floats(operand(warp, in, 2), op->type, b);
  Row results;
  FOR_ALL_LANES(lane)
    results[lane] = a[lane] < b[lane]    ? if_less
                    : a[lane] > b[lane]  ? if_greater
                    : a[lane] == b[lane] ? if_equal
                                         : if_unordered;
  set_operand(warp, in, 0, results);
}

static void from_integer(Warp *warp, const Instruction *in) {
  Type type = in->opcode->type;
  bool to_float32 = in->opcode->types[0].bits == 32; /* by way of a double it would round twice */
  const u64 *sources = operand(warp, in, 1);
  Doubles results;
  FOR_ALL_LANES(lane) {
    u64 value = extend(sources[lane], type);
    if (type.sign)
      results[lane] = to_float32 ? (float)(s64)value : (double)(s64)value;
    else
      results[lane] = to_float32 ? (float)value : (double)value;
  }
  set_floats(warp, in, results);
}

/* Saturates. A NaN gives the top bit alone if either type has 64 bits, and otherwise 0. */
static void to_integer(Warp *warp, const Instruction *in) {
  Type from = in->opcode->type, to = in->opcode->types[0];
  u64 of_nan = from.bits == 64 || to.bits == 64 ? 1ull << (to.bits - 1) : 0;
  double end = ldexp(1, to.bits - (to.sign != 0)), start = to.sign ? -end : 0;
  Doubles sources;
  read_floats(operand(warp, in, 1), from, sources);
  Row results;
  FOR_ALL_LANES(lane) {
    double whole = nearbyint(sources[lane]);
    results[lane] = isnan(whole)     ? extend(of_nan, to)
                    : whole >= end   ? to.mask - to.sign
                    : whole <= start ? -to.sign
                    : to.sign        ? (u64)(s64)whole
                                     : (u64)whole;
  }
  set_operand(warp, in, 0, results);
}

#define FLOAT ".@(f16|bf16|f32|f64)"
#define INTEGER ".[su]@(8|16|32|64)"
#define ROUNDED ".r[nzmp]?(.sat)"

const Operation float_operations[] = {
    {"add" ROUNDED FLOAT, add},
    {"sub" ROUNDED FLOAT, subtract},
    {"mul" ROUNDED FLOAT, multiply},
    {"div" ROUNDED FLOAT, divide},
    {"rcp" ROUNDED FLOAT, reciprocal},
    {"sqrt" ROUNDED FLOAT, square_root},
    {"fma" ROUNDED ".f32", fma_32},
    {"fma" ROUNDED ".f64", fma_64},
    {"min?(.NaN)" FLOAT, minimum},
    {"max?(.NaN)" FLOAT, maximum},
    {"@(abs|neg|copysign)" FLOAT, change_sign},
    {"setp.@(@(eq|ne|lt|le|gt|ge)?(u)|num|nan)" FLOAT, compare},
    {"cvt?(.r[nzmp])?(.sat)" FLOAT FLOAT, change_width},
    {"cvt.r[nzmp]i?(.sat)" FLOAT FLOAT, round_to_whole},
    {"cvt" ROUNDED FLOAT INTEGER, from_integer},
    {"cvt.r[nzmp]i?(.sat)" INTEGER FLOAT, to_integer},
    {},
};
