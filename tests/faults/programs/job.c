/* job STATUS busy|light|steady: works until its input ends or SIGTERM comes, and checks its own sums.
   The first two take turns in two regions. The last keeps pace with the clock, so tuning cannot slow it. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static volatile sig_atomic_t terminated;
static void on_term(int number) { terminated = number; }

static double seconds_of(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

static double cpu_s(void) { return seconds_of(CLOCK_THREAD_CPUTIME_ID); }

__attribute__((noinline)) static void add_up(long count) {
  volatile long sum = 0;
  for (long i = 1; i <= count; i++) sum += i;
  if (sum != count * (count + 1) / 2) exit(99);
}

__attribute__((noinline)) void first_region(double seconds) {
  for (double end = cpu_s() + seconds; cpu_s() < end;) add_up(1000000);
}

__attribute__((noinline)) void second_region(double seconds) {
  for (double end = cpu_s() + seconds; cpu_s() < end;) add_up(900000);
}

__attribute__((noinline)) void timed_step(void) {
  static double end;
  end = (end ? end : seconds_of(CLOCK_MONOTONIC)) + 0.01;
  while (seconds_of(CLOCK_MONOTONIC) < end) add_up(20000);
}

__attribute__((noinline)) void steady_region(struct pollfd *input) {
  while (!terminated && poll(input, 1, 0) < 1) timed_step();
}

int main(int argc, char **argv) {
  int busy = argc > 2 && argv[2][0] == 'b';
  struct pollfd input = {0, POLLIN, 0};
  signal(SIGTERM, on_term);
  puts("started");
  fflush(stdout);
  if (argc > 2 && argv[2][0] == 's') steady_region(&input);
  else do {
    first_region(busy ? 0.13 : 0.001);
    second_region(busy ? 0.13 : 0.001);
  } while (!terminated && poll(&input, 1, busy ? 0 : 40) < 1);
  puts(terminated ? "checkpoint" : "result");
  return terminated ? 7 : atoi(argv[1]);
}
