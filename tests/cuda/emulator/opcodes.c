/* Decodes an opcode such as "cvt.rni.s32.f32" into its operation, types and modifiers. */
#include <fenv.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

#define SPELLING(word) #word,
static const char *const modifier_words[] = {MODIFIERS(SPELLING)};
_Static_assert(MODIFIER_COUNT <= 64, "an opcode has one bit for each modifier");

static const Operation *const tables[] = {
    integer_operations, float_operations,       memory_operations,
    warp_operations,    tensor_core_operations, control_operations,
};

bool parse_type(const char *word, Type *type) {
  if (!strcmp(word, "pred"))
    *type = (Type){'p', 1};
  else if (!strcmp(word, "bf16"))
    *type = (Type){'B', 16};
  else if (!fnmatch("[subf]@(8|16|32|64)", word, FNM_EXTMATCH))
    *type = (Type){word[0], atoi(word + 1)};
  else
    return false;
  type->mask = UINT64_MAX >> (64 - type->bits);
  type->sign = type->kind == 's' ? 1ull << (type->bits - 1) : 0;
  return true;
}

static const Operation *find_operation(const char *text) {
  for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
    for (const Operation *operation = tables[i]; operation->pattern; operation++)
      if (!fnmatch(operation->pattern, text, FNM_EXTMATCH)) return operation;
  return NULL;
}

static void read_modifiers(Opcode *opcode) {
  char words[MOST_NAME], *rest = strcpy(words, opcode->text);
  int types = 0;
  for (char *word; (word = strsep(&rest, "."));) {
    if (parse_type(word, &opcode->type)) opcode->types[types++] = opcode->type;
    if (!strcmp(word, "global") || !strcmp(word, "const")) opcode->space = GLOBAL;
    if (!strcmp(word, "shared")) opcode->space = SHARED;
    if (!strcmp(word, "local")) opcode->space = LOCAL;
    if (!strcmp(word, "param")) opcode->space = PARAMETER;
    for (int i = 0; i < MODIFIER_COUNT; i++)
      if (!strcmp(word, modifier_words[i])) opcode->modifiers |= 1ull << i;
  }
  if (HAS(opcode, rz) || HAS(opcode, rzi)) opcode->rounding = FE_TOWARDZERO;
  if (HAS(opcode, rm) || HAS(opcode, rmi)) opcode->rounding = FE_DOWNWARD;
  if (HAS(opcode, rp) || HAS(opcode, rpi)) opcode->rounding = FE_UPWARD;
}

const Opcode *find_opcode(const char *text) {
  static LIST(Opcode *) known;
  FOR_EACH(opcode, known)
    if (!strcmp((*opcode)->text, text)) return *opcode;
  const Operation *operation = find_operation(text);
  if (!operation) return NULL;
  Opcode *opcode = *APPEND(known) = malloc(sizeof(Opcode));
  *opcode = (Opcode){.operation = operation, .space = GENERIC, .rounding = FE_TONEAREST};
  strcpy(opcode->text, text);
  read_modifiers(opcode);
  return opcode;
}
