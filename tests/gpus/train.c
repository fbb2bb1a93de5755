/* train STEPS STYLE: a GPU program. A step takes the device 100 ms. The styles:
   steps: a function for each step; flat: all in one loop; polls: it asks instead of waiting. */
#include <stdlib.h>

#define FUNCTION __attribute__((noipa, aligned(256)))

int cudaLaunchKernel(int microseconds), cudaDeviceSynchronize(void), cudaStreamQuery(void);

FUNCTION void queue_layers(void) { for (int layer = 0; layer < 40; layer++) cudaLaunchKernel(2500); }
FUNCTION int is_busy(void) { return cudaStreamQuery() != 0; }

FUNCTION int step(void) {
  queue_layers();
  return cudaDeviceSynchronize() + 1;
}

FUNCTION int train_memory_bound(int steps, char style) {
  for (int done = 0; done < steps; done++) {
    if (style == 's') step();
    else queue_layers();
    if (style == 'f') cudaDeviceSynchronize();
    while (style == 'p' && is_busy()) {}
  }
  return 0;
}

int main(int count, char **words) { return 2 * train_memory_bound(atoi(words[1]), words[2][0]); }
