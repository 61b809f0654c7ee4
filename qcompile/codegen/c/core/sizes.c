/* Works out a call's sizes from its inputs' shapes, and checks them; see plan/sizes.py. */
#include <inttypes.h>
#include <stdlib.h>

#include "runtime.h"

bool qc_allocate_sizes(qc_sizes *sizes, const qc_plan *level) {
  sizes->values = calloc(level->size_count + level->cell_count + 1, sizeof(int64_t));
  if (sizes->values) sizes->cells = (int64_t *)(sizes->values + level->size_count);
  return sizes->values;
}

static void set_size(qc_sizes *sizes, int slot, int64_t value) {
  atomic_store_explicit(&sizes->values[slot], value, memory_order_release);
}

static int64_t slot_value(const qc_sizes *sizes, int slot) { return qc_size_of(sizes, ~slot); }

/* Sizes that the graph cannot take get here too, so nothing may overflow or divide by zero. */
static int64_t apply(const qc_formula *formula, const qc_sizes *sizes) {
  if (formula->operation == QC_NUMBER) return formula->right;
  int64_t a = slot_value(sizes, formula->left), b = slot_value(sizes, (int)formula->right);
  switch (formula->operation) {
  case QC_ADD:
    return (int64_t)((uint64_t)a + (uint64_t)b);
  case QC_MULTIPLY:
    return (int64_t)((uint64_t)a * (uint64_t)b);
  case QC_DIVIDE:
    return b ? a / b - (a % b && (a < 0) != (b < 0)) : a;
  case QC_MINIMUM:
    return a < b ? a : b;
  default:
    return a > b ? a : b;
  }
}

static void apply_formulas(qc_sizes *sizes, const qc_sizing *sizing) {
  for (int i = 0; i < sizing->formula_count; i++)
    set_size(sizes, sizing->variable_count + i, apply(&sizing->formulas[i], sizes));
}

qcompile_status qc_check_conditions(const qc_sizes *sizes, qc_conditions conditions,
                                    qcompile_status failure, qcompile_error *error) {
  for (int i = 0; i < conditions.count; i++) {
    const qc_condition *each = &conditions.items[i];
    int64_t left = slot_value(sizes, each->left), right = slot_value(sizes, each->right);
    if (each->at_most ? left > right : left != right)
      return qc_fail(error, failure,
                     "the graph cannot take this size: %s (%" PRId64 " %s %" PRId64 ")%s",
                     each->place, left, each->at_most ? "exceeds" : "is not", right, each->advice);
  }
  return QCOMPILE_OK;
}

/* The input that has the extent at `position` of all the ports' extents, which becomes its axis. */
static const char *input_at(int variant, int *position) {
  const qcompile_port *port = qc_model.ports[variant];
  for (; *position >= port->rank; port++) *position -= port->rank;
  return port->name;
}

static qcompile_status disagreement(const qc_sizing *sizing, const qc_sizes *sizes, int variant,
                                    int position, int64_t given, qcompile_error *error) {
  int axis = position, first = 0;
  while (sizing->extents[first] != sizing->extents[position]) first++;
  const char *input = input_at(variant, &axis), *other = input_at(variant, &first);
  return qc_fail(error, QCOMPILE_BAD_ARGUMENT,
                 "the inputs disagree: %s is %" PRId64 " in axis %d of \"%s\", but %" PRId64
                 " in axis %d of \"%s\"",
                 sizing->names[position], qc_size_of(sizes, sizing->extents[position]), first, other,
                 given, axis, input);
}

bool qc_sizes_fit(const qc_sizes *sizes, const qc_sizing *sizing, const int64_t *extents) {
  if (sizes->sizing != sizing) return false;
  for (int i = 0; i < sizing->input_extents; i++)
    if (extents[i] != qc_size_of(sizes, sizing->extents[i])) return false;
  return qc_carried_sizes_fit(sizes, sizing);
}

qcompile_status qc_set_sizes(qc_sizes *sizes, const qc_sizing *sizing, int variant,
                             const int64_t *extents, qcompile_error *error) {
  sizes->sizing = NULL;
  for (int i = 0; i < sizing->variable_count; i++)
    set_size(sizes, i, sizing->sources[i] < 0 ? 0 : extents[sizing->sources[i]]);
  for (int i = 0; i < sizing->carried_count; i++) {
    int64_t value = slot_value(sizes, sizing->carried[i].variable);
    qcompile_status status = qc_recall_size(sizes, &sizing->carried[i], &value, error);
    if (status) return status;
    set_size(sizes, sizing->carried[i].variable, value);
  }
  apply_formulas(sizes, sizing);
  for (int i = 0; i < sizing->input_extents; i++)
    if (extents[i] != qc_size_of(sizes, sizing->extents[i]))
      return disagreement(sizing, sizes, variant, i, extents[i], error);
  qcompile_status status =
      qc_check_conditions(sizes, sizing->conditions, QCOMPILE_BAD_ARGUMENT, error);
  if (!status) sizes->sizing = sizing;
  return status;
}

qcompile_status qc_set_count(qc_sizes *sizes, const qc_count *count, int64_t value,
                             qcompile_error *error) {
  if (value < count->low || value > count->high)
    return qc_fail(error, QCOMPILE_BAD_VALUE, "%s; it is %" PRId64, count->message, value);
  if (value != slot_value(sizes, count->variable)) {
    set_size(sizes, count->variable, value);
    apply_formulas(sizes, sizes->sizing);
  }
  return qc_check_conditions(sizes, count->conditions, QCOMPILE_BAD_VALUE, error);
}

void qc_write_output_extents(const qc_sizes *sizes, bool after_call, int64_t *extents) {
  const qc_sizing *sizing = sizes->sizing;
  for (int i = sizing->input_extents; i < sizing->extent_count; i++)
    extents[i] = qc_size_of(sizes, (after_call ? sizing->extents : sizing->bounds)[i]);
}

qcompile_status qc_expect_room(const qc_sizes *sizes, const int64_t *extents,
                               qcompile_error *error) {
  const qc_sizing *sizing = sizes->sizing;
  for (int i = sizing->input_extents; i < sizing->extent_count; i++)
    if (extents[i] < qc_size_of(sizes, sizing->bounds[i]))
      return qc_fail(error, QCOMPILE_BAD_ARGUMENT,
                     "another call on this context has changed the outputs' shapes");
  return QCOMPILE_OK;
}
