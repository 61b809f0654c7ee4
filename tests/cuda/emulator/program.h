/* A module in decoded form: what parse.c and opcodes.c make, and execute.c runs. */
#pragma once
#include "emulator.h"

typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t s64;

enum { LANES = 32, MOST_OPERANDS = 20, MOST_NAME = 128 };

/* A register's value in each lane of a warp. The bits above its width are arbitrary, so whatever
 * reads it extends it by the instruction's type. */
typedef u64 Row[LANES];

/* A growing array. */
#define LIST(type) struct { type *items; int count; }
#define APPEND(list)                                                                               \
  ((__typeof__((list).items))append_item(&(list).items, &(list).count, sizeof *(list).items))
#define FOR_EACH(item, list)                                                                       \
  for (__auto_type item = (list).items; item < (list).items + (list).count; item++)

/* Adds an item that is all zeros, and returns it. */
void *append_item(void *items, int *count, size_t size);

typedef struct {
  char kind; /* 's', 'u', 'b', 'f', 'p' for a predicate, or 'B' for bfloat16 */
  int bits;
  u64 mask, sign; /* `sign` is the top bit of a signed integer, and 0 for other types */
} Type;

/* False if `word`, such as "s32", names no type. */
bool parse_type(const char *word, Type *type);

static inline u64 extend(u64 value, Type type) {
  return ((value & type.mask) ^ type.sign) - type.sign;
}

/* The top byte of a generic address is one of the first four. */
typedef enum { GLOBAL, SHARED, LOCAL, PARAMETER, GENERIC } Space;
enum { SPACE_SHIFT = 56 };

/* The words of an opcode that an operation can ask about. */
#define MODIFIERS(X)                                                                               \
  X(abs) X(add) X(all) X(and) X(any) X(atom) X(ballot) X(bfly) X(cas) X(col) X(dec) X(down) X(eq)  \
  X(equ) X(ge) X(geu) X(gt) X(gtu) X(hi) X(inc) X(l) X(le) X(leu) X(lt) X(ltu) X(max) X(min)       \
  X(nan) X(NaN) X(ne) X(neg) X(neu) X(num) X(or) X(popc) X(rm) X(rmi) X(rp) X(rpi) X(rz) X(rzi)    \
  X(sat) X(shfl) X(shiftamt) X(to) X(up) X(wmma) X(wrap) X(xor)
#define ENUMERATOR(word) MODIFIER_##word,
enum { MODIFIERS(ENUMERATOR) MODIFIER_COUNT };
#define HAS(opcode, word) ((opcode)->modifiers >> MODIFIER_##word & 1)

typedef struct Warp Warp;
typedef struct Instruction Instruction;

/* What the scheduler has to do for an operation. */
typedef enum {
  PLAIN,
  BRANCH,
  EXIT,
  BARRIER,    /* waits for the whole block */
  WHOLE_WARP, /* waits for all 32 lanes */
  MEMBERS,    /* waits for the lanes that its last operand names */
} Control;

typedef struct {
  const char *pattern; /* the opcodes that it stands for, as an extended pattern of fnmatch */
  void (*run)(Warp *, const Instruction *);
  Control control;
} Operation;

/* Each table ends with a null pattern. */
extern const Operation integer_operations[], float_operations[], memory_operations[],
    warp_operations[], tensor_core_operations[], control_operations[];

typedef struct {
  char text[MOST_NAME];
  const Operation *operation;
  Type types[4], type; /* all that it names in order, and the last of them */
  Space space;
  u64 modifiers;
  int rounding; /* as in fenv.h */
} Opcode;

/* Null if the emulator has no such instruction. The result lasts as long as the process. */
const Opcode *find_opcode(const char *text);

/* Every kernel's first registers. SINK takes results that are not wanted. */
enum {
  SINK,
  TID, /* this and the next three are each x, y and z */
  NTID = TID + 3,
  CTAID = NTID + 3,
  NCTAID = CTAID + 3,
  LANEID = NCTAID + 3,
  SPECIAL_REGISTERS
};

/* An operand is a register's number, or the complement of a constant's. A vector is one operand
 * for each element, an address is two (base and offset), and a label is an instruction's index. */
struct Instruction {
  const Opcode *opcode;
  int line;
  int guard; /* a predicate register, or SINK for none */
  bool guard_negated, source_negated;
  int count, first_count; /* of all operands, and of those that stand before the first comma */
  int operands[MOST_OPERANDS];
};

typedef struct {
  u32 start, bytes;
} Extent;

struct ptx_kernel {
  const ptx_module *module;
  char name[MOST_NAME];
  unsigned most_threads, registers, local_bytes;
  LIST(Extent) parameters, shared_variables;
  u32 dynamic_shared_start;
  LIST(Instruction) instructions;
  LIST(Row) constants;
};

struct ptx_module {
  LIST(ptx_kernel) kernels;
  LIST(ptx_allocation) variables;
};

_Noreturn void trap(const char *format, ...) __attribute__((format(printf, 1, 2)));
