/* A GPU's contexts, and the functions that work on them, by the file that defines them.
 * An `int` result is a CUresult. Device addresses are kept as pointers that the host never reads. */
#ifndef QC_CUDA_CONTEXT_H
#define QC_CUDA_CONTEXT_H

#include "driver.h"
#include "os/os.h"

/* The device state that all contexts of a model share. */
typedef struct {
  atomic_int contexts;
  qc_driver cuda;
  qc_gpu gpu;
  qc_handle primary; /* the CUDA context of the device, which PyTorch uses too */
  char *constants, *packed;
  qc_handle handles[]; /* the modules, then the kernels */
} qc_weights;

enum { QC_KEPT_GRAPHS = 16 };

/* A kind of call that was made lately. */
typedef struct {
  int64_t *key;      /* the variant, the ports' addresses and the variables of the sizes */
  uint64_t last_use; /* 0 if the entry is free */
  int32_t calls;
  qc_handle graph; /* NULL until the call has been repeated */
} qc_replay;

struct qc_context {
  qc_mutex call_lock;
  qc_weights *weights;
  qc_handle stream;
  qc_handle done; /* an event behind all the work so far, on whichever stream */
  char *arena;
  char *ports; /* room for the inputs and outputs that kernels cannot use where they are */
  qc_sizes sizes;
  uint64_t calls;
  qc_replay replays[QC_KEPT_GRAPHS];
  int64_t keys[];
};

/* context.c */

static inline int qc_port_count(void) { return qc_model.inputs + qc_model.outputs; }
/* Where a port lies in a context's `ports`. */
size_t qc_port_offset(int variant, int port);

/* executor.c */

/* Queues work on one stream. After a failure it queues nothing more. */
struct qc_executor {
  qc_context *context;
  const qc_driver *cuda;
  qc_handle stream;
  qc_memory memory;
  qc_handle graph, last_node; /* with a graph, launches and copies are added to that instead */
  bool entered;
  int failure;
  int64_t queued;     /* launches and copies */
  bool has_read_back; /* whether values have decided what was queued */
};

/* Locks the context, and makes the GPU's CUDA context current. What is then queued on `stream`
 * comes after the context's earlier work. */
void qc_begin_work(qc_executor *executor, qc_context *context, qc_handle stream);
/* Undoes that. Returns the driver's failure if there was one, and otherwise `status`. */
qcompile_status qc_end_work(qc_executor *executor, qcompile_status status, qcompile_error *error);
void qc_await_stream(qc_executor *executor);

/* Calls a function of the driver, unless one has failed. */
#define QC_DO(executor, function, ...)                                                             \
  ((executor)->failure =                                                                           \
       (executor)->failure ? (executor)->failure : (executor)->cuda->function(__VA_ARGS__))

/* graphs.c */

/* The words of a `qc_replay`'s key. */
int qc_key_length(void);
/* Queues a variant's steps, as one CUDA graph if the same call has been made before. */
qcompile_status qc_queue_variant(qc_executor *executor, int variant, qcompile_error *error);

/* calls.c */

/* Like qc_call_sized, but each buffer may be in the host's memory or in the GPU's. */
qcompile_status qc_call_anywhere(qc_context *context, int variant, void *const *buffers,
                                 int64_t *extents, qcompile_error *error);

#endif
