/* Two functions that each open OpenMP regions. It runs for twelve rounds, and then until its input ends. */
#include <poll.h>
#include <stdio.h>

#define SOLVER(name)                                                                \
    __attribute__((noipa)) unsigned long name(unsigned long sum)                    \
    {                                                                               \
        _Pragma("omp parallel for reduction(+ : sum)") for (int row = 0; row < 8; row++) \
        {                                                                           \
            unsigned long state = row + 1;                                          \
            for (long step = 0; step < 40000000; step++)                            \
                state = (state ^ state >> 7) * 31;                                  \
            sum += state;                                                           \
        }                                                                           \
        return sum;                                                                 \
    }
SOLVER(pressure)
SOLVER(velocity)

int main(void)
{
    unsigned long sum = 0;
    struct pollfd input = {.fd = 0, .events = POLLIN};
    for (int round = 0; round < 12 || !poll(&input, 1, 0); round++)
        sum = velocity(pressure(sum));
    printf("%lu\n", sum);
}
