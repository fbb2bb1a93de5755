/* quanta SECONDS: times one fixed piece of work of about 1 ms after another, as the FWQ benchmark does.
   For each it prints when it ended, how long it took, and how long the scheduler kept it from its CPU. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + t.tv_nsec * 1e-9;
}

static double queued(int schedstat) {
  char text[96] = {0};
  unsigned long long ran, waited = 0;
  if (pread(schedstat, text, sizeof text - 1, 0) > 0) sscanf(text, "%llu %llu", &ran, &waited);
  return waited * 1e-9;
}

__attribute__((noipa)) void quantum(long turns) {
  unsigned long x = 1;
  for (long turn = 0; turn < turns; turn++) {
    x = x * 6364136223846793005 + 1;
    __asm__ volatile("" : "+r"(x));
  }
}

static double before, waited;

/* Ten quanta, which is slow enough for a tuner to count as the program's work. */
__attribute__((noipa)) void step(long turns, int schedstat, double (*rows)[3]) {
  for (int row = 0; row < 10; row++) {
    quantum(turns);
    double after = now(), total = queued(schedstat);
    rows[row][0] = after, rows[row][1] = after - before, rows[row][2] = total - waited;
    before = after, waited = total;
  }
}

__attribute__((noipa)) long measure(double seconds, long turns, double (*rows)[3], long most) {
  int schedstat = open("/proc/thread-self/schedstat", O_RDONLY);
  before = now(), waited = queued(schedstat);
  long count = 0;
  for (double end = before + seconds; before < end && count + 10 <= most; count += 10)
    step(turns, schedstat, rows + count);
  return count;
}

int main(int argc, char **argv) {
  if (argc < 2) return 2;
  double seconds = atof(argv[1]), best = 1;
  for (int trial = 0; trial < 20; trial++) {
    double start = now();
    quantum(100000);
    if (now() - start < best) best = now() - start;
  }
  long most = seconds * 2000;
  double(*rows)[3] = calloc(most, sizeof *rows);
  long count = measure(seconds, 100 / best, rows, most);
  for (long row = 0; row < count; row++) printf("%.6f %.7f %.7f\n", rows[row][0], rows[row][1], rows[row][2]);
  return 0;
}
