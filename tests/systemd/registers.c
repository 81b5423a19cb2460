/* Preloaded into User-Mode Linux 6.1, which has room for a process's registers only as far as AVX-512. On a processor with
   more, such as AMX, the host refuses so short a set, and the guest dies. This fills in the rest as the process has it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <linux/ptrace.h>
#include <string.h>
#include <sys/uio.h>

static long (*real)(int, int, void *, void *);

__attribute__((constructor)) static void find_real(void) { real = dlsym(RTLD_NEXT, "ptrace"); }

long ptrace(int request, int pid, void *set, void *data) {
  /* The kernel's stacks are too small for it. */
  static char all[1 << 16];
  struct iovec *given = data, whole = {all, sizeof all};
  if (request != PTRACE_SETREGSET || set != (void *)NT_X86_XSTATE) return real(request, pid, set, data);
  if (real(PTRACE_GETREGSET, pid, set, &whole)) return -1;
  memcpy(all, given->iov_base, given->iov_len);
  return real(request, pid, set, &whole);
}
