/* What the node and the ranks tell each other, through a mapped file. */
#include <fcntl.h>
#include <sys/mman.h>
#include <time.h>

enum activity { IDLE, COMPUTE, MEMORY, WAIT, ACTIVITIES }; /* in the order of model.py */
enum { MAX_RANKS = 2 };

typedef volatile struct {
  double stretch[MAX_RANKS][ACTIVITIES]; /* the time that work takes now, over its time at the top clocks */
  double joules;
  double top_joules; /* what the same activities would have drawn at the top clocks, in the same time */
  enum activity activity[MAX_RANKS];
} Shared;

static inline Shared *map_shared(const char *path) {
  return mmap(0, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
}

static inline double now_s(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}
