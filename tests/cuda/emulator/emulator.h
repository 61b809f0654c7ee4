/* An interpreter of PTX, as the stand-in driver sees it. Only one kernel may run at a time.
 *
 * What would be undefined on a GPU ends the process, with a line that starts with "PTX trap". */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { PTX_PARAMETER_BYTES = 4096 };

typedef struct ptx_module ptx_module;
typedef struct ptx_kernel ptx_kernel;

ptx_module *ptx_parse(const char *text);
void ptx_free(ptx_module *module);
const ptx_kernel *ptx_find_kernel(const ptx_module *module, const char *name);
const char *ptx_kernel_name(const ptx_kernel *kernel);

typedef struct {
  const ptx_kernel *kernel;
  unsigned grid[3], block[3], shared_bytes;
  _Alignas(16) char parameters[PTX_PARAMETER_BYTES];
} ptx_launch;

/* Copies the arguments into the launch. False if a GPU would refuse its dimensions. */
bool ptx_prepare(ptx_launch *launch, void *const *arguments);

/* Passes over the banks of shared memory: those that the accesses need at least, and those that
 * conflicts add. */
typedef struct {
  uint64_t phases, conflicts;
} ptx_bank_counts;

ptx_bank_counts ptx_run(const ptx_launch *launch);

/* Global memory. `written` has a flag for each byte, or is null if all of them count as written. */
typedef struct {
  char *data;
  size_t bytes;
  bool *written;
} ptx_allocation;

/* The driver defines this. It returns an empty allocation if none holds the address. */
ptx_allocation ptx_allocation_at(const char *address);
