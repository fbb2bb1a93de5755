/* job SHARED PROGRAM SECONDS SEED
 * Runs one of the programs below for SECONDS of untuned time. Each rank then prints its sums as a line of JSON.
 * All ranks draw the same random numbers. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "shared.h"

#define OWN_FRAME __attribute__((noipa))
#define INLINE static inline __attribute__((always_inline))

enum { PARTS = 3 }; /* of a program, each of which could have its own clocks */
static const double STEP_S = 0.012, REGION_S = 0.2;

static Shared *shared;
static int rank, part;
static double work_s[PARTS][ACTIVITIES]; /* at the top clocks */
static double extra_s[ACTIVITIES];       /* what lower clocks added to that */
static struct { double untuned_s, tuned_s; } since_meeting, critical_path;

/* Time by which a delayed rank overshoots is neither work nor an effect of the clocks. */
INLINE void work(enum activity activity, double seconds) {
  double left_s = seconds, took_s = 0, stretch = 1;
  shared->activity[rank] = activity;
  for (double start_s = now_s(); left_s > 0;) {
    for (volatile int turn = 0; turn < 10000; turn++) continue;
    double elapsed_s = now_s() - start_s - took_s;
    stretch = shared->stretch[rank][activity];
    took_s += elapsed_s;
    left_s -= elapsed_s / stretch;
  }
  took_s += left_s * stretch;
  work_s[part][activity] += seconds;
  extra_s[activity] += took_s - seconds;
  since_meeting.untuned_s += seconds;
  since_meeting.tuned_s += took_s;
}

/* The ranks wait for each other. The slowest sets the pace, with and without tuning. */
static void meet(void) {
  shared->activity[rank] = WAIT;
  MPI_Allreduce(MPI_IN_PLACE, &since_meeting, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  critical_path.untuned_s += since_meeting.untuned_s;
  critical_path.tuned_s += since_meeting.tuned_s;
  since_meeting.untuned_s = since_meeting.tuned_s = 0;
}

static double uniform(double low, double high) { return low + (high - low) * drand48(); }

OWN_FRAME void factorise(double seconds) { work(COMPUTE, seconds); }
OWN_FRAME void sweep(double seconds) { work(MEMORY, seconds); }
OWN_FRAME void rebuild(double seconds) { work(COMPUTE, seconds); }

OWN_FRAME void step(enum activity activity, double seconds, double computing_s) {
  work(activity, seconds);
  if (computing_s) work(COMPUTE, computing_s);
}

/* Up to 15% slower, drawn anew about every eight seconds, with 3% outliers. */
static double jumping_pace(void) {
  static double level = 1;
  if (drand48() < REGION_S / 8) level = uniform(1, 1.15);
  return drand48() < 0.03 ? level * uniform(1.1, 2) : level;
}

OWN_FRAME void two_regions(double seconds, int jumps) {
  while (critical_path.untuned_s < seconds) {
    part = 0;
    factorise(jumps ? REGION_S * jumping_pace() : REGION_S);
    part = 1;
    sweep(jumps ? REGION_S * jumping_pace() : REGION_S);
    meet();
  }
}

OWN_FRAME void one_loop(const char *program, double seconds) {
  for (double done; (done = critical_path.untuned_s / seconds) < 1; meet()) {
    double step_s = STEP_S * uniform(0.95, 1.05);
    if (!strcmp(program, "waiting")) {
      step(COMPUTE, rank ? step_s / 2 : step_s, 0);
    } else if (!strcmp(program, "computing") || !strcmp(program, "streaming")) {
      step(program[0] == 'c' ? COMPUTE : MEMORY, step_s, 0);
    } else if (!strcmp(program, "phases")) {
      part = 3 * done;
      step(part == 1 ? COMPUTE : MEMORY, step_s, 0);
    } else if (!strcmp(program, "rebuilds")) {
      step(MEMORY, step_s * (1 + done / 3), 0);
      if (drand48() < 1.0 / 20) rebuild(0.02);
    } else if (!strcmp(program, "long-steps")) {
      step(MEMORY, step_s, drand48() < 0.007 ? 0.4 : 0);
    } else {
      MPI_Abort(MPI_COMM_WORLD, 2);
    }
  }
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  shared = map_shared(argv[1]);
  const char *program = argv[2];
  srand48(atol(argv[4]));
  meet();

  double start_s = now_s(), start_j = shared->joules, start_top_j = shared->top_joules;
  int jumps = !strcmp(program, "jumping");
  if (jumps || !strcmp(program, "tidy"))
    two_regions(atof(argv[3]), jumps);
  else
    one_loop(program, atof(argv[3]));

  printf("{\"seconds\": %f, \"joules\": %f, \"top_joules\": %f, \"lost_s\": %f, ", now_s() - start_s,
         shared->joules - start_j, shared->top_joules - start_top_j,
         critical_path.tuned_s - critical_path.untuned_s);
  printf("\"extra_s\": [%f, %f], \"work_s\": [", extra_s[COMPUTE], extra_s[MEMORY]);
  for (part = 0; part < PARTS; part++)
    printf("%s[%f, %f]", part ? ", " : "", work_s[part][COMPUTE], work_s[part][MEMORY]);
  puts("]}");
  shared->activity[rank] = IDLE;
  MPI_Finalize();
}
