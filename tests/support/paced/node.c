/* node SHARED TABLE COUNTER UNCORE_LIMIT (CORE_LIMIT CORE_SPEED)...
 * Plays the hardware: reads the frequency limits, sets each rank's speed and moves the energy counter.
 * TABLE is the model, from model.py. It prints the time and its true joules ten times a second, and ends with
 * its parent. With FIRMWARE_LIMIT_W, it holds the package to that by slowing all cores alike. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "shared.h"

enum { STEP_KHZ = 100000, STEPS = 32, TICK_US = 1000 };

/* By core clock, uncore clock and activity. Clocks that the node lacks hold zeros. */
static struct { double stretch, watts; } model[STEPS][STEPS][ACTIVITIES];
static const double FIRMWARE_WINDOW_S = 0.05, PRINT_S = 0.1;

static double package_w(Shared *shared, int ranks, int core, int uncore) {
  double watts = 0;
  for (int rank = 0; rank < ranks; rank++) watts += model[core][uncore][shared->activity[rank]].watts / ranks;
  return watts;
}

static int read_step(int file) {
  char text[32] = {0};
  long step = pread(file, text, sizeof text - 1, 0) > 0 ? atol(text) / STEP_KHZ : 0;
  return step < STEPS ? step : 0;
}

static void show(int file, double value) {
  char text[32];
  if (pwrite(file, text, snprintf(text, sizeof text, "%.0f\n", value), 0) < 0) exit(1);
}

int main(int argc, char **argv) {
  Shared *shared = map_shared(argv[1]);
  if (read(open(argv[2], O_RDONLY), model, sizeof model) != sizeof model) return 1;
  int counter = open(argv[3], O_WRONLY), uncore_limit = open(argv[4], O_RDONLY);
  int ranks = (argc - 5) / 2, core_limit[MAX_RANKS], core_speed[MAX_RANKS], core[MAX_RANKS];
  for (int rank = 0; rank < ranks; rank++) {
    core_limit[rank] = open(argv[5 + 2 * rank], O_RDONLY);
    core_speed[rank] = open(argv[6 + 2 * rank], O_WRONLY);
    core[rank] = read_step(core_limit[rank]);
  }
  int top_core = core[0], top_uncore = read_step(uncore_limit), uncore = top_uncore, parent = getppid();
  /* Hardware does not queue for a CPU. Without the right to this, the node is only less punctual. */
  sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1});

  double limit_w = getenv("FIRMWARE_LIMIT_W") ? atof(getenv("FIRMWARE_LIMIT_W")) : 1e9, credit_j = 0, printed_s = 0;

  for (double before_s = now_s(); getppid() == parent; usleep(TICK_US)) {
    double elapsed_s = now_s() - before_s, before_j = shared->joules;
    before_s += elapsed_s;
    for (int rank = 0; rank < ranks; rank++) {
      enum activity activity = shared->activity[rank];
      shared->joules += model[core[rank]][uncore][activity].watts * elapsed_s / ranks;
      shared->top_joules += model[top_core][top_uncore][activity].watts * elapsed_s / ranks;
    }
    show(counter, shared->joules * 1e6);
    if (before_s > printed_s + PRINT_S) dprintf(1, "%f %f\n", printed_s = before_s, shared->joules);

    credit_j += limit_w * elapsed_s - (shared->joules - before_j);
    if (credit_j > limit_w * FIRMWARE_WINDOW_S / 10) credit_j = limit_w * FIRMWARE_WINDOW_S / 10;
    int ceiling = top_core;
    while (model[ceiling - 1][uncore][IDLE].watts &&
           package_w(shared, ranks, ceiling, uncore) > limit_w + credit_j / FIRMWARE_WINDOW_S)
      ceiling--;

    /* A file that is half written names no clock of the node's, and changes nothing. */
    int asked = read_step(uncore_limit);
    if (model[top_core][asked][IDLE].watts) uncore = asked;
    for (int rank = 0; rank < ranks; rank++) {
      asked = read_step(core_limit[rank]);
      if (asked > ceiling) asked = ceiling;
      if (asked != core[rank] && model[asked][uncore][IDLE].watts) {
        core[rank] = asked;
        show(core_speed[rank], asked * STEP_KHZ);
      }
      for (int activity = 0; activity < ACTIVITIES; activity++)
        shared->stretch[rank][activity] = model[core[rank]][uncore][activity].stretch;
    }
  }
}
