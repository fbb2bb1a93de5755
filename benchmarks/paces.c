/* paces KIND SECONDS: a program whose timing is as awkward as KIND says.
 * The virtual node goes by a function's name. Arithmetic in all of them shuts out a shared host's memory traffic. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define KEEP __attribute__((noipa))

static double steps_per_s = 1e8;

static double now_s(clockid_t clock) {
  struct timespec t;
  clock_gettime(clock, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static inline __attribute__((always_inline)) void work(double seconds) {
  unsigned long state = 1;
  for (long step = seconds * steps_per_s; step > 0; step--) {
    state ^= state << 13, state ^= state >> 7, state ^= state << 17;
    __asm__ volatile("" : "+r"(state));
  }
}

KEEP void compute_bound(double seconds) { work(seconds); }
KEEP void memory_bound(double seconds) { work(seconds); }
KEEP void step(double seconds) { work(seconds); }
KEEP void iterate(void) { work(0.01); }
KEEP void compute_bound_solver(int iterations) { while (iterations--) iterate(); }
KEEP void memory_bound_solver(int iterations) { while (iterations--) iterate(); }

KEEP void endless_loop(double start_s, double seconds) {
  for (double done; (done = (now_s(CLOCK_MONOTONIC) - start_s) / seconds) < 1;) step(0.012 * (1 + done / 3));
}

/* Up to 15% slower, drawn anew about every eight seconds, with 3% outliers. */
static double jumpy_pace(void) {
  static double level = 1;
  if (drand48() < 0.2 / 8) level = 1 + 0.15 * drand48();
  return level * (drand48() < 0.03 ? 1.1 + 0.9 * drand48() : 1);
}

int main(int argc, char **argv) {
  const char *kind = argv[1];
  double seconds = atof(argv[2]), start_s = now_s(CLOCK_MONOTONIC), before_s = now_s(CLOCK_THREAD_CPUTIME_ID);
  srand48(time(0));
  work(0.5);
  steps_per_s *= 0.5 / (now_s(CLOCK_THREAD_CPUTIME_ID) - before_s);
  if (!strcmp(kind, "drifting")) endless_loop(start_s, seconds);
  while (now_s(CLOCK_MONOTONIC) - start_s < seconds) {
    int jumps = !strcmp(kind, "jumping");
    if (!strcmp(kind, "unequal")) {
      compute_bound_solver(15 + 45 * drand48());
      memory_bound_solver(15 + 45 * drand48());
    } else {
      compute_bound(0.2 * (jumps ? jumpy_pace() : 1));
      memory_bound(0.2 * (jumps ? jumpy_pace() : 1));
    }
  }
}
