/* Preloaded into two MPI ranks on virtual nodes, to find what their delays cost the job as a whole.
 * Before and after each call at which the ranks meet, it appends two doubles to the file meetings-RANK:
 * the time, and how much of it the virtual node has taken from this rank so far. */
#include <fcntl.h>
#include <glob.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { TAKEN_S = 3 }; /* its place among the counters of hpctune/simulation/virtual/load.py */

/* The virtual node makes the file once it has heard of the rank. */
static const volatile double *find_counters(int rank) {
  char pattern[4096];
  glob_t found;
  snprintf(pattern, sizeof pattern, "%s/user-*/*/run-*/*/load-%d", getenv("HPCTUNE_RUN_DIR"), rank);
  if (glob(pattern, 0, NULL, &found)) return NULL;
  void *counters = mmap(0, 8 * (TAKEN_S + 1), PROT_READ, MAP_SHARED, open(found.gl_pathv[0], O_RDONLY), 0);
  globfree(&found);
  return counters;
}

static void note(void) {
  static const volatile double *counters;
  static FILE *notes;
  static int rank;
  if (!notes) {
    char name[32];
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    snprintf(name, sizeof name, "meetings-%d", rank);
    notes = fopen(name, "w");
  }
  if (!counters) counters = find_counters(rank);
  fwrite((double[]){PMPI_Wtime(), counters ? counters[TAKEN_S] : 0}, sizeof(double), 2, notes);
}

#define NOTED(name, parameters, ...) \
  int name parameters {              \
    note();                          \
    int status = P##name(__VA_ARGS__); \
    note();                          \
    return status;                   \
  }

typedef MPI_Datatype Type;
NOTED(MPI_Wait, (MPI_Request * r, MPI_Status *s), r, s)
NOTED(MPI_Waitall, (int n, MPI_Request *r, MPI_Status *s), n, r, s)
NOTED(MPI_Send, (const void *a, int n, Type t, int to, int tag, MPI_Comm c), a, n, t, to, tag, c)
NOTED(MPI_Recv, (void *b, int n, Type t, int from, int tag, MPI_Comm c, MPI_Status *s), b, n, t, from, tag, c, s)
NOTED(MPI_Allreduce, (const void *a, void *b, int n, Type t, MPI_Op op, MPI_Comm c), a, b, n, t, op, c)
NOTED(MPI_Alltoall, (const void *a, int n, Type t, void *b, int m, Type u, MPI_Comm c), a, n, t, b, m, u, c)
NOTED(MPI_Sendrecv,
      (const void *a, int n, Type t, int to, int tag, void *b, int m, Type u, int from, int other_tag, MPI_Comm c,
       MPI_Status *s),
      a, n, t, to, tag, b, m, u, from, other_tag, c, s)
