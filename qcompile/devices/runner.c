/* Loads and calls libraries on a device, for runner.py.
 *
 * Requests come on the standard input, as 64-bit little-endian numbers followed by data:
 *
 *   LOAD threads bytes, the library
 *   CALL variant nanoseconds fewest wanted inputs buffers extents, each buffer's size and rank,
 *        the extents, the inputs
 *   RESOLVE variant extents, the extents
 *   MEASURE peak bytes
 *   RESET
 *   CORES
 *
 * An answer is a qcompile_status, a length and that many bytes, which hold:
 *
 *   after an error   its text
 *   for LOAD         the thread count, the nanoseconds of loading and the level's name
 *   for CALL         what was `wanted`: the extents and the outputs at their true sizes, each
 *                    call's nanoseconds, or the number of calls and each step's nanoseconds
 *   for RESOLVE      the extents
 *   for MEASURE      the peak, as a double
 *   for CORES        lines of "core file content", from sysfs, for the cores that may be used
 *
 * The extents are those of `qc_resolve`. A variant whose sizes are fixed has none.
 *
 * While a request is being worked on, empty answers with the status HEARTBEAT show that the device is
 * alive. The runner ends when its input is closed, even in the middle of a call.
 */
#include <dlfcn.h>
#include <err.h>
#include <limits.h>
#include <os/os.h>
#include <poll.h>
#include <pthread.h>
#include <runtime.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LOAD = 1, CALL = 2, MEASURE = 3, RESOLVE = 4, RESET = 5, CORES = 6 };
enum { CALL_TIMES, OUTPUTS, STEP_TIMES };

#define HEARTBEAT UINT64_MAX
enum { HEARTBEAT_MILLISECONDS = 500, MOST_FILLED = 1 << 20 };

static bool working; /* From a request's start to its answer's. The lock of stdout guards it. */
static qc_mutex file_exists = QC_MUTEX_INITIALIZER;
static void *library;
static const qc_interface *interface;
static qc_context *context;

static void receive(void *data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) exit(0);
}

static uint64_t receive_number(void) {
  uint64_t number;
  receive(&number, sizeof number);
  return number;
}

static void send_number(uint64_t number) { fwrite(&number, sizeof number, 1, stdout); }

static void set_working(bool value) {
  flockfile(stdout);
  working = value;
  funlockfile(stdout);
}

static void begin_answer(qcompile_status status, uint64_t bytes) {
  set_working(false);
  send_number(status);
  send_number(bytes);
}

static void refuse(qcompile_status status, const char *text) {
  begin_answer(status, strlen(text));
  fputs(text, stdout);
}

static void *allocated(void *memory) {
  if (!memory) errx(1, "out of memory");
  return memory;
}

#ifndef HAS_OWN_BUFFERS /* tests put theirs against inaccessible pages */
static void *new_buffer(size_t bytes) {
  return allocated(aligned_alloc(QC_CACHE_LINE, (bytes / QC_CACHE_LINE + 1) * QC_CACHE_LINE));
}

static void free_buffer(void *buffer, size_t bytes) { free(buffer); }
#endif

/* Blocks these signals in the calling thread. Returns the signals that were blocked before. */
static sigset_t block_termination(void) {
  sigset_t signals, before;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT), sigaddset(&signals, SIGTERM), sigaddset(&signals, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  return before;
}

/* dlopen needs a file, so the library passes through a temporary one. Until that is removed,
 * neither a signal nor a hangup ends the runner. */
static void *open_library(const void *code, size_t bytes) {
  sigset_t before = block_termination();
  qc_lock(&file_exists);
  const char *folder = getenv("TMPDIR");
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/qcompile-XXXXXX", folder && *folder ? folder : "/tmp");
  FILE *file = fdopen(mkstemp(path), "w");
  bool written = file && fwrite(code, 1, bytes, file) == bytes && !fclose(file);
  void *handle = written ? dlopen(path, RTLD_NOW) : NULL;
  if (!written) warn("cannot write %s", path);
  unlink(path);
  qc_unlock(&file_exists);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (!written) exit(1);
  return handle;
}

static void load(void) {
  int threads = (int)receive_number();
  size_t bytes = receive_number();
  void *code = new_buffer(bytes);
  receive(code, bytes);
  if (context) interface->close(context);
  if (library) dlclose(library);
  context = NULL;
  library = open_library(code, bytes);
  free_buffer(code, bytes);
  interface = library ? dlsym(library, "qcompile_interface") : NULL;
  if (!interface) return refuse(QCOMPILE_UNSUPPORTED, dlerror());

  qcompile_error error;
  uint64_t start = qc_now();
  qcompile_status status = interface->open(threads, &context, &error);
  uint64_t elapsed = qc_now() - start;
  if (status) return refuse(status, error.text);
  const char *level = interface->level_name(context);
  begin_answer(QCOMPILE_OK, 2 * sizeof(uint64_t) + strlen(level));
  send_number(interface->thread_count(context));
  send_number(elapsed);
  fputs(level, stdout);
}

static void call(void) {
  int variant = (int)receive_number();
  uint64_t duration = receive_number(), fewest = receive_number();
  int wanted = (int)receive_number();
  size_t inputs = receive_number(), count = receive_number(), extent_count = receive_number();
  int64_t bounds[extent_count + 1], extents[extent_count + 1];
  size_t sizes[count + 1], ranks[count + 1];
  void *buffers[count + 1];
  for (size_t i = 0; i < count; i++) {
    buffers[i] = new_buffer(sizes[i] = receive_number());
    ranks[i] = receive_number();
  }
  receive(bounds, extent_count * sizeof *bounds);
  for (size_t i = 0; i < inputs; i++) receive(buffers[i], sizes[i]);
  /* Otherwise a kernel that skips a result could pass with what the previous call left there.
   * Where values decide a size, most of the room may never be used, so it is left untouched. */
  for (size_t i = inputs; i < count; i++)
    memset(buffers[i], 0xa5, extent_count && sizes[i] > MOST_FILLED ? MOST_FILLED : sizes[i]);

  qcompile_error error;
  qcompile_status status = QCOMPILE_OK;
  int64_t *times = NULL, deadline = qc_now() + duration;
  size_t calls = 0, room = 0;
  size_t width = wanted == STEP_TIMES ? interface->step_count(context, variant) : 1;
  while (!status && (calls < fewest || qc_now() < deadline)) {
    if (calls == room)
      times = allocated(realloc(times, ((room = 2 * room + 64) * width + 1) * sizeof *times));
    int64_t *row = times + width * calls++, start = qc_now();
    if (extent_count) {
      memcpy(extents, bounds, extent_count * sizeof *bounds);
      int64_t *steps = wanted == STEP_TIMES ? row : NULL;
      status = interface->call_sized(context, variant, buffers, extents, steps, &error);
      if (!steps) *row = qc_now() - start;
    } else if (wanted == STEP_TIMES) {
      status = interface->time_steps(context, variant, buffers, row, &error);
    } else {
      status = interface->call(context, variant, buffers, &error);
      *row = qc_now() - start;
    }
  }

  if (status) {
    refuse(status, error.text);
  } else if (wanted == OUTPUTS) {
    size_t output_bytes = 0;
    for (size_t i = 0, axis = 0; i < count; i++) {
      for (size_t end = extent_count ? axis + ranks[i] : 0; axis < end; axis++)
        if (i >= inputs && sizes[i]) sizes[i] = sizes[i] / bounds[axis] * extents[axis];
      if (i >= inputs) output_bytes += sizes[i];
    }
    begin_answer(status, extent_count * sizeof *extents + output_bytes);
    fwrite(extents, sizeof *extents, extent_count, stdout);
    for (size_t i = inputs; i < count; i++) fwrite(buffers[i], 1, sizes[i], stdout);
  } else {
    begin_answer(status, (calls * width + (wanted == STEP_TIMES)) * sizeof *times);
    if (wanted == STEP_TIMES) send_number(calls);
    fwrite(times, sizeof *times, calls * width, stdout);
  }
  free(times);
  for (size_t i = 0; i < count; i++) free_buffer(buffers[i], sizes[i]);
}

static void resolve(void) {
  int variant = (int)receive_number();
  int64_t extents[receive_number()];
  receive(extents, sizeof extents);
  qcompile_error error;
  qcompile_status status = interface->resolve(context, variant, extents, &error);
  if (status) return refuse(status, error.text);
  begin_answer(status, sizeof extents);
  fwrite(extents, sizeof extents, 1, stdout);
}

static void measure(void) {
  enum qc_peak peak = receive_number();
  double rate = interface->measure(context, peak, receive_number());
  begin_answer(QCOMPILE_OK, sizeof rate);
  fwrite(&rate, sizeof rate, 1, stdout);
}

typedef struct {
  char *text;
  size_t bytes;
} listing;

/* Adds a line for one of a core's files, unless it is missing or empty. */
static void list_file(listing *lines, int core, const char *name) {
  char path[128], content[256];
  snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/%s", core, name);
  FILE *file = fopen(path, "r");
  if (file && fgets(content, sizeof content, file)) {
    size_t room = sizeof path + sizeof content;
    lines->text = allocated(realloc(lines->text, lines->bytes + room));
    lines->bytes += snprintf(lines->text + lines->bytes, room, "%d %s %s\n", core, name, content);
  }
  if (file) fclose(file);
}

static void describe_cores(void) {
  static const char *const of_cache[] = {"level", "type", "size", "shared_cpu_list"};
  enum { MOST_CACHES = 6 };
  cpu_set_t mask[8];
  listing lines = {allocated(malloc(1)), 0};
  int cores = sched_getaffinity(0, sizeof mask, mask) ? 0 : 8 * sizeof mask;
  for (int core = 0; core < cores; core++) {
    if (!CPU_ISSET_S(core, sizeof mask, mask)) continue;
    list_file(&lines, core, "cpu_capacity");
    list_file(&lines, core, "cpufreq/cpuinfo_max_freq");
    for (int index = 0; index < MOST_CACHES; index++) {
      for (size_t n = 0; n < sizeof of_cache / sizeof *of_cache; n++) {
        char name[64];
        snprintf(name, sizeof name, "cache/index%d/%s", index, of_cache[n]);
        list_file(&lines, core, name);
      }
    }
  }
  begin_answer(QCOMPILE_OK, lines.bytes);
  fwrite(lines.text, 1, lines.bytes, stdout);
  free(lines.text);
}

static void send_heartbeat(void) {
  /* If the main thread has the lock, it is answering, and may be blocked until a hangup. */
  if (ftrylockfile(stdout)) return;
  if (working) {
    send_number(HEARTBEAT);
    send_number(0);
    fflush(stdout);
  }
  funlockfile(stdout);
}

static void *watch_connection(void *unused) {
  block_termination();
  signal(SIGPIPE, SIG_IGN); /* a heartbeat may meet a closed connection */
  struct pollfd input = {STDIN_FILENO, POLLRDHUP, 0};
  while (poll(&input, 1, HEARTBEAT_MILLISECONDS) < 1) send_heartbeat();
  qc_lock(&file_exists);
  _exit(0);
}

/* musl never unloads a library, so a tuner's candidates would fill a small board's memory. There
 * each library gets a process of its own, which ends with this status when the next one comes. */
#if defined(__GLIBC__) || defined(__ANDROID__)
static void fork_for_each_library(void) {}
static void end_process_of_library(void) {}
#else
#include <sys/wait.h>

enum { NEXT_LIBRARY = 75 };

/* Returns in each child. The parent ends as its last child did. */
static void fork_for_each_library(void) {
  setvbuf(stdin, NULL, _IONBF, 0); /* a child must not take the next one's input with it */
  fflush(stdout);
  for (pid_t child; (child = fork()); working = true) {
    int status;
    if (child < 0 || waitpid(child, &status, 0) < 0) err(1, "cannot start a process");
    if (WIFSIGNALED(status)) raise(WTERMSIG(status));
    if (!WIFEXITED(status)) exit(1);
    if (WEXITSTATUS(status) != NEXT_LIBRARY) exit(WEXITSTATUS(status));
  }
}

static void end_process_of_library(void) {
  flockfile(stdout); /* so that no heartbeat is cut short */
  if (library) _exit(NEXT_LIBRARY);
  funlockfile(stdout);
}
#endif

int main(void) {
  fputs("qcompile runner\n", stdout);
  fork_for_each_library();
  pthread_t watcher;
  pthread_create(&watcher, NULL, watch_connection, NULL);
  if (working) load(); /* the process before has read the start of this request */
  while (!fflush(stdout)) {
    uint64_t request = receive_number();
    set_working(true);
    switch (request) {
      case LOAD: end_process_of_library(), load(); break;
      case CALL: call(); break;
      case RESOLVE: resolve(); break;
      case MEASURE: measure(); break;
      case RESET: interface->clear_state(context), begin_answer(QCOMPILE_OK, 0); break;
      case CORES: describe_cores(); break;
      default: errx(1, "unknown request");
    }
  }
}
