/* Reads the text of a PTX module: its variables, and each kernel's registers and instructions. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

/* Shared variables lie this far apart, so that an index that overruns one hits no other. */
enum { SHARED_GAP = 1024 };

typedef struct {
  char name[MOST_NAME];
  enum { REGISTER, NUMBERED_REGISTERS, ADDRESS, SHARED_VARIABLE, DYNAMIC_SHARED } kind;
  u64 value;
  u32 bytes, alignment; /* of a shared variable, which gets its place when a kernel first uses it */
  int placed_in;        /* that kernel's number, from 1 */
} Symbol;

typedef struct {
  char name[MOST_NAME];
  int instruction;
} Label;

typedef struct {
  const char *rest;
  int line;
  char token[MOST_NAME]; /* the next one, or empty at the end */
  ptx_module *module;
  ptx_kernel *kernel;
  LIST(Symbol) symbols; /* those in scope, the innermost last */
  LIST(Label) labels, branches;
  LIST(int) dynamic_shared_uses; /* constants that await the end of the static variables */
} Parser;

void *append_item(void *items, int *count, size_t size) {
  char **array = items;
  if (!(*count & (*count - 1))) *array = realloc(*array, (*count ? 2 * *count : 1) * size);
  return memset(*array + (*count)++ * size, 0, size);
}

/* Tokens */

static _Noreturn void unsupported(const Parser *p, const char *what) {
  trap("%s `%s` at line %d", what, p->token, p->line);
}

static bool in_word(char c) { return isalnum(c) || (c && strchr("_$%.", c)); }

static void advance(Parser *p) {
  for (;; p->rest++) {
    if (p->rest[0] == '/' && p->rest[1] == '/') p->rest = strchrnul(p->rest, '\n');
    if (!isspace(*p->rest)) break;
    p->line += *p->rest == '\n';
  }
  size_t length = 0;
  while (in_word(p->rest[length])) length++;
  if (!length && *p->rest) length = 1;
  if (length >= MOST_NAME) unsupported(p, "too long a name after");
  *(char *)mempcpy(p->token, p->rest, length) = 0;
  p->rest += length;
}

static bool at(const Parser *p, const char *token) { return !strcmp(p->token, token); }
static bool accept(Parser *p, const char *token) { return at(p, token) && (advance(p), true); }

static void expect(Parser *p, const char *token) {
  if (!accept(p, token)) unsupported(p, "unexpected");
}

static void take_name(Parser *p, char *name) {
  strcpy(name, p->token);
  advance(p);
}

/* An integer, or the bits of a float, which PTX writes in hexadecimal after 0f or 0d. */
static u64 number(Parser *p) {
  bool negative = accept(p, "-");
  if (!isdigit(p->token[0])) unsupported(p, "unexpected");
  bool is_float = p->token[0] == '0' && p->token[1] && strchr("fFdD", p->token[1]);
  char *end;
  u64 value = is_float ? strtoull(p->token + 2, &end, 16) : strtoull(p->token, &end, 0);
  if (*end && *end != 'U') unsupported(p, "unknown number");
  advance(p);
  return negative ? -value : value;
}

/* Declarations */

static u32 round_up(u32 value, u32 multiple) { return value + -value % multiple; }

/* What follows a state space, such as `.align 4 .b8 name[64]`. */
static Symbol *declare_variable(Parser *p, Type *type) {
  Symbol *symbol = APPEND(p->symbols);
  if (accept(p, ".align")) symbol->alignment = number(p);
  if (!parse_type(p->token + 1, type)) unsupported(p, "unknown type");
  advance(p);
  take_name(p, symbol->name);
  symbol->kind = ADDRESS;
  symbol->bytes = type->bits / 8;
  if (!symbol->alignment) symbol->alignment = symbol->bytes;
  if (accept(p, "[")) {
    symbol->bytes *= at(p, "]") ? 0 : number(p);
    expect(p, "]");
  }
  return symbol;
}

static void declare_shared(Parser *p) {
  Symbol *symbol = declare_variable(p, &(Type){});
  symbol->kind = symbol->bytes ? SHARED_VARIABLE : DYNAMIC_SHARED;
  expect(p, ";");
}

static void declare_local(Parser *p) {
  Symbol *symbol = declare_variable(p, &(Type){});
  symbol->value = round_up(p->kernel->local_bytes, symbol->alignment);
  p->kernel->local_bytes = round_up(symbol->value + symbol->bytes, 16);
  expect(p, ";");
}

static void declare_global(Parser *p) {
  Type type;
  Symbol *symbol = declare_variable(p, &type);
  char *data = calloc(1, symbol->bytes);
  symbol->value = (u64)data;
  *APPEND(p->module->variables) = (ptx_allocation){data, symbol->bytes};
  if (accept(p, "=")) {
    accept(p, "{");
    do data = mempcpy(data, &(u64){number(p)}, type.bits / 8);
    while (accept(p, ","));
    accept(p, "}");
  }
  expect(p, ";");
}

static void declare_parameter(Parser *p) {
  expect(p, ".param");
  Symbol *symbol = declare_variable(p, &(Type){});
  int count = p->kernel->parameters.count;
  Extent last = count ? p->kernel->parameters.items[count - 1] : (Extent){};
  symbol->value = round_up(last.start + last.bytes, symbol->alignment);
  if (symbol->value + symbol->bytes > PTX_PARAMETER_BYTES)
    trap("%s has more than %d bytes of parameters", p->kernel->name, PTX_PARAMETER_BYTES);
  *APPEND(p->kernel->parameters) = (Extent){symbol->value, symbol->bytes};
}

/* `.reg .b32 %r<9>;` declares %r0 to %r8. */
static void declare_registers(Parser *p) {
  advance(p);
  do {
    Symbol *symbol = APPEND(p->symbols);
    take_name(p, symbol->name);
    symbol->value = p->kernel->registers;
    symbol->kind = accept(p, "<") ? NUMBERED_REGISTERS : REGISTER;
    p->kernel->registers += symbol->kind == REGISTER ? 1 : number(p);
    accept(p, ">");
  } while (accept(p, ","));
  expect(p, ";");
}

static void declare_special_registers(Parser *p) {
  static const char *const names[SPECIAL_REGISTERS] = {
      "_",        "%tid.x",   "%tid.y",   "%tid.z",    "%ntid.x",   "%ntid.y",   "%ntid.z",
      "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid",
  };
  for (int i = 0; i < SPECIAL_REGISTERS; i++) {
    Symbol *symbol = APPEND(p->symbols);
    strcpy(symbol->name, names[i]);
    symbol->value = i;
  }
  *APPEND(p->symbols) = (Symbol){"WARP_SZ", ADDRESS, LANES};
}

/* Operands */

static void fill(Row row, u64 value) {
  for (int lane = 0; lane < LANES; lane++) row[lane] = value;
}

static int constant(Parser *p, u64 value) {
  FOR_EACH(row, p->kernel->constants)
    if ((*row)[0] == value) return ~(row - p->kernel->constants.items);
  fill(*APPEND(p->kernel->constants), value);
  return -p->kernel->constants.count;
}

/* Has no more than its declared alignment, so that code which assumes more is caught. */
static u32 place_shared(Parser *p, Symbol *symbol) {
  if (symbol->placed_in != p->module->kernels.count) {
    symbol->placed_in = p->module->kernels.count;
    symbol->value = p->kernel->dynamic_shared_start + symbol->alignment;
    *APPEND(p->kernel->shared_variables) = (Extent){symbol->value, symbol->bytes};
    u32 end = symbol->value + symbol->bytes;
    p->kernel->dynamic_shared_start = round_up(end, SHARED_GAP) + SHARED_GAP;
  }
  return symbol->value;
}

static int named_operand(Parser *p) {
  for (Symbol *symbol = p->symbols.items + p->symbols.count; symbol-- > p->symbols.items;) {
    size_t length = strlen(symbol->name);
    if (strncmp(p->token, symbol->name, length)) continue;
    const char *suffix = p->token + length;
    if (symbol->kind == NUMBERED_REGISTERS ? !isdigit(*suffix) : *suffix) continue;
    int number = atoi(suffix);
    advance(p);
    switch (symbol->kind) {
    case REGISTER:
    case NUMBERED_REGISTERS: return symbol->value + number;
    case ADDRESS: return constant(p, symbol->value);
    case SHARED_VARIABLE: return constant(p, place_shared(p, symbol));
    case DYNAMIC_SHARED:
      fill(*APPEND(p->kernel->constants), (u64)symbol); /* a value that no literal will share */
      *APPEND(p->dynamic_shared_uses) = p->kernel->constants.count - 1;
      return -p->kernel->constants.count;
    }
  }
  unsupported(p, "unknown name");
}

static int scalar_operand(Parser *p) {
  return isdigit(p->token[0]) || at(p, "-") ? constant(p, number(p)) : named_operand(p);
}

static void add_operand(Parser *p, Instruction *in, int operand) {
  if (in->count == MOST_OPERANDS) unsupported(p, "too many operands before");
  in->operands[in->count++] = operand;
}

static void parse_operand(Parser *p, Instruction *in) {
  if (accept(p, "{")) {
    do add_operand(p, in, scalar_operand(p));
    while (accept(p, ","));
    expect(p, "}");
  } else if (accept(p, "[")) {
    add_operand(p, in, scalar_operand(p));
    add_operand(p, in, constant(p, accept(p, "+") ? number(p) : 0));
    expect(p, "]");
  } else {
    in->source_negated |= accept(p, "!");
    add_operand(p, in, scalar_operand(p));
    if (HAS(in->opcode, shfl) && accept(p, "|")) add_operand(p, in, scalar_operand(p));
  }
}

/* Statements */

static void take_label(Parser *p, Label *label, int instruction) {
  take_name(p, label->name);
  label->instruction = instruction;
}

static void parse_instruction(Parser *p) {
  Instruction *in = APPEND(p->kernel->instructions);
  in->line = p->line;
  if (accept(p, "@")) {
    in->guard_negated = accept(p, "!");
    in->guard = named_operand(p);
  }
  if (!(in->opcode = find_opcode(p->token))) unsupported(p, "unknown instruction");
  advance(p);
  if (in->opcode->operation->control == BRANCH) {
    take_label(p, APPEND(p->branches), p->kernel->instructions.count - 1);
  } else if (!at(p, ";")) {
    parse_operand(p, in);
    in->first_count = in->count;
    while (accept(p, ",")) parse_operand(p, in);
  }
  expect(p, ";");
}

/* What follows an opening brace. */
static void parse_scope(Parser *p) {
  int outer_symbols = p->symbols.count;
  while (!accept(p, "}")) {
    if (accept(p, "{")) {
      parse_scope(p);
    } else if (accept(p, ".reg")) {
      declare_registers(p);
    } else if (accept(p, ".shared")) {
      declare_shared(p);
    } else if (accept(p, ".local")) {
      declare_local(p);
    } else if (accept(p, ".pragma")) {
      while (!accept(p, ";")) advance(p);
    } else if (*p->rest == ':') {
      take_label(p, APPEND(p->labels), p->kernel->instructions.count);
      expect(p, ":");
    } else {
      parse_instruction(p);
    }
  }
  p->symbols.count = outer_symbols;
}

static int target_of(const Parser *p, const Label *branch) {
  FOR_EACH(label, p->labels)
    if (!strcmp(label->name, branch->name)) return label->instruction;
  trap("unknown label `%s` in %s", branch->name, p->kernel->name);
}

static unsigned product_of_numbers(Parser *p) {
  unsigned product = number(p);
  while (accept(p, ",")) product *= number(p);
  return product;
}

static void parse_kernel(Parser *p) {
  int outer_symbols = p->symbols.count;
  ptx_kernel *kernel = p->kernel = APPEND(p->module->kernels);
  *kernel = (ptx_kernel){p->module, .most_threads = 1024, .registers = SPECIAL_REGISTERS};
  take_name(p, kernel->name);
  expect(p, "(");
  while (!accept(p, ")")) {
    declare_parameter(p);
    accept(p, ",");
  }
  while (!accept(p, "{")) {
    if (accept(p, ".maxntid"))
      kernel->most_threads = product_of_numbers(p);
    else if (accept(p, ".minnctapersm") || accept(p, ".maxnreg"))
      number(p);
    else
      unsupported(p, "unknown directive");
  }
  parse_scope(p);
  *APPEND(kernel->instructions) = (Instruction){find_opcode("ret"), p->line};
  FOR_EACH(branch, p->branches)
    kernel->instructions.items[branch->instruction].operands[0] = target_of(p, branch);
  FOR_EACH(use, p->dynamic_shared_uses)
    fill(kernel->constants.items[*use], kernel->dynamic_shared_start);
  p->labels.count = p->branches.count = p->dynamic_shared_uses.count = 0;
  p->symbols.count = outer_symbols;
}

ptx_module *ptx_parse(const char *text) {
  Parser parser = {text, 1, .module = calloc(1, sizeof(ptx_module))}, *p = &parser;
  declare_special_registers(p);
  for (advance(p); p->token[0];) {
    if (accept(p, ".version") || accept(p, ".target") || accept(p, ".address_size"))
      advance(p);
    else if (accept(p, ".entry"))
      parse_kernel(p);
    else if (accept(p, ".shared"))
      declare_shared(p);
    else if (accept(p, ".global") || accept(p, ".const"))
      declare_global(p);
    else if (!accept(p, ".visible") && !accept(p, ".weak") && !accept(p, ".extern"))
      unsupported(p, "unknown directive");
  }
  free(p->symbols.items);
  free(p->labels.items);
  free(p->branches.items);
  free(p->dynamic_shared_uses.items);
  return p->module;
}

void ptx_free(ptx_module *module) {
  FOR_EACH(kernel, module->kernels) {
    free(kernel->parameters.items);
    free(kernel->shared_variables.items);
    free(kernel->instructions.items);
    free(kernel->constants.items);
  }
  FOR_EACH(variable, module->variables) free(variable->data);
  free(module->kernels.items);
  free(module->variables.items);
  free(module);
}

const ptx_kernel *ptx_find_kernel(const ptx_module *module, const char *name) {
  FOR_EACH(kernel, module->kernels)
    if (!strcmp(kernel->name, name)) return kernel;
  return NULL;
}

const char *ptx_kernel_name(const ptx_kernel *kernel) { return kernel->name; }
