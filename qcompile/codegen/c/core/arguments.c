/* Shared by the CPU and GPU runtimes: argument checks, error messages and qcompile_interface. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "runtime.h"

static void append_list(qcompile_error *error, const char *format, va_list values) {
  size_t length = strlen(error->text);
  vsnprintf(error->text + length, sizeof error->text - length, format, values);
}

__attribute__((format(printf, 2, 3))) static void append(qcompile_error *error, const char *format,
                                                         ...) {
  va_list values;
  va_start(values, format);
  append_list(error, format, values);
  va_end(values);
}

qcompile_status qc_fail(qcompile_error *error, qcompile_status status, const char *format, ...) {
  if (!error) return status;
  error->text[0] = 0;
  va_list values;
  va_start(values, format);
  append_list(error, format, values);
  va_end(values);
  return status;
}

qcompile_status qc_bad_thread_count(int threads, qcompile_error *error) {
  return qc_fail(error, QCOMPILE_BAD_ARGUMENT, "threads is %d, but must be from 1 to %d", threads,
                 QC_MOST_THREADS);
}

qcompile_status qc_no_memory(qcompile_error *error) {
  return qc_fail(error, QCOMPILE_NO_RESOURCES, "there is not enough memory for the model");
}

static void append_shape(qcompile_error *error, int32_t rank, const int64_t *least,
                         const int64_t *greatest) {
  append(error, "[");
  for (int i = 0; i < rank; i++) {
    append(error, "%s%" PRId64, i ? ", " : "", least[i]);
    if (greatest[i] != least[i]) append(error, "..%" PRId64, greatest[i]);
  }
  append(error, "]");
}

/* Fails if an input that counts the cached positions, such as a mask, is beyond its range. */
static qcompile_status expect_cache_room(const qcompile_input *inputs, int variant,
                                         qcompile_error *error) {
  const qc_sizing *sizing = qc_model.levels->variants[variant].sizing;
  for (int i = 0; sizing && i < sizing->cache_axis_count; i++) {
    qc_input_axis at = sizing->cache_axes[i];
    const qcompile_port *port = &qc_model.ports[variant][at.input];
    if (inputs[at.input].rank == port->rank &&
        inputs[at.input].shape[at.axis] > port->shape[at.axis])
      return qc_fail(error, QCOMPILE_BAD_ARGUMENT,
                     "the cache is full: \"%s\" has %" PRId64 " positions, but there is room for "
                     "%" PRId64 "; reset the model, or compile it with a wider range",
                     port->name, inputs[at.input].shape[at.axis], port->shape[at.axis]);
  }
  return QCOMPILE_OK;
}

static qcompile_status wrong_shapes(const qcompile_input *inputs, qcompile_error *error) {
  if (!error) return QCOMPILE_BAD_ARGUMENT;
  for (int variant = 0; variant < qc_model.variant_count; variant++)
    if (expect_cache_room(inputs, variant, error)) return QCOMPILE_BAD_ARGUMENT;
  qc_fail(error, QCOMPILE_BAD_ARGUMENT, "got");
  for (int i = 0; i < qc_model.inputs; i++) {
    append(error, "%s \"%s\" of shape ", i ? "," : "", qc_model.ports[0][i].name);
    append_shape(error, inputs[i].rank, inputs[i].shape, inputs[i].shape);
  }
  for (int variant = 0; variant < qc_model.variant_count; variant++) {
    const qcompile_port *ports = qc_model.ports[variant];
    for (int i = 0; i < qc_model.inputs; i++) {
      append(error, "%s", i ? ", " : variant ? " or " : "; expected ");
      append_shape(error, ports[i].rank, qc_model.least_ports[variant][i].shape, ports[i].shape);
    }
  }
  return QCOMPILE_BAD_ARGUMENT;
}

static bool has_shapes(const qcompile_input *inputs, int variant) {
  const qcompile_port *least = qc_model.least_ports[variant], *greatest = qc_model.ports[variant];
  for (int i = 0; i < qc_model.inputs; i++) {
    if (inputs[i].rank != greatest[i].rank) return false;
    for (int axis = 0; axis < inputs[i].rank; axis++) {
      int64_t extent = inputs[i].shape[axis];
      if (extent < least[i].shape[axis] || extent > greatest[i].shape[axis]) return false;
    }
  }
  return true;
}

/* An input without data counts as false. Only a query of shapes may leave the data out. */
static bool has_flags(const qcompile_input *inputs, const qc_variant *variant) {
  for (int i = 0; i < variant->flag_count; i++) {
    const char *data = inputs[variant->flags[i].input].data;
    if ((data && *data) != variant->flags[i].value) return false;
  }
  return true;
}

qcompile_status qc_find_variant(const qc_context *context, const qcompile_input *inputs,
                                int *variant, qcompile_error *error) {
  const qcompile_status bad = QCOMPILE_BAD_ARGUMENT;
  if (!context) return qc_fail(error, bad, "the context is NULL");
  if (!inputs && qc_model.inputs) return qc_fail(error, bad, "the array of inputs is NULL");
  for (int i = 0; i < qc_model.inputs; i++)
    if (inputs[i].rank > 0 && !inputs[i].shape)
      return qc_fail(error, bad, "the shape of \"%s\" is NULL", qc_model.ports[0][i].name);
  for (*variant = 0; *variant < qc_model.variant_count; ++*variant)
    if (has_shapes(inputs, *variant) && has_flags(inputs, &qc_model.levels->variants[*variant]))
      return QCOMPILE_OK;
  return wrong_shapes(inputs, error);
}

static int port_total(void) { return qc_model.inputs + qc_model.outputs; }

static int extent_total(int variant) {
  int total = 0;
  for (int i = 0; i < port_total(); i++) total += qc_model.ports[variant][i].rank;
  return total;
}

/* Fills `extents` with those of all ports in a row. */
static qcompile_status find_extents(qc_context *context, int variant, const qcompile_input *inputs,
                                    int64_t *extents, qcompile_error *error) {
  const qcompile_port *ports = qc_model.ports[variant];
  int64_t *next = extents;
  for (int i = 0; i < port_total(); i++)
    for (int axis = 0; axis < ports[i].rank; axis++)
      *next++ = (i < qc_model.inputs ? inputs[i].shape : ports[i].shape)[axis];
  if (!qc_model.levels->variants[variant].sizing) return QCOMPILE_OK;
  return qc_resolve(context, variant, extents, error);
}

size_t qc_bytes_at(const qcompile_port *port, const int64_t *extents) {
  size_t bytes = port->bytes;
  for (int axis = 0; bytes && axis < port->rank; axis++)
    if (extents[axis] != port->shape[axis]) bytes = bytes / port->shape[axis] * extents[axis];
  return bytes;
}

static void write_shapes(int variant, const int64_t *extents, qcompile_shape *shapes) {
  const qcompile_port *ports = qc_model.ports[variant];
  for (int i = 0; i < port_total(); extents += ports[i++].rank) {
    if (i < qc_model.inputs) continue;
    qcompile_shape *shape = &shapes[i - qc_model.inputs];
    *shape = (qcompile_shape){qc_bytes_at(&ports[i], extents), ports[i].rank};
    memcpy(shape->extents, extents, ports[i].rank * sizeof *extents);
  }
}

qcompile_status qc_predict_shapes(qc_context *context, const qcompile_input *inputs,
                                  qcompile_shape *shapes, qcompile_error *error) {
  if (!shapes) return qc_fail(error, QCOMPILE_BAD_ARGUMENT, "the array of shapes is NULL");
  int variant;
  qcompile_status status = qc_find_variant(context, inputs, &variant, error);
  if (status) return status;
  int64_t extents[extent_total(variant) + 1];
  status = find_extents(context, variant, inputs, extents, error);
  if (!status) write_shapes(variant, extents, shapes);
  return status;
}

static bool overlap(const void *a, size_t a_bytes, const void *b, size_t b_bytes) {
  return a_bytes && b_bytes && (uintptr_t)a < (uintptr_t)b + b_bytes &&
         (uintptr_t)b < (uintptr_t)a + a_bytes;
}

qcompile_status qc_call_variant(qc_context *context, int variant, const qcompile_input *inputs,
                                const qcompile_output *outputs, qcompile_shape *shapes,
                                qc_runner *run, void *stream, qcompile_error *error) {
  const qcompile_status bad = QCOMPILE_BAD_ARGUMENT;
  if (!outputs) return qc_fail(error, bad, "the array of outputs is NULL");
  int64_t extents[extent_total(variant) + 1], *own = extents;
  qcompile_status status = find_extents(context, variant, inputs, extents, error);
  if (status) return status;

  const qcompile_port *ports = qc_model.ports[variant];
  void *buffers[port_total()];
  size_t bytes[port_total()];
  for (int i = 0; i < port_total(); own += ports[i++].rank) {
    const qcompile_output *output = i < qc_model.inputs ? NULL : &outputs[i - qc_model.inputs];
    buffers[i] = output ? output->data : (void *)inputs[i].data;
    bytes[i] = qc_bytes_at(&ports[i], own);
    if (!buffers[i] && bytes[i])
      return qc_fail(error, bad, "the data of \"%s\" is NULL", ports[i].name);
    if (!output) continue;
    if (output->bytes < bytes[i])
      return qc_fail(error, bad, "the buffer for \"%s\" has %zu bytes, but needs %zu",
                     ports[i].name, output->bytes, bytes[i]);
    for (int other = 0; other < i; other++)
      if (overlap(buffers[i], bytes[i], buffers[other], bytes[other]))
        return qc_fail(error, bad, "the buffer for \"%s\" overlaps that of \"%s\"", ports[i].name,
                       ports[other].name);
  }
  status = run(context, variant, buffers, extents, stream, error);
  if (!status && shapes) write_shapes(variant, extents, shapes);
  return status;
}

static qcompile_status run_on_host(qc_context *context, int variant, void *const *buffers,
                                   int64_t *extents, void *stream, qcompile_error *error) {
  return qc_call_sized(context, variant, buffers, extents, NULL, error);
}

qcompile_status qc_call_checked(qc_context *context, const qcompile_input *inputs,
                                const qcompile_output *outputs, qcompile_shape *shapes,
                                qcompile_error *error) {
  int variant;
  qcompile_status status = qc_find_variant(context, inputs, &variant, error);
  if (status) return status;
  return qc_call_variant(context, variant, inputs, outputs, shapes, run_on_host, NULL, error);
}

/* The one symbol that every library has, whatever its prefix. A program may link several libraries
 * that define it, so none of them uses it itself. */
__attribute__((visibility("default"))) const qc_interface qcompile_interface = {
    &qc_model,       qc_open,       qc_share,      qc_close,      qc_call,   qc_clear_state,
    qc_thread_count, qc_level_name, qc_step_count, qc_time_steps, qc_measure, qc_resolve,
    qc_call_sized};
