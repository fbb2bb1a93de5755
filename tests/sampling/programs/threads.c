/* threads spin|bursts|orphan COUNT: that many threads work in `kernel` until the input ends. */
#include "burn.h"
#include <pthread.h>

static int rests;
static pthread_barrier_t started;

KEEP void kernel(void) {
  for (double end = cpu_s() + 0.002; cpu_s() < end;) COUNT_TO(100000);
}

KEEP void *worker(void *unused) {
  pthread_barrier_wait(&started);
  for (;;) {
    kernel();
    if (rests) usleep(500000);
  }
}

int main(int argc, char **argv) {
  pthread_t thread;
  rests = !strcmp(argv[1], "bursts");
  say("ready");
  pthread_barrier_init(&started, NULL, atoi(argv[2]));
  for (int count = atoi(argv[2]); count--;) pthread_create(&thread, NULL, worker, NULL);
  if (!strcmp(argv[1], "orphan")) pthread_exit(NULL);
  return getchar() != EOF;
}
