/* Works for half a minute and marks its progress: under emulation, samples are too few to count visits by. */
#include <time.h>

#include "hpctune.h"

__attribute__((noipa)) void solve(void) {
  for (time_t end = time(0) + 30; time(0) < end; hpctune_progress(1))
    for (volatile long n = 0; n < 1000000; n++);
}

int main(void) {
  solve();
  return 0;
}
