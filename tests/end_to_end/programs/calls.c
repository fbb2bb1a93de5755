/* Makes system calls that a stop or a stray signal would cut short, over and over for argv[1] CPU seconds.
   It never retries. For each kind it prints how often the call was disturbed, and a checksum of the data. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <time.h>
#include <unistd.h>

#define KEEP __attribute__((noipa))
enum { SIZE = 4 << 20 };
static unsigned char sent[SIZE], got[SIZE];
static int file, copy;

/* Writes everything in one call, and then ends the stream. */
static void *write_all(void *end) {
  long written = write((long)end, sent, SIZE);
  close((long)end);
  return (void *)written;
}

/* Each kind leaves its data in `got`, and returns whether all went as on an undisturbed machine. */
KEEP static int through_pipe(void) {
  pthread_t writer;
  void *written;
  int ends[2];
  pipe(ends);
  pthread_create(&writer, 0, write_all, (void *)(long)ends[1]);
  for (long total = 0, count; (count = read(ends[0], got + total, SIZE - total)) > 0;) total += count;
  pthread_join(writer, &written);
  close(ends[0]);
  return (long)written == SIZE;
}

KEEP static int through_socket(void) {
  pthread_t writer;
  void *written;
  int ends[2];
  socketpair(AF_UNIX, SOCK_STREAM, 0, ends);
  pthread_create(&writer, 0, write_all, (void *)(long)ends[1]);
  long count = recv(ends[0], got, SIZE, MSG_WAITALL);
  close(ends[0]);
  pthread_join(writer, &written);
  return count == SIZE && (long)written == SIZE;
}

KEEP static int through_files(void) {
  off_t from = 0, to = 0, again = 0;
  return pwrite(file, sent, SIZE, 0) == SIZE && copy_file_range(file, &from, copy, &to, SIZE, 0) == SIZE &&
         lseek(file, 0, SEEK_SET) == 0 && sendfile(file, copy, &again, SIZE) == SIZE &&
         pread(file, got, SIZE, 0) == SIZE;
}

KEEP static int random_bytes(void) {
  static char noise[SIZE];
  return getrandom(noise, SIZE, 0) == SIZE;
}

/* The ring stays open, since closing one interrupts its thread some time later. */
KEEP static int through_io_uring(void) {
  static struct io_uring_params at;
  static struct io_uring_sqe *entry;
  static char *queues;
  static int ring;
  if (!ring && (ring = syscall(SYS_io_uring_setup, 1, &at)) > 0) {
    queues = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    entry = mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, ring, IORING_OFF_SQES);
  }
  if (ring < 0) return 1; /* The kernel forbids it, as the checksum then shows. */
  *entry = (struct io_uring_sqe){.opcode = IORING_OP_READ, .fd = file, .addr = (long)got, .len = SIZE};
  __atomic_fetch_add((unsigned *)(queues + at.sq_off.tail), 1, __ATOMIC_RELEASE);
  if (syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, 0, 0) != 1) return 0;
  unsigned head = __atomic_fetch_add((unsigned *)(queues + at.cq_off.head), 1, __ATOMIC_ACQ_REL);
  return ((struct io_uring_cqe *)(queues + at.cq_off.cqes))[head % at.cq_entries].res == SIZE;
}

KEEP static int timers(void) {
  struct timespec brief = {0, 200000};
  struct epoll_event event = {EPOLLIN};
  sigset_t none;
  sigemptyset(&none);
  int timer = timerfd_create(CLOCK_MONOTONIC, 0), set = epoll_create1(0);
  epoll_ctl(set, EPOLL_CTL_ADD, timer, &event);
  timerfd_settime(timer, 0, &(struct itimerspec){.it_value = brief}, 0);
  int is_quiet = epoll_wait(set, &event, 1, -1) == 1 && nanosleep(&brief, 0) == 0 &&
                 sigtimedwait(&none, 0, &brief) < 0 && errno == EAGAIN;
  close(timer), close(set);
  return is_quiet;
}

static volatile sig_atomic_t heard[NSIG];
static sigjmp_buf after_fault;
static void hear(int number) {
  heard[number]++;
  if (number == SIGSEGV) siglongjmp(after_fault, 1);
}

/* Every signal has a handler, so one that nobody here has sent shows. */
KEEP static int signals(void) {
  for (int round = 0; round < 10; round++) raise(SIGRTMIN);
  raise(SIGTRAP), raise(SIGPROF);
  if (!sigsetjmp(after_fault, 1)) *(volatile int *)0 = 1;
  int is_exact = 1;
  for (int number = 1; number < NSIG; number++) {
    int is_single = number == SIGTRAP || number == SIGPROF || number == SIGSEGV;
    is_exact &= heard[number] == (number == SIGRTMIN ? 10 : is_single);
    heard[number] = 0;
  }
  return is_exact;
}

/* A thread that only computes gives up its CPU of its own accord only when it is stopped. */
KEEP static int computing(void) {
  struct rusage before, after;
  getrusage(RUSAGE_THREAD, &before);
  for (volatile long turn = 0; turn < 20000000; turn++) {}
  getrusage(RUSAGE_THREAD, &after);
  return before.ru_nvcsw == after.ru_nvcsw;
}

KEEP static unsigned long checksum(void) {
  unsigned long sum = 0;
  for (long *word = (long *)got; word < (long *)(got + SIZE); word++) sum = sum * 31 + *word, *word = 0;
  return sum;
}

#define KIND(function) {#function, function}
static struct { const char *name; int (*run)(void); unsigned long sum, disturbed; } kinds[] = {
    KIND(through_pipe),     KIND(through_socket), KIND(through_files), KIND(random_bytes),
    KIND(through_io_uring), KIND(timers),         KIND(signals),       KIND(computing), {0}};

int main(int count, char **words) {
  for (long at = 0; at < SIZE; at++) sent[at] = at * at >> 7;
  file = fileno(tmpfile()), copy = fileno(tmpfile());
  for (int number = 1; number < NSIG; number++) sigaction(number, &(struct sigaction){.sa_handler = hear}, 0);
  for (int round = 0; clock() < atof(words[1]) * CLOCKS_PER_SEC; round++)
    for (typeof(*kinds) *kind = kinds; kind->name; kind++) {
      int is_undisturbed = kind->run();
      unsigned long sum = checksum();
      if (round == 0) kind->sum = sum;
      kind->disturbed += !is_undisturbed || sum != kind->sum;
    }
  for (typeof(*kinds) *kind = kinds; kind->name; kind++)
    printf("%s: disturbed %lu times, data %lx\n", kind->name, kind->disturbed, kind->sum);
  return 0;
}
