/* The part of bionic's interface that qcompile uses, as of API level 23. Zig has no headers for
 * Android, so link/android.py makes each standard header include this one. The headers of the
 * compiler and of the Linux kernel are Zig's own. */
#ifndef QC_BIONIC_H
#define QC_BIONIC_H

#include <asm/unistd.h>
#include <limits.h>
#include <linux/auxvec.h>
#include <linux/limits.h>
#include <linux/mman.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

/* Types. In a 32-bit process, times, file offsets and sets of signals or cores have 32 bits. */

typedef struct __sFILE FILE;
typedef long time_t;
typedef long off_t;
typedef int pid_t;
typedef long pthread_t;
typedef unsigned long sigset_t;

struct timespec {
  time_t tv_sec;
  long tv_nsec;
};

struct pollfd {
  int fd;
  short events, revents;
};

/* Only the loader makes one, so the fields after these are left out. */
struct dl_phdr_info {
  uintptr_t dlpi_addr;
  const char *dlpi_name;
};

#ifdef __LP64__
typedef struct { int32_t opaque[10]; } pthread_mutex_t;
typedef struct { long opaque[7]; } pthread_attr_t;
typedef struct { unsigned long bits[16]; } cpu_set_t;
#define RTLD_NOW 2
#define PRId64 "ld"
#define SCNxPTR "lx"
#else
typedef struct { int32_t opaque[1]; } pthread_mutex_t;
typedef struct { long opaque[6]; } pthread_attr_t;
typedef struct { unsigned long bits[1]; } cpu_set_t;
#define RTLD_NOW 0
#define PRId64 "lld"
#define SCNxPTR "x"
#endif

/* Constants */

#define CLOCK_MONOTONIC 1
#define MAP_FAILED ((void *)-1)
#define POLLRDHUP 0x2000
#define PTHREAD_MUTEX_INITIALIZER {{0}}
#define RTLD_LAZY 1
#define RTLD_NOLOAD 4
#define SIGHUP 1
#define SIGINT 2
#define SIGPIPE 13
#define SIGTERM 15
#define SIG_BLOCK 0
#define SIG_IGN ((void (*)(int))1)
#define SIG_SETMASK 2
#define STDIN_FILENO 0
#define SYS_futex __NR_futex
#define _SC_PAGESIZE 39

/* Symbols, each marked with the library that has it. The stubs to link with are made of these. */

#define LIBC extern __attribute__((visibility("default")))
#define LIBDL LIBC
#define LIBM LIBC

LIBC FILE *stdin;
LIBC FILE *stdout;

LIBC void __cxa_finalize(void *);
LIBC int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *);
LIBC int __sched_cpucount(size_t, const cpu_set_t *);
LIBC _Noreturn void __libc_init(void *, void (*)(void), int (*)(int, char **, char **), void *);
LIBC _Noreturn void _exit(int);
LIBC void *calloc(size_t, size_t);
LIBC int clock_gettime(int, struct timespec *);
LIBC _Noreturn void errx(int, const char *, ...);
LIBC _Noreturn void exit(int);
LIBC int fclose(FILE *);
LIBC FILE *fdopen(int, const char *);
LIBC int fflush(FILE *);
LIBC char *fgets(char *, int, FILE *);
LIBC void flockfile(FILE *);
LIBC FILE *fopen(const char *, const char *);
LIBC int fputs(const char *, FILE *);
LIBC size_t fread(void *, size_t, size_t, FILE *);
LIBC void free(void *);
LIBC int fscanf(FILE *, const char *, ...);
LIBC int ftrylockfile(FILE *);
LIBC void funlockfile(FILE *);
LIBC size_t fwrite(const void *, size_t, size_t, FILE *);
LIBC unsigned long getauxval(unsigned long);
LIBC char *getenv(const char *);
LIBC int madvise(void *, size_t, int);
LIBC void *malloc(size_t);
LIBC void *memalign(size_t, size_t);
LIBC void *memchr(const void *, int, size_t);
LIBC int memcmp(const void *, const void *, size_t);
LIBC void *memcpy(void *, const void *, size_t);
LIBC void *memmove(void *, const void *, size_t);
LIBC void *memset(void *, int, size_t);
LIBC int mkstemp(char *);
LIBC void *mmap(void *, size_t, int, int, int, off_t);
LIBC int munmap(void *, size_t);
LIBC int poll(struct pollfd *, unsigned, int);
LIBC int pthread_attr_destroy(pthread_attr_t *);
LIBC int pthread_attr_getstacksize(const pthread_attr_t *, size_t *);
LIBC int pthread_attr_init(pthread_attr_t *);
LIBC int pthread_attr_setstacksize(pthread_attr_t *, size_t);
LIBC int pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
LIBC pid_t pthread_gettid_np(pthread_t);
LIBC int pthread_join(pthread_t, void **);
LIBC int pthread_mutex_destroy(pthread_mutex_t *);
LIBC int pthread_mutex_init(pthread_mutex_t *, const long *);
LIBC int pthread_mutex_lock(pthread_mutex_t *);
LIBC int pthread_mutex_unlock(pthread_mutex_t *);
LIBC int pthread_setname_np(pthread_t, const char *);
LIBC int pthread_sigmask(int, const sigset_t *, sigset_t *);
LIBC void *realloc(void *, size_t);
LIBC int sched_getaffinity(pid_t, size_t, cpu_set_t *);
LIBC int sched_setaffinity(pid_t, size_t, const cpu_set_t *);
LIBC int sched_yield(void);
LIBC int sigaddset(sigset_t *, int);
LIBC int sigemptyset(sigset_t *);
LIBC int sigfillset(sigset_t *);
LIBC void (*signal(int, void (*)(int)))(int);
LIBC int snprintf(char *, size_t, const char *, ...);
LIBC int sscanf(const char *, const char *, ...);
LIBC int strcmp(const char *, const char *);
LIBC size_t strlen(const char *);
LIBC char *strrchr(const char *, int);
LIBC char *strsep(char **, const char *);
LIBC char *strstr(const char *, const char *);
LIBC long strtol(const char *, char **, int);
LIBC long syscall(long, ...);
LIBC long sysconf(int);
LIBC int unlink(const char *);
LIBC int vsnprintf(char *, size_t, const char *, va_list);
LIBC void warn(const char *, ...);

LIBDL int dl_iterate_phdr(int (*)(struct dl_phdr_info *, size_t, void *), void *);
LIBDL int dlclose(void *);
LIBDL char *dlerror(void);
LIBDL void *dlopen(const char *, int);
LIBDL void *dlsym(void *, const char *);

/* LLVM calls these from kernels, where the CPU has no such instruction. */
LIBM float ceilf(float);
LIBM float floorf(float);
LIBM float fmaf(float, float, float);
LIBM float fmaxf(float, float);
LIBM float fminf(float, float);
LIBM float fmodf(float, float);
LIBM float nearbyintf(float);
LIBM float rintf(float);
LIBM float roundf(float);
LIBM float truncf(float);
LIBM double ceil(double);
LIBM double floor(double);
LIBM double fma(double, double, double);
LIBM double fmod(double, double);
LIBM double nearbyint(double);
LIBM double rint(double);
LIBM double round(double);
LIBM double trunc(double);

/* aligned_alloc came with API level 28. */
#define aligned_alloc memalign

/* Sets of cores */

#define CPU_COUNT_S __sched_cpucount
#define CPU_EQUAL_S(bytes, a, b) (!memcmp(a, b, bytes))

static inline void CPU_SET_S(size_t core, size_t bytes, cpu_set_t *set) {
  if (core / 8 < bytes) ((unsigned char *)set)[core / 8] |= 1 << core % 8;
}

static inline int CPU_ISSET_S(size_t core, size_t bytes, const cpu_set_t *set) {
  return core / 8 < bytes && ((const unsigned char *)set)[core / 8] >> core % 8 & 1;
}

static inline void CPU_XOR_S(size_t bytes, cpu_set_t *to, const cpu_set_t *a, const cpu_set_t *b) {
  for (size_t i = 0; i < bytes; i++) ((char *)to)[i] = ((const char *)a)[i] ^ ((const char *)b)[i];
}

#endif
