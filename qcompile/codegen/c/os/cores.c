/* Which cores this process may run on, and how many it may keep busy. */
#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "os/os.h"

/* Reads up to two numbers, and leaves alone those that the file lacks. */
static void read_numbers(const char *mount, const char *group, const char *name, long long *first,
                         long long *second) {
  char path[PATH_MAX];
  int length = snprintf(path, sizeof path, QC_ROOT "/sys/fs/cgroup%s%s/%s", mount, group, name);
  FILE *file = length < (int)sizeof path ? fopen(path, "re") : NULL;
  if (!file) return;
  if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1) *second = 0;
  fclose(file);
}

/* Lowers `cores` to the quota of `group` and of each group above it. A container may see its own
 * group as the root, under whatever name. */
static int within_quota(int cores, char *group, bool version_1) {
  for (;;) {
    long long quota = 0, period = 0;
    if (version_1) {
      read_numbers("/cpu", group, "cpu.cfs_quota_us", &quota, NULL);
      read_numbers("/cpu", group, "cpu.cfs_period_us", &period, NULL);
    } else {
      read_numbers("", group, "cpu.max", &quota, &period);
    }
    /* Rounded down: a thread too many gets the whole process throttled. */
    if (quota > 0 && period > 0 && quota / period < cores) cores = (int)(quota / period);
    char *slash = strrchr(group, '/');
    if (!slash) return cores;
    *slash = 0;
  }
}

int qc_cores_within_quota(int cores) {
  FILE *groups = fopen(QC_ROOT "/proc/self/cgroup", "re");
  char line[PATH_MAX];
  while (groups && fgets(line, sizeof line, groups)) { /* number:controllers:group */
    char *rest = line;
    strsep(&rest, ":");
    char *controllers = strsep(&rest, ":"), *group = strsep(&rest, "\n");
    if (!group) continue;
    if (!*controllers) cores = within_quota(cores, group, false);
    for (char *name; (name = strsep(&controllers, ","));)
      if (!strcmp(name, "cpu")) cores = within_quota(cores, group, true);
  }
  if (groups) fclose(groups);
  return cores < 1 ? 1 : cores;
}

/* When OpenMP is told to bind its threads, it pins the main thread to the first of its "places",
 * and threads that start later inherit that. Importing PyTorch is enough. The process's own mask,
 * as taskset or a container set it, then survives only as the list of those places. */

static bool openmp_may_bind(void) {
  return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
         getenv("KMP_AFFINITY");
}

/* Takes all the places of an OpenMP library, if the mask is exactly its first. */
static void widen_to_places(qc_cores *cores, int (*place_count)(void), int (*place_size)(int),
                            void (*list_place)(int, int *)) {
  if (!place_count || !place_size || !list_place) return;
  const size_t bytes = sizeof cores->mask;
  qc_cores places = {0};
  for (int place = 0, count = place_count(); place < count; place++) {
    int size = place_size(place), members[size + 1];
    list_place(place, members);
    for (int i = 0; i < size; i++) CPU_SET_S(members[i], bytes, places.mask);
    if (place == 0 && !CPU_EQUAL_S(bytes, places.mask, cores->mask)) return;
  }
  places.count = CPU_COUNT_S(bytes, places.mask);
  CPU_XOR_S(bytes, places.others, places.mask, cores->mask);
  places.other_count = places.count - cores->count;
  if (places.other_count > 0) *cores = places;
}

#ifdef QC_ARCHIVE

/* A static program cannot use dlopen, and its linker finds the OpenMP that it has, if any. */
__attribute__((weak, visibility("default"))) int omp_get_num_places(void);
__attribute__((weak, visibility("default"))) int omp_get_place_num_procs(int);
__attribute__((weak, visibility("default"))) void omp_get_place_proc_ids(int, int *);

static void ask_openmp(qc_cores *cores) {
  widen_to_places(cores, omp_get_num_places, omp_get_place_num_procs, omp_get_place_proc_ids);
}

#else

typedef struct {
  int skipped; /* how many OpenMP libraries to pass over */
  char path[PATH_MAX];
} qc_openmp_search;

/* A Python package may bring a copy of its own, with a name such as libgomp-a34b3233.so.1. */
static int find_openmp(struct dl_phdr_info *object, size_t size, void *argument) {
  qc_openmp_search *search = argument;
  const char *path = object->dlpi_name, *name = strrchr(path, '/');
  (void)size;
  if (!name || !(strstr(name, "/libgomp") || strstr(name, "/libomp") || strstr(name, "/libiomp")))
    return 0;
  return !search->skipped-- && snprintf(search->path, sizeof search->path, "%s", path) > 0;
}

static void ask_openmp(qc_cores *cores) {
  for (int index = 0; !cores->other_count; index++) {
    /* One at a time, since dlopen may deadlock if it is called from the search's callback. */
    qc_openmp_search search = {.skipped = index};
    if (!dl_iterate_phdr(find_openmp, &search)) return;
    void *openmp = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
    if (!openmp) continue;
    widen_to_places(cores, dlsym(openmp, "omp_get_num_places"),
                    dlsym(openmp, "omp_get_place_num_procs"),
                    dlsym(openmp, "omp_get_place_proc_ids"));
    dlclose(openmp);
  }
}

#endif

void qc_find_cores(qc_cores *cores) {
  *cores = (qc_cores){.count = 1};
  if (sched_getaffinity(0, sizeof cores->mask, cores->mask)) return;
  cores->count = CPU_COUNT_S(sizeof cores->mask, cores->mask);
  if (!openmp_may_bind()) return;
  const qc_cores own = *cores;
  ask_openmp(cores);
  /* LLVM's and Intel's OpenMP pin the thread that first asks them anything. */
  sched_setaffinity(0, sizeof own.mask, own.mask);
}
