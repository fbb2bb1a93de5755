/* Prints all that a program inherits, as strings that end in NUL, and exits with 7. */
#include <signal.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

int main(int count, char **words, char **variables) {
  sigset_t blocked;
  struct sigaction action;
  struct stat status;
  for (int i = 1; i < count; i++) printf("argument %d %s%c", i, words[i], 0);
  for (; *variables; variables++) printf("variable %s%c", *variables, 0);
  sigprocmask(SIG_BLOCK, NULL, &blocked);
  for (int number = 1; number < 32; number++) {
    if (sigismember(&blocked, number)) printf("blocked %d%c", number, 0);
    if (!sigaction(number, NULL, &action) && action.sa_handler == SIG_IGN) printf("ignored %d%c", number, 0);
  }
  for (int descriptor = 0; descriptor < 300; descriptor++)
    if (!fstat(descriptor, &status)) printf("descriptor %d%c", descriptor, 0);
  printf("parent %d%c", getppid(), 0);
  return 7;
}
