/* NCCL. This process is rank 0, and the other ranks do not exist, so what they would send is never a known value. */
#include "stand_in.h"

#include <stdlib.h>

typedef struct { int ranks; } Communicator;

static size_t bytes_of(size_t count, unsigned type) {
  /* int8, uint8, int32, uint32, int64, uint64, float16, float32, float64, bfloat16 and two of float8 */
  static const int WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  if (type >= sizeof WIDTHS / sizeof *WIDTHS) stop("the virtual GPU does not know NCCL's data type %u", type);
  return count * WIDTHS[type];
}

int ncclGetVersion(int *version) { *version = STACK_NCCL_VERSION; return 0; }
const char *ncclGetErrorString(void) { return "an error of the virtual GPU"; }
const char *ncclGetLastError(void) { return ""; }

/* Communicators */

int ncclCommInitRank(Communicator **communicator, int ranks) {
  *communicator = malloc(sizeof **communicator);
  (*communicator)->ranks = ranks;
  return 0;
}
ALSO_NAMED(ncclCommInitRankConfig, ncclCommInitRank)
int ncclCommCount(Communicator *communicator, int *ranks) { *ranks = communicator->ranks; return 0; }
int ncclCommUserRank(Communicator *communicator, int *rank) { *rank = 0; return 0; }
int ncclCommGetAsyncError(Communicator *communicator, int *error) { *error = 0; return 0; }
SKIPPED(ncclGetUniqueId) /* Only the other ranks would read it. */
SKIPPED(ncclCommAbort)
SKIPPED(ncclCommDestroy)
SKIPPED(ncclCommFinalize)
SKIPPED(ncclGroupStart)
SKIPPED(ncclGroupEnd)

/* Collectives */

/* DDP and FSDP gather a few integers to check that all ranks agree, so every rank is given this one's bytes. */
int ncclAllGather(const void *source, char *target, size_t count, int type, Communicator *communicator) {
  size_t bytes = bytes_of(count, type), total = bytes * communicator->ranks;
  if (total <= LARGEST_REAL_COPY)
    for (size_t offset = 0; offset < total; offset += bytes) copy_bytes(target + offset, source, bytes);
  virtual_gpu_forget(target, total);
  return 0;
}

int ncclAllReduce(const void *source, void *target, size_t count, int type) {
  virtual_gpu_forget(target, bytes_of(count, type));
  return 0;
}
ALSO_NAMED(ncclReduce, ncclAllReduce)
ALSO_NAMED(ncclReduceScatter, ncclAllReduce)

int ncclBroadcast(const void *source, void *target, size_t count, int type, int root) {
  if (root != 0) virtual_gpu_forget(target, bytes_of(count, type));
  else if (target != source) copy_bytes(target, source, bytes_of(count, type));
  return 0;
}

int ncclBcast(void *buffer, size_t count, int type, int root) {
  return ncclBroadcast(buffer, buffer, count, type, root);
}

int ncclRecv(void *target, size_t count, int type) { return ncclAllReduce(NULL, target, count, type); }
SKIPPED(ncclSend)
SKIPPED(ncclRedOpDestroy)
int ncclRedOpCreatePreMulSum(int *operation) { *operation = 0; return 0; }
