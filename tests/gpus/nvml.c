/* Stands for libnvidia-ml.so.1. Its state is the file STATE, so that a lock outlives whoever set it. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { OK, BAD_ARGUMENT = 2, UNSUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, LOST = 15, UNKNOWN = 999 };
enum { COUNT = 4, STEPS = 81, LOWEST = 210, HIGHEST = 1410 };

struct gpu { long low, high, writes, is_divided, is_lost, is_foreign, hangs, application_mhz, tick, millijoules, is_not_persistent, starts_late,
                  minor_shift, throttle_reasons, owner, locker, trespasses; };
static struct gpu *gpus;
static int device;  /* stays open, as /dev/nvidiactl does */

int nvmlInitWithFlags(unsigned flags) {
  if (!gpus) {
    device = open(STATE, O_RDWR | O_CLOEXEC);
    gpus = mmap(0, COUNT * sizeof *gpus, PROT_READ | PROT_WRITE, MAP_SHARED, device, 0);
  }
  while (((volatile struct gpu *)gpus)->starts_late) usleep(1000);
  return OK;
}

const char *nvmlErrorString(int error) { return "an error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = COUNT; return OK; }
int nvmlDeviceGetUUID(struct gpu *gpu, char *text, unsigned size) { sprintf(text, "GPU-%ld", gpu - gpus); return OK; }
int nvmlDeviceGetMinorNumber(struct gpu *gpu, unsigned *minor) { *minor = COUNT - 1 - (gpu - gpus) + gpu->minor_shift; return OK; }
/* Only under its older name, as in older drivers. */
int nvmlDeviceGetCurrentClocksThrottleReasons(struct gpu *gpu, unsigned long long *reasons) { *reasons = gpu->throttle_reasons; return OK; }
int nvmlDeviceGetMigMode(struct gpu *gpu, unsigned *now, unsigned *next) { *now = *next = gpu->is_divided; return OK; }

/* Indices run the other way than names, as one numbering may against another. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, struct gpu **gpu) {
  *gpu = gpus + COUNT - 1 - index;
  return (*gpu)->is_foreign ? NO_PERMISSION : OK;
}

int nvmlDeviceGetHandleByUUID(const char *name, struct gpu **gpu) {
  *gpu = gpus + (name[4] - '0');
  return strncmp(name, "GPU-", 4) ? NOT_FOUND : OK;
}

int nvmlDeviceGetSupportedMemoryClocks(struct gpu *gpu, unsigned *count, unsigned *mhz) {
  if (!mhz || *count < 1) return *count = 1, TOO_SMALL;
  return *mhz = 1215, OK;
}

int nvmlDeviceGetSupportedGraphicsClocks(struct gpu *gpu, unsigned memory, unsigned *count, unsigned *mhz) {
  if (!mhz || *count < STEPS) return *count = STEPS, TOO_SMALL;
  for (int step = 0; step < STEPS; step++) mhz[step] = (gpu - gpus) % 2 ? LOWEST + 15 * step : HIGHEST - 15 * step;
  return OK;
}

static int set(struct gpu *gpu, unsigned low, unsigned high) {
  if (geteuid()) return NO_PERMISSION;
  while (((volatile struct gpu *)gpu)->hangs) usleep(1000);
  if (gpu->is_lost) return LOST;
  if (low > high || high > HIGHEST) return BAD_ARGUMENT;
  /* `owner` is the job that has the GPU. No other may lock it, or undo the owner's lock. */
  long job = atol(getenv("SLURM_JOB_ID") ?: "0");
  if (gpu->owner && job != gpu->owner && (high || (gpu->high && gpu->locker == gpu->owner))) gpu->trespasses++;
  gpu->locker = job;
  gpu->low = low, gpu->high = high, gpu->writes++;
  return OK;
}

int nvmlDeviceSetGpuLockedClocks(struct gpu *gpu, unsigned low, unsigned high) { return set(gpu, low, high); }
int nvmlDeviceResetGpuLockedClocks(struct gpu *gpu) { return set(gpu, 0, 0); }

static unsigned delivered(struct gpu *gpu) { return gpu->high ? gpu->high : gpu->application_mhz ?: HIGHEST; }
int nvmlDeviceGetPersistenceMode(struct gpu *gpu, int *mode) { *mode = !gpu->is_not_persistent; return OK; }

int nvmlDeviceGetClockInfo(struct gpu *gpu, int kind, unsigned *mhz) {
  struct stat opened, named;
  if (fstat(device, &opened) || stat(STATE, &named) || opened.st_ino != named.st_ino) return UNKNOWN;
  return *mhz = delivered(gpu), OK;
}

int nvmlDeviceGetDefaultApplicationsClock(struct gpu *gpu, int kind, unsigned *mhz) { *mhz = HIGHEST; return OK; }
int nvmlDeviceGetApplicationsClock(struct gpu *gpu, int kind, unsigned *mhz) { *mhz = gpu->application_mhz ?: HIGHEST; return OK; }
int nvmlDeviceGetPowerUsage(struct gpu *gpu, unsigned *milliwatts) { *milliwatts = 200 * delivered(gpu); return OK; }

/* It steps every 100 ms, at other moments on each GPU. */
int nvmlDeviceGetTotalEnergyConsumption(struct gpu *gpu, unsigned long long *millijoules) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  long tick = (now.tv_sec * 1000 + now.tv_nsec / 1000000 + 23 * (gpu - gpus)) / 100;
  long before = __atomic_exchange_n(&gpu->tick, tick, __ATOMIC_SEQ_CST);
  *millijoules = __atomic_add_fetch(&gpu->millijoules, before ? (tick - before) * 20 * delivered(gpu) : 0, __ATOMIC_SEQ_CST);
  return gpu->is_lost ? LOST : OK;
}
