/* A stand-in for libcuda.so.1, for tests. It runs the CPU build of each image that is in the folder
 * STAND_IN_KERNELS, with a fiber for each thread, and aborts where a real driver's rules are broken.
 *
 * Work waits in its stream until that is synchronized. Device memory can be touched only during
 * that, starts as garbage, and is followed by a page that can never be touched. */
#include <assert.h>
#include <dlfcn.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

enum { PAGE = 4096, MOST_THREADS = 1024, STACK = 1 << 20, MOST_ARGUMENTS = 512, MOST_BUFFERS = 64 };

static long setting(const char *name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}

/* Threads */

struct { unsigned x; } blockIdx, threadIdx;

static struct {
  jmp_buf place;
  bool made, finished;
} fibers[MOST_THREADS];
static jmp_buf scheduler;
static void (*running)(void **);
static void **running_arguments;

void __syncthreads(void) {
  if (!_setjmp(fibers[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void fiber(void) {
  for (;;) {
    running(running_arguments);
    fibers[threadIdx.x].finished = true;
    __syncthreads();
  }
}

/* Until its next barrier or its end. */
static void resume(unsigned thread) {
  threadIdx.x = thread;
  fibers[thread].finished = false;
  if (_setjmp(scheduler)) return;
  if (fibers[thread].made) _longjmp(fibers[thread].place, 1);
  static ucontext_t start;
  fibers[thread].made = true;
  getcontext(&start);
  start.uc_stack = (stack_t){.ss_sp = malloc(STACK), .ss_size = STACK};
  makecontext(&start, fiber, 0);
  setcontext(&start);
}

/* The order of threads alternates, so that a missing barrier shows. */
static void run_grid(unsigned blocks, unsigned threads) {
  for (blockIdx.x = blocks; blockIdx.x--;) {
    unsigned finished = 0;
    while (!finished)
      for (unsigned i = 0; i < threads; i++) {
        resume(blockIdx.x % 2 ? i : threads - 1 - i);
        finished += fibers[threadIdx.x].finished;
      }
    assert(finished == threads && "all threads must reach each barrier");
  }
}

/* The device */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int initialized, retained, objects;
static __thread int pushed;

#define IN_CONTEXT assert(retained && pushed)

/* What a library holds, for tests of leaks. */
int stand_in_objects(void) { return retained + objects + pushed; }

int cuInit(unsigned flags) {
  initialized = !flags;
  return setting("STAND_IN_GPUS", 1) ? 0 : 100;
}

int cuDriverGetVersion(int *version) { return *version = setting("STAND_IN_VERSION", 12060), 0; }
int cuGetErrorString(int error, const char **text) { return *text = "as simulated", 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, initialized ? 0 : 3; }
int cuDeviceGetName(char *name, int size, int device) { return strncpy(name, "Stand-in", size), 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  assert(attribute == 75 || attribute == 76);
  int sm = setting("STAND_IN_SM", 90);
  return *value = attribute == 75 ? sm / 10 : sm % 10, 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) { return retained++, *context = &lock, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return retained-- ? 0 : 201; }
int cuCtxPushCurrent_v2(void *context) { return context == &lock ? pushed++, 0 : 201; }
int cuCtxPopCurrent_v2(void **context) { return pushed-- ? 0 : 201; }

/* Modules */

int cuModuleLoadData(void **module, const char *image) {
  IN_CONTEXT;
  bool cubin = !memcmp(image, "\177ELF", 4);
  int sm = setting("STAND_IN_SM", 90);
  /* The low byte of a CUDA 12 cubin's e_flags is its architecture. */
  if (cubin && (image[48] / 10 != sm / 10 || image[48] > sm)) return 209;
  if (!cubin && setting("STAND_IN_VERSION", 12060) < 12060) return 222;
  uint64_t size = strlen(image), hash = 0;
  if (cubin) memcpy(&size, image + 40, 8); /* e_shoff: all sections lie before their table */
  for (uint64_t i = 0; i < size; i++) hash = (hash << 8 | (uint8_t)image[i]) % 0xFFFFFFFFFFFFC5;
  char path[4096];
  snprintf(path, sizeof path, "%s/%llu.so", getenv("STAND_IN_KERNELS"), (unsigned long long)hash);
  /* The kernels take their indices and barriers from this library. */
  dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL);
  if (!(*module = dlopen(path, RTLD_NOW))) return fprintf(stderr, "%s\n", dlerror()), 200;
  return objects++, 0;
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
  char entry[256];
  snprintf(entry, sizeof entry, "%s_entry", name);
  return (*function = dlsym(module, entry)) ? 0 : 500;
}

int cuModuleUnload(void *module) {
  IN_CONTEXT;
  return objects--, dlclose(module);
}

/* Memory */

static struct buffer {
  char *mapping, *data;
  size_t mapped, bytes;
} buffers[MOST_BUFFERS];

static void protect_all(int access) {
  for (int i = 0; i < MOST_BUFFERS; i++)
    if (buffers[i].data) mprotect(buffers[i].mapping, buffers[i].mapped, access);
}

static struct buffer *buffer_with(const char *data, size_t bytes) {
  for (struct buffer *b = buffers; b < buffers + MOST_BUFFERS; b++)
    if (b->data <= data && data + bytes <= b->data + b->bytes) return b;
  return NULL;
}

int cuMemAlloc_v2(char **address, size_t bytes) {
  IN_CONTEXT;
  static long allocations;
  if (!bytes) return 1;
  if (++allocations == setting("STAND_IN_FAILING_ALLOCATION", 0)) return 2;
  size_t aligned = bytes + -bytes % 256, mapped = aligned + -aligned % PAGE;
  char *mapping = mmap(NULL, mapped + PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memset(mapping, 0xA5, mapped);
  mprotect(mapping, mapped + PAGE, PROT_NONE);
  *address = mapping + mapped - aligned;
  pthread_mutex_lock(&lock);
  *buffer_with(NULL, 0) = (struct buffer){mapping, *address, mapped, bytes};
  pthread_mutex_unlock(&lock);
  return objects++, 0;
}

int cuMemFree_v2(char *address) {
  IN_CONTEXT;
  pthread_mutex_lock(&lock);
  struct buffer *buffer = buffer_with(address, 1);
  assert(buffer && buffer->data == address);
  munmap(buffer->mapping, buffer->mapped + PAGE);
  *buffer = (struct buffer){0};
  pthread_mutex_unlock(&lock);
  return objects--, 0;
}

int cuMemHostAlloc(void **data, size_t bytes, unsigned flags) {
  IN_CONTEXT;
  return *data = malloc(bytes), objects++, 0;
}

int cuMemFreeHost(void *data) { return free(data), objects--, 0; }

/* Streams and graphs: lists of work */

typedef struct {
  void (*kernel)(void **);
  unsigned blocks, threads;
  void *arguments[MOST_ARGUMENTS]; /* of a copy: its destination and source */
  size_t bytes;
} work;

typedef struct list {
  work *items;
  int count;
  struct list *captured;
} list;

static list *new_list(void) { return objects++, calloc(1, sizeof(list)); }

static int free_list(list *self) {
  IN_CONTEXT;
  return free(self->items), free(self), objects--, 0;
}

static int append(list *self, const work *items, int count) {
  IN_CONTEXT;
  if (self->captured) self = self->captured;
  self->items = realloc(self->items, (self->count + count + 1) * sizeof(work));
  memcpy(self->items + self->count, items, count * sizeof(work));
  return self->count += count, 0;
}

static int copy(char *to, bool to_device, char *from, bool from_device, size_t bytes, list *stream) {
  if (!bytes || !buffer_with(to, bytes) == to_device || !buffer_with(from, bytes) == from_device)
    return 1;
  return append(stream, &(work){.arguments = {to, from}, .bytes = bytes}, 1);
}

int cuMemcpyHtoDAsync_v2(char *to, char *from, size_t bytes, list *stream) {
  return copy(to, true, from, false, bytes, stream);
}

int cuMemcpyDtoHAsync_v2(char *to, char *from, size_t bytes, list *stream) {
  return copy(to, false, from, true, bytes, stream);
}

int cuMemcpyDtoDAsync_v2(char *to, char *from, size_t bytes, list *stream) {
  return copy(to, true, from, true, bytes, stream);
}

typedef struct {
  void (*entry)(void **);
  int parameters, threads;
} function;

int cuLaunchKernel(const function *kernel, unsigned blocks, unsigned grid_y, unsigned grid_z,
                   unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   list *stream, void **arguments, void **extra) {
  if (!blocks || grid_y * grid_z * block_y * block_z != 1 || shared_bytes || extra) return 1;
  if (threads != kernel->threads || threads > MOST_THREADS || kernel->parameters > MOST_ARGUMENTS)
    return 1;
  work launch = {kernel->entry, blocks, threads};
  for (int i = 0; i < kernel->parameters; i++) launch.arguments[i] = *(void **)arguments[i];
  return append(stream, &launch, 1);
}

int cuStreamCreate(list **stream, unsigned flags) {
  IN_CONTEXT;
  return *stream = new_list(), 0;
}

int cuStreamDestroy_v2(list *stream) { return free_list(stream); }

int cuStreamSynchronize(list *stream) {
  IN_CONTEXT;
  if (stream->captured) return 900;
  pthread_mutex_lock(&lock);
  protect_all(PROT_READ | PROT_WRITE);
  for (work *item = stream->items; stream->count; stream->count--, item++) {
    running = item->kernel, running_arguments = item->arguments;
    if (running)
      run_grid(item->blocks, item->threads);
    else
      memcpy(item->arguments[0], item->arguments[1], item->bytes);
  }
  protect_all(PROT_NONE);
  pthread_mutex_unlock(&lock);
  return 0;
}

int cuStreamBeginCapture_v2(list *stream, int mode) { return stream->captured = new_list(), 0; }

int cuStreamEndCapture(list *stream, list **graph) {
  return *graph = stream->captured, stream->captured = NULL, 0;
}

int cuGraphInstantiateWithFlags(list **instance, list *graph, unsigned long long flags) {
  return append(*instance = new_list(), graph->items, graph->count);
}

int cuGraphLaunch(list *graph, list *stream) { return append(stream, graph->items, graph->count); }
int cuGraphDestroy(list *graph) { return free_list(graph); }
int cuGraphExecDestroy(list *graph) { return free_list(graph); }
