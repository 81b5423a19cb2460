/* Moves the time of day by the seconds in the file CLOCK_OFFSET names, for a process that has this preloaded.
   libfaketime leaves shared memory behind each process that is killed. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static volatile int64_t *offset;

__attribute__((constructor)) static void map_offset(void) {
  int file = open(getenv("CLOCK_OFFSET"), O_RDONLY);
  offset = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, file, 0);
  close(file);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
  int outcome = syscall(SYS_clock_gettime, clock, time);
  if (clock == CLOCK_REALTIME && offset) time->tv_sec += *offset;
  return outcome;
}

/* SQLite dates Chroma's rows by this one. */
int gettimeofday(struct timeval *time, void *zone) {
  int outcome = syscall(SYS_gettimeofday, time, zone);
  if (offset) time->tv_sec += *offset;
  return outcome;
}
