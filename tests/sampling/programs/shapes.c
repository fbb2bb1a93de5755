/* Awkward stacks; the first argument picks one. */
#include "burn.h"
#include <dlfcn.h>
#include <signal.h>

KEEP void leaf(void) { BURN(); }

KEEP void recurse(int depth) {
  if (depth > 1) recurse(depth - 1);
  else leaf();
  NO_TAIL_CALL();
}

KEEP void huge_frame(void) {
  volatile char array[1 << 20];
  array[0] = 1;
  leaf();
  array[1] = array[0];
}

KEEP void large_frame(void) {
  volatile char array[45000];
  COUNT_TO(2000000) array[i % sizeof array] = 1; /* the kernel's copy ends at an untouched page */
}

KEEP void small_frame(void) { COUNT_TO(2000000); }

KEEP void left(void) {
  large_frame();
  NO_TAIL_CALL();
}

KEEP void right(void) {
  small_frame();
  NO_TAIL_CALL();
}

KEEP void realigned(int size) {
  volatile char variable[size];
  volatile char aligned[64] __attribute__((aligned(64)));
  variable[0] = aligned[0] = 1;
  leaf();
  aligned[1] = variable[0];
}

static volatile sig_atomic_t handled;

KEEP void handler(int number) {
  leaf();
  handled = 1;
}

KEEP void interrupted(int flags) {
  static char own_stack[1 << 16];
  sigaltstack(&(stack_t){.ss_sp = own_stack, .ss_size = sizeof own_stack}, NULL);
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
  ualarm(10000, 0);
  while (!handled) {}
}

KEEP void reads_clock(void) {
  struct timespec now;
  for (double end = cpu_s() + BURN_S; cpu_s() < end;) COUNT_TO(20000) clock_gettime(CLOCK_MONOTONIC, &now);
}

KEEP __attribute__((noreturn)) void never_returns(void) {
  leaf();
  exit(0);
}

KEEP void ends_in_a_call(void) { never_returns(); }

/* Built like the kernels of OpenBLAS: on x86-64 an empty unwind table and a stack of its own. */
void hand_written(long turns);
__asm__(".text\n.type hand_written, %function\nhand_written:\n"
#ifdef __x86_64__
        ".cfi_startproc\nendbr64\npush %r12\nsub $96, %rsp\nmov %rbx, (%rsp)\nmov %rbp, 8(%rsp)\n"
        "xor %ebp, %ebp\nmov %rsp, %rbx\nsub $29000, %rsp\nand $-4096, %rsp\n"
        "1: dec %rdi\njnz 1b\n"
        "mov %rbx, %rsp\nmov (%rsp), %rbx\nmov 8(%rsp), %rbp\nadd $96, %rsp\npop %r12\nret\n.cfi_endproc\n"
#else
        "sub sp, sp, #176\n1: subs x0, x0, #1\nb.ne 1b\nadd sp, sp, #176\nret\n"
#endif
        ".size hand_written, . - hand_written");

KEEP void calls_assembly(int size) {
  volatile char variable[size]; /* so that it needs its frame pointer back */
  for (double end = cpu_s() + BURN_S; cpu_s() < end; variable[0] = 1) hand_written(20000000);
}

KEEP void plugin(const char *path, int waits) {
  void *library = dlopen(path, RTLD_NOW);
  if (waits) {
    say("ready");
    getchar();
  }
  ((void (*)(void))dlsym(library, "outer"))();
  dlclose(library);
}

int main(int argc, char **argv) {
  const char *shape = argv[1];
  if (!strcmp(shape, "recursion")) recurse(atoi(argv[2]));
  if (!strcmp(shape, "huge")) huge_frame();
  while (!strcmp(shape, "alternating")) left(), right();
  if (!strcmp(shape, "realigned")) realigned(100 * argc);
  if (!strcmp(shape, "signal")) interrupted(0);
  if (!strcmp(shape, "signal-stack")) interrupted(SA_ONSTACK);
  if (!strcmp(shape, "assembly")) calls_assembly(100 * argc);
  if (!strcmp(shape, "vdso")) reads_clock();
  if (!strcmp(shape, "noreturn")) ends_in_a_call();
  if (!strcmp(shape, "plugin-after-a-line")) plugin(argv[2], 1);
  while (!strcmp(shape, "plugin-for-each-line") && getchar() != EOF) plugin(argv[2], 0), say("done");
  if (!strcmp(shape, "plugins"))
    for (int index = 2; index < argc; index++) plugin(argv[index], 0);
  return 0;
}
