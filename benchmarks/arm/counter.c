/* A plugin for QEMU 7.2 that counts how often each block of AArch64 code runs, on one thread.
 *
 * The guest signals with getpgid of numbers that no process has; see guest.py. For each call, the
 * file $COUNTS gets lines of "ADDRESS COUNT CODE", in runs that each end with "step N", and then
 * "end". N is the library's step in which the run's blocks ran, or -1. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SYS_CLOCK_GETTIME = 113, SYS_GETPGID = 155 };
enum { BEGIN = 0x7a7a01, END, LOADED, WATCH };

/* Debian does not ship qemu-plugin.h. */
int qemu_plugin_version = 1;
size_t qemu_plugin_tb_n_insns(const void *tb);
uint64_t qemu_plugin_tb_vaddr(const void *tb);
void *qemu_plugin_tb_get_insn(const void *tb, size_t index);
const void *qemu_plugin_insn_data(const void *instruction);
void *qemu_plugin_insn_haddr(const void *instruction);
void qemu_plugin_register_vcpu_tb_exec_inline(void *tb, int add, void *counter, uint64_t amount);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*callback)(uint64_t, void *));
void qemu_plugin_register_vcpu_syscall_cb(
    uint64_t id, void (*callback)(uint64_t, unsigned, int64_t, uint64_t, uint64_t, uint64_t));

typedef struct block {
  struct block *older;
  uint64_t address, count;
  size_t bytes;
  uint8_t code[];
} block;

static block *newest, *newest_at_load;
static uintptr_t guest_base; /* what turns the guest's addresses into ours */
static FILE *counts;

/* The guest's array of the steps' times while it profiles, and its values at the last clock read. */
static const int64_t *times;
static int64_t *earlier_times;
static int step_count;

static void on_translation(uint64_t id, void *tb) {
  size_t length = qemu_plugin_tb_n_insns(tb);
  block *added = calloc(1, sizeof *added + 4 * length);
  *added = (block){newest, qemu_plugin_tb_vaddr(tb), 0, 4 * length};
  for (size_t i = 0; i < length; i++)
    memcpy(added->code + 4 * i, qemu_plugin_insn_data(qemu_plugin_tb_get_insn(tb, i)), 4);
  guest_base = (uintptr_t)qemu_plugin_insn_haddr(qemu_plugin_tb_get_insn(tb, 0)) - added->address;
  qemu_plugin_register_vcpu_tb_exec_inline(tb, 0, &added->count, 1);
  newest = added;
}

/* Writes and clears the counts of the blocks that are newer than `last`. */
static void write_run(const block *last) {
  for (block *each = newest; each != last; each = each->older) {
    if (!each->count) continue;
    fprintf(counts, "%" PRIu64 " %" PRIu64 " ", each->address, each->count);
    for (size_t i = 0; i < each->bytes; i++) {
      putc_unlocked("0123456789abcdef"[each->code[i] >> 4], counts);
      putc_unlocked("0123456789abcdef"[each->code[i] & 15], counts);
    }
    putc_unlocked('\n', counts);
    each->count = 0;
  }
}

/* Ends the run that was written at the last clock read. Its step is the one whose time the runtime
 * then raised, or else the one in progress, whose time is negative. */
static void end_run(void) {
  int raised = -1, in_progress = -1;
  for (int i = 0; i < step_count; i++) {
    if (times[i] > earlier_times[i]) raised = i;
    if (earlier_times[i] < 0) in_progress = i;
    earlier_times[i] = times[i];
  }
  fprintf(counts, "step %d\n", raised < 0 ? in_progress : raised);
}

static void on_system_call(uint64_t id, unsigned cpu, int64_t number, uint64_t signal,
                           uint64_t address, uint64_t length) {
  if (number == SYS_CLOCK_GETTIME && step_count) {
    end_run();
    write_run(newest_at_load); /* the older blocks are Python's, and too many to visit each time */
  }
  if (number != SYS_GETPGID) return;
  switch (signal) {
    case LOADED:
      newest_at_load = newest;
      break;
    case WATCH:
      times = (const int64_t *)(guest_base + address);
      free(earlier_times);
      earlier_times = calloc(step_count = length, sizeof *times);
      break;
    case BEGIN:
      for (block *each = newest; each; each = each->older) each->count = 0;
      break;
    case END:
      end_run();
      write_run(NULL);
      fputs("step -1\nend\n", counts);
      fflush(counts);
      step_count = 0;
  }
}

int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  qemu_plugin_register_vcpu_syscall_cb(id, on_system_call);
  return !(counts = fopen(getenv("COUNTS"), "w"));
}
