/* The model as the compiler planned it: the types of the tables that link/sources.py writes.
 * No name here may end like one in model.h.in, whose prefix the user chooses. */
#ifndef QC_TABLES_H
#define QC_TABLES_H

#include <stdbool.h>

#include "types.h"

/* What an offset counts from. The call's inputs and outputs are QC_CALLER and the spaces after.
 * QC_MOVING is the arena too, but its `offset` is the slot of the size that gives the offset. */
enum qc_space { QC_CONSTANTS, QC_PACKED, QC_ARENA, QC_THREAD, QC_STATE, QC_SIZES, QC_MOVING, QC_CALLER };

typedef struct {
  uint64_t offset : 44, space : 20;
} qc_place;

/* A fixed number or, if negative, the inverted slot of one in the call's table of sizes. */
typedef int64_t qc_size;

enum qc_operation { QC_NUMBER, QC_ADD, QC_MULTIPLY, QC_DIVIDE, QC_MINIMUM, QC_MAXIMUM };

/* An operation on two earlier slots. A QC_NUMBER is `right` itself. */
typedef struct {
  int32_t operation, left;
  int64_t right;
} qc_formula;

/* Two slots that must be equal, or in order. */
typedef struct {
  int32_t left, right;
  bool at_most;
  const char *place, *advice;
} qc_condition;

typedef struct {
  int32_t count;
  const qc_condition *items;
} qc_conditions;

/* A variable that is an extent of a state; `CarriedCell` in plan/carried.py. */
typedef struct {
  int32_t variable;
  bool is_given, starts_as_given;
  int32_t cell; /* in a context's `qc_sizes` */
  int64_t low, high;
  qc_size following; /* its value after a call */
  const char *name;
} qc_carried;

typedef struct {
  int32_t input, axis;
} qc_input_axis;

/* How a variant's table of sizes is filled: first its variables, then its formulas. A call's
 * `extents` are those of all its ports in a row, the inputs first. */
typedef struct {
  int32_t variable_count;
  const int32_t *sources; /* by variable: its position in `extents`, or -1 if it has none */
  int32_t input_extents, extent_count;
  const qc_size *extents, *bounds; /* a bound is known before the call, even for a count */
  const char *const *names;        /* of the inputs' extents */
  qc_conditions conditions;
  int32_t carried_count;
  const qc_carried *carried;
  int32_t cache_axis_count;
  const qc_input_axis *cache_axes; /* those that are as long as a state is after the call */
  int32_t formula_count;
  const qc_formula *formulas;
} qc_sizing;

/* A variable that gets the value of an int64 which the steps so far have computed. */
typedef struct {
  qc_place value;
  int32_t variable;
  int64_t low, high;
  const char *message;
  qc_conditions conditions;
} qc_count;

/* Runs iterations `begin` to `end` of one parallel loop of a kernel. */
typedef int qc_stage(void *const *buffers, int32_t begin, int32_t end, int32_t round);

typedef struct {
  int32_t begin, end;
} qc_range;

/* Offsets in a tensor: where its line buffer starts, and the bytes kept from the task before. */
typedef struct {
  int64_t start, kept, kept_end;
} qc_view;

enum { QC_HALO_UNIT = 16 }; /* a halo of this size is as much work as a task */

/* A depth-first group of `length` steps. Its last step points to it, and has the group's tasks as
 * its iterations. The other steps have no iterations of their own. */
typedef struct {
  int32_t length, line_buffer_count;
  const qc_place *line_buffers;
  const qc_range *ranges; /* by task and step */
  const qc_view *views;   /* by task and line buffer */
  int32_t halo; /* the extra work of a task that does not follow the one before; see QC_HALO_UNIT */
} qc_depth_first;

typedef struct {
  qc_place from, to;
  qc_size bytes;
} qc_copy;

typedef struct {
  int32_t count;
  const qc_copy *items;
} qc_copies;

/* A loop, or one side of a branch; `NestedRoutine` in plan/calls.py. Its body is the `steps` steps
 * after the one that points to it. An empty step follows them, as after any routine. */
typedef struct {
  int32_t steps;
  qc_size length;
  bool reverse, is_tested, wanted;
  qc_place flag;
  qc_conditions conditions; /* checked only if the body runs */
  qc_copies first, entries, stacks, following;
} qc_nested;

/* Which threads may work on a step; `StepThreads` in plan/steps.py. */
enum qc_step_threads { QC_ALL_THREADS, QC_FAST_THREADS, QC_ONE_THREAD };

typedef struct {
  qc_stage *stage;
  int32_t extent; /* a qc_size */
  int32_t round;
  int32_t threads; /* a qc_step_threads */
  int32_t buffer_count;
  const qc_place *buffers;
  const qc_depth_first *depth_first;
  const qc_count *count; /* if set, the step only binds this */
  const qc_nested *nested; /* if set, the step only runs this */
} qc_step;

typedef struct {
  int32_t first, count; /* in qc_program.steps */
} qc_routine;

typedef struct {
  qc_place passed;
  const char *message;
} qc_check;

/* A boolean input, and the value that a call must give it to run the variant. */
typedef struct {
  int32_t input;
  bool value;
} qc_flag;

typedef struct {
  qc_routine routine;
  int32_t copy_count;
  const qc_copy *copies;
  int32_t check_count;
  const qc_check *checks;
  const qc_sizing *sizing; /* NULL if all its sizes are fixed */
  int32_t flag_count;
  const qc_flag *flags;
} qc_variant;

typedef struct {
  size_t shared, per_thread;
} qc_arena_size;

/* A loop of nothing but multiply-adds, over one buffer of QC_PROBE_BYTES. */
typedef struct {
  qc_stage *stage;
  int64_t multiply_adds;
} qc_probe;

/* `Peak` in devices/device.py. */
enum qc_peak { QC_INTEGERS, QC_FLOATS, QC_BYTES };

/* The model as one kind of CPU runs it. */
typedef struct {
  const char *name, *const *features;
  qc_routine load;
  const qc_variant *variants;
  size_t packed_bytes;
  qc_arena_size load_memory, run_memory;
  size_t state_offset; /* in a context's arena */
  int32_t reset_count;
  const qc_copy *resets;
  const qc_probe *probes; /* for QC_INTEGERS and QC_FLOATS */
  int32_t size_count;     /* the slots of the largest table of sizes */
  int32_t cell_count;     /* the run-time extents of the states */
} qc_plan;

typedef struct {
  const char *description, *target, *constants, *constants_end;
  int32_t step_count;
  const qc_step *steps;
  int32_t inputs, outputs, variant_count;
  const qcompile_port *const *ports; /* by variant: the inputs, then the outputs */
  int32_t level_count;
  const qc_plan *levels;                   /* best first */
  const qcompile_port *const *least_ports; /* like `ports`, which has the greatest shapes */
} qc_program;

extern const qc_program qc_model;

#endif
