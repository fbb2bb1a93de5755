/* Stands for libcudart: a launch only queues work, and a wait spins in code that has no name.
   The device's time is the caller's CPU time, so that the virtual node can slow it. */
#include <time.h>

static double idle_at;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

__attribute__((noinline, aligned(256))) static int is_before(double end) {
  for (volatile int turn = 0; turn < 5000; turn++) {}
  return now() < end;
}

__attribute__((aligned(256))) int cudaLaunchKernel(int microseconds) {
  while (is_before(idle_at - 0.5)) {} /* the queue is full */
  idle_at = (idle_at > now() ? idle_at : now()) + 1e-6 * microseconds;
  return 0;
}

__attribute__((aligned(256))) int cudaStreamQuery(void) { return is_before(idle_at) ? 600 : 0; }

__attribute__((noinline, aligned(256))) static void spin(void) { while (is_before(idle_at)) {} }

__attribute__((aligned(256))) int cudaDeviceSynchronize(void) {
  spin();
  return 0;
}
