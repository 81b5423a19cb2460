/* Fails the reads of one stretch of one file, for a process that has this preloaded. The file that BAD_STRETCH names has the
   inode, the start and the end. strace can fail a call by its turn, but not by its offset. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static volatile struct { int64_t inode, start, end; } *bad;

__attribute__((constructor)) static void map_stretch(void) {
  int file = open(getenv("BAD_STRETCH"), O_RDONLY);
  bad = mmap(NULL, sizeof *bad, PROT_READ, MAP_SHARED, file, 0);
  close(file);
}

ssize_t pread64(int file, void *bytes, size_t count, off64_t at) {
  struct stat found;
  if (bad && !fstat(file, &found) && found.st_ino == bad->inode && at < bad->end) {
    if (at >= bad->start) return errno = EIO, -1;
    if (at + count > bad->start) count = bad->start - at;
  }
  return syscall(SYS_pread64, file, bytes, count, at);
}
