/* main > outer > hot_a, once its code is "patched" as by a debugger, or "moved" as to huge pages. */
#define _GNU_SOURCE
#include "burn.h"
#include <sys/mman.h>

extern char etext[];
__asm__(".text\n.skip 3 << 20");

KEEP void hot_a(void) { BURN(); }

KEEP void outer(void) {
  hot_a();
  NO_TAIL_CALL();
}

int main(int argc, char **argv) {
  long page = getpagesize(), rights = PROT_READ | PROT_WRITE | PROT_EXEC;
  char *start = (char *)((long)main & -page), *last = (char *)((long)hot_a & -page);
  if (!strcmp(argv[1], "patched")) mprotect(last, page, rights);
  else {
    size_t size = (etext - start + page - 1) & -page;
    char *copy = memcpy(mmap(NULL, size, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), start, size);
    __builtin___clear_cache(copy, copy + size);
    mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start);
    mprotect(start, size, PROT_READ | PROT_EXEC);
  }
  say("ready");
  outer();
  return 0;
}
