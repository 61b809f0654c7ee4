/* The runtime's functions, by the file that defines them.
 * No name here may end like one in model.h.in, whose prefix the user chooses. */
#ifndef QC_RUNTIME_H
#define QC_RUNTIME_H

#include <stdatomic.h>

#include "tables.h"

enum { QC_CACHE_LINE = 64, QC_MOST_THREADS = 1024, QC_PROBE_BYTES = 4096 };

/* context.c */

/* With the prefix "qc", model.h repeats this very line, which C11 allows. */
typedef struct qc_context qc_context;

qcompile_status qc_open(int threads, qc_context **result, qcompile_error *error);
qcompile_status qc_share(qc_context *other, int threads, qc_context **result,
                         qcompile_error *error);
void qc_close(qc_context *context);
/* `buffers` holds the inputs and then the outputs, and is trusted. */
qcompile_status qc_call(qc_context *context, int variant, void *const *buffers,
                        qcompile_error *error);
/* For a variant with run-time sizes. Reads the inputs' part of `extents`, which is trusted to be
 * within the ranges, and writes the outputs' part: their shapes, or bounds where values decide. */
qcompile_status qc_resolve(qc_context *context, int variant, int64_t *extents,
                           qcompile_error *error);
/* Like qc_time_steps. It takes `extents` from qc_resolve, and leaves the outputs' true shapes. */
qcompile_status qc_call_sized(qc_context *context, int variant, void *const *buffers,
                              int64_t *extents, int64_t *times, qcompile_error *error);
void qc_clear_state(qc_context *context);
int qc_thread_count(const qc_context *context);
const char *qc_level_name(const qc_context *context);
int qc_step_count(const qc_context *context, int variant);
/* Like qc_call, and also writes the nanoseconds of each step to `times`. */
qcompile_status qc_time_steps(qc_context *context, int variant, void *const *buffers,
                              int64_t *times, qcompile_error *error);
/* One core's peak rate per second, or 0 if unknown. For QC_BYTES, `bytes` is the buffer's size. */
double qc_measure(const qc_context *context, enum qc_peak peak, size_t bytes);

/* The type of `qcompile_interface`; `_Interface` in runtime.py. */
typedef struct {
  const qc_program *program; /* starts with the description */
  __typeof__(qc_open) *open;
  __typeof__(qc_share) *share;
  __typeof__(qc_close) *close;
  __typeof__(qc_call) *call;
  __typeof__(qc_clear_state) *clear_state;
  __typeof__(qc_thread_count) *thread_count;
  __typeof__(qc_level_name) *level_name;
  __typeof__(qc_step_count) *step_count;
  __typeof__(qc_time_steps) *time_steps;
  __typeof__(qc_measure) *measure;
  /* Libraries of format 1 may end here. */
  __typeof__(qc_resolve) *resolve;
  __typeof__(qc_call_sized) *call_sized;
} qc_interface;

/* arguments.c */

/* `shapes` may be NULL. */
qcompile_status qc_call_checked(qc_context *context, const qcompile_input *inputs,
                                const qcompile_output *outputs, qcompile_shape *shapes,
                                qcompile_error *error);
/* Its two halves. `run` gets the checked buffers, the extents from qc_resolve and `stream`. */
typedef qcompile_status qc_runner(qc_context *context, int variant, void *const *buffers,
                                  int64_t *extents, void *stream, qcompile_error *error);
qcompile_status qc_find_variant(const qc_context *context, const qcompile_input *inputs,
                                int *variant, qcompile_error *error);
qcompile_status qc_call_variant(qc_context *context, int variant, const qcompile_input *inputs,
                                const qcompile_output *outputs, qcompile_shape *shapes,
                                qc_runner *run, void *stream, qcompile_error *error);
size_t qc_bytes_at(const qcompile_port *port, const int64_t *extents);
qcompile_status qc_predict_shapes(qc_context *context, const qcompile_input *inputs,
                                  qcompile_shape *shapes, qcompile_error *error);
__attribute__((format(printf, 3, 4))) qcompile_status qc_fail(qcompile_error *error,
                                                              qcompile_status status,
                                                              const char *format, ...);
qcompile_status qc_bad_thread_count(int threads, qcompile_error *error);
qcompile_status qc_no_memory(qcompile_error *error);

/* cuda/calls.c: like qc_call_checked, for buffers in the GPU's memory. */

qcompile_status qc_call_on_device(qc_context *context, const qcompile_input *inputs,
                                  const qcompile_output *outputs, qcompile_shape *shapes,
                                  void *stream, qcompile_error *error);

/* sizes.c */

/* The values are atomic because a worker that comes late may read a step's extent at any time. */
typedef struct {
  const qc_sizing *sizing; /* that the values are valid for, if any */
  _Atomic int64_t *values;
  int64_t *cells; /* each is one more than an extent of a state, or 0 after a reset */
} qc_sizes;

static inline int64_t qc_size_of(const qc_sizes *sizes, qc_size size) {
  return size < 0 ? atomic_load_explicit(&sizes->values[~size], memory_order_acquire) : size;
}

/* Returns false if there is not enough memory. Freeing `values` frees all of it. */
bool qc_allocate_sizes(qc_sizes *sizes, const qc_plan *level);
/* Whether the table is filled for these inputs already. */
bool qc_sizes_fit(const qc_sizes *sizes, const qc_sizing *sizing, const int64_t *extents);
qcompile_status qc_set_sizes(qc_sizes *sizes, const qc_sizing *sizing, int variant,
                             const int64_t *extents, qcompile_error *error);
qcompile_status qc_check_conditions(const qc_sizes *sizes, qc_conditions conditions,
                                    qcompile_status failure, qcompile_error *error);
qcompile_status qc_set_count(qc_sizes *sizes, const qc_count *count, int64_t value,
                             qcompile_error *error);
void qc_write_output_extents(const qc_sizes *sizes, bool after_call, int64_t *extents);
/* Fails if the outputs may be larger than `extents` says. */
qcompile_status qc_expect_room(const qc_sizes *sizes, const int64_t *extents,
                               qcompile_error *error);

/* carried.c */

/* Whether the table has the extents that the states have now. */
bool qc_carried_sizes_fit(const qc_sizes *sizes, const qc_sizing *sizing);
/* Replaces `value`, which is what the inputs say if they do, by the state's extent. */
qcompile_status qc_recall_size(const qc_sizes *sizes, const qc_carried *carried, int64_t *value,
                               qcompile_error *error);
/* After a call that has succeeded. It makes what the call appended a part of the states. */
void qc_commit_sizes(const qc_sizes *sizes, const qc_sizing *sizing);

/* steps.c */

typedef struct {
  char *spaces[QC_CALLER]; /* base addresses; QC_THREAD has the first thread's */
  size_t thread_bytes;
  void *const *caller;
  qc_sizes *sizes;
  int64_t *step_time; /* the current step's time, if profiling; only the caller uses it */
} qc_memory;

static inline char *qc_address(const qc_memory *memory, qc_place place) {
  if (place.space == QC_MOVING)
    return memory->spaces[QC_ARENA] + qc_size_of(memory->sizes, ~(qc_size)place.offset);
  char *base = place.space < QC_CALLER ? memory->spaces[place.space]
                                       : (char *)memory->caller[place.space - QC_CALLER];
  return place.offset ? base + place.offset : base; /* an empty tensor may be NULL */
}

/* `continues` says that the thread has just run the step's iterations before these. */
void qc_run_iterations(const qc_memory *memory, const qc_step *step, int thread, qc_range range,
                       bool continues);

/* speeds.c. A speed is from 1 to QC_FULL_SPEED, which is that of the fastest threads. */

/* The threads of a larger pool are taken to be equal. */
enum { QC_FULL_SPEED = 128, QC_MOST_UNEVEN_THREADS = 64 };

typedef struct {
  int count;
  float estimates[QC_MOST_UNEVEN_THREADS];
  /* Since the last revision: whether a step was timed, and who was compared with another thread. */
  bool has_news, compared[QC_MOST_UNEVEN_THREADS];
  uint8_t in_use[QC_MOST_UNEVEN_THREADS];
} qc_speeds;

/* What a thread ran of its own share. All zeros if it is unknown. */
typedef union {
  struct {
    float iterations, nanoseconds;
  };
  uint64_t bits;
} qc_share_time;

/* `times` has an entry for each thread, all of the same step. */
void qc_compare_speeds(qc_speeds *speeds, const qc_share_time *times);
/* Brings `in_use` up to date if it is far from the estimates, and returns whether it was. */
bool qc_revise_speeds(qc_speeds *speeds);

/* shares.c. A thread of speed 0 gets nothing. `halo` is as in qc_depth_first, or else 0. */

/* Thread `i` gets the iterations from `starts[i]` to `starts[i + 1]`. */
void qc_divide_by_speed(int32_t extent, int halo, int threads, const uint8_t *speeds,
                        int32_t *starts);
/* How many of a share's `left` pieces a thief can finish before their owner would. */
int qc_pieces_to_steal(int left, int halo, int thief_speed, int owner_speed);

/* pool.c */

typedef struct qc_pool qc_pool;
struct qc_cores;

qc_pool *qc_pool_create(int threads, const struct qc_cores *cores, const qc_sizes *sizes);
void qc_pool_destroy(qc_pool *pool);
/* Starts the workers that are not running; false if the system refuses one. */
bool qc_pool_start(qc_pool *pool);
/* In the child of a fork, which has none of the workers. */
void qc_pool_forget_workers(qc_pool *pool);
/* Must come before a run of steps. Within a run, the steps' indices must rise. */
void qc_pool_begin(qc_pool *pool, const qc_memory *memory);
/* Starts a new run of steps on the same memory, such as a loop's next iteration. */
void qc_pool_rewind(qc_pool *pool);
/* Must come before the sizes change. It also starts a new run of steps. */
void qc_pool_settle(qc_pool *pool);
/* `time` is NULL, or the step's entry among those that are being profiled. */
void qc_pool_run_step(qc_pool *pool, int index, bool alone, int64_t *time);

/* executor.c, of core/ or of cuda/: all that routines.c does to tensors. */

typedef struct qc_executor qc_executor;

/* `time` is NULL, or the step's entry among those that are being profiled. */
void qc_execute_step(qc_executor *executor, int index, int64_t *time);
void qc_execute_copy(qc_executor *executor, char *to, const char *from, size_t bytes);
/* Gives the host a value that the steps so far have computed. */
qcompile_status qc_read_back(qc_executor *executor, void *to, const char *from, size_t bytes,
                             qcompile_error *error);
/* These must come before a loop's next iteration, and before a size changes in mid-call. */
void qc_before_repeating(qc_executor *executor);
void qc_before_resizing(qc_executor *executor);
/* qc_take_steps on a CPU. */
qcompile_status qc_run_routine(qc_pool *pool, qc_routine routine, const qc_memory *memory,
                               bool alone, int64_t *times, qcompile_error *error);

/* routines.c. The last two only copy and read, for which a CPU needs no executor. */

/* `times` is NULL, or receives the nanoseconds of each step, summed over a loop's iterations. */
qcompile_status qc_take_steps(qc_executor *executor, qc_routine routine, const qc_memory *memory,
                              int64_t *times, qcompile_error *error);
/* After a variant's steps: its checks and, if they pass, its copies and the states' new extents. */
qcompile_status qc_finish_call(qc_executor *executor, const qc_variant *variant,
                               const qc_memory *memory, qcompile_error *error);
void qc_reset_states(qc_executor *executor, const qc_plan *level, const qc_memory *memory);

/* pace.c: whether a variant's calls are faster without the workers. It starts as all zeros. */

enum { QC_TIMED_CALLS = 15 };

typedef struct {
  bool alone;    /* whether the next call runs without the workers */
  bool on_trial; /* whether that mode is only being tried */
  int32_t rest;  /* calls left until timing resumes */
  int32_t timed; /* entries of `times`, which is sorted */
  int64_t usual; /* during a trial, the median time of the other mode */
  int64_t times[QC_TIMED_CALLS];
} qc_pace;

/* Records the nanoseconds of a call of `steps` steps, which ran in the mode that `pace` chose.
 * They do not matter while it rests. */
void qc_pace_record(qc_pace *pace, int64_t time, int steps);

/* peaks.c: both are per second, on one core. */

double qc_multiply_add_rate(const qc_probe *probe);
double qc_byte_rate(size_t bytes);

/* seal.c */

/* Fails if the library's weights, code or data are not what was linked. */
qcompile_status qc_check_seal(qcompile_error *error);

#endif
