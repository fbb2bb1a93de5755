/* Works until its input ends, in the way that $KIND names, then exits with $STATUS. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hpctune.h"

#define WORK(name) \
  __attribute__((noipa)) void name(void) { for (volatile long n = 0; n < 15000000; n++); }
WORK(usual_step) WORK(other_step) WORK(MPI_Wait)

__attribute__((noipa)) void solve(const char *kind) {
  for (struct pollfd input = {0, POLLIN, 0}; poll(&input, 1, 0) < 1;) {
    strcmp(kind, "other") ? usual_step() : other_step();
    if (!strcmp(kind, "marked")) hpctune_progress(1);
    for (int wait = 0; wait < 5 && !strcmp(kind, "waiting"); wait++) MPI_Wait();
  }
}

int main(void) {
  puts("started");
  fflush(stdout);
  solve(getenv("KIND") ?: "usual");
  return atoi(getenv("STATUS") ?: "0");
}
