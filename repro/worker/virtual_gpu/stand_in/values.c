/* Tracks which bytes of device memory hold their true values, so that the host never acts on any others.

   Small copies and fills really happen, and values.py computes small integer results. A skipped kernel would have
   written somewhere. Inside a torch operator, that is in the operator's results, which values.py forgets, or in
   something made since the operator began. Outside one, as in compiled code, it could be anywhere. */
#include "stand_in.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  const char *start, *end;
  long since; /* The reading of `ticks` when it became known. */
} KnownRange;

enum { DEEPEST_NESTING = 256 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static KnownRange *known;
static size_t known_count;
static long ticks;

/* The operators that this thread is inside. Entry 0 stands for none, and began before everything. */
static __thread struct { long began; int skipped_kernel; } operators[DEEPEST_NESTING];
static __thread int depth;

/* Called before the host reads bytes that are not known. It returns only if that read is harmless. */
static void (*on_unknown_read)(void);

void virtual_gpu_on_unknown_read(void (*callback)(void)) { on_unknown_read = callback; }

void virtual_gpu_enter_operator(void) {
  if (++depth == DEEPEST_NESTING) stop("torch operators are nested too deeply for the virtual GPU");
  operators[depth].began = __sync_add_and_fetch(&ticks, 1);
  operators[depth].skipped_kernel = 0;
}

/* Return whether the operator itself, not one that it called, launched a kernel. */
int virtual_gpu_leave_operator(void) { return operators[depth--].skipped_kernel; }

static void append(KnownRange range) {
  known = realloc(known, (known_count + 1) * sizeof *known);
  known[known_count++] = range;
}

void virtual_gpu_forget(const void *address, size_t bytes) {
  const char *start = address, *end = start + bytes;
  pthread_mutex_lock(&lock);
  for (size_t index = known_count; bytes && index-- > 0;) {
    KnownRange range = known[index];
    if (range.end <= start || range.start >= end) continue;
    known[index] = known[--known_count];
    if (range.start < start) append((KnownRange){range.start, start, range.since});
    if (range.end > end) append((KnownRange){end, range.end, range.since});
  }
  pthread_mutex_unlock(&lock);
}

void virtual_gpu_remember(const void *address, size_t bytes) {
  virtual_gpu_forget(address, bytes);
  pthread_mutex_lock(&lock);
  if (bytes) append((KnownRange){address, (const char *)address + bytes, __sync_add_and_fetch(&ticks, 1)});
  pthread_mutex_unlock(&lock);
}

int virtual_gpu_knows(const void *address, size_t bytes) {
  const char *start = address, *end = start + bytes;
  size_t covered = 0;
  /* An operator's kernel may have written to scratch memory that once held a known tensor. */
  for (int level = 1; level <= depth; level++)
    if (operators[level].skipped_kernel) return 0;
  pthread_mutex_lock(&lock);
  for (size_t index = 0; index < known_count; index++) { /* No two ranges overlap. */
    KnownRange range = known[index];
    if (range.end > start && range.start < end)
      covered += (range.end < end ? range.end : end) - (range.start > start ? range.start : start);
  }
  pthread_mutex_unlock(&lock);
  return covered == bytes;
}

void skip_kernel(void) {
  if (is_computing())
    stop("a GPU kernel was launched that the CPU has no counterpart of, as those of Triton, nvFuser and CUDA "
         "extensions are; this needs a real GPU");
  operators[depth].skipped_kernel = 1;
  pthread_mutex_lock(&lock);
  for (size_t index = known_count; index-- > 0;)
    if (known[index].since >= operators[depth].began) known[index] = known[--known_count];
  pthread_mutex_unlock(&lock);
}

void copy_bytes(void *target, const void *source, size_t bytes) {
  if (is_computing()) {
    memmove(target, source, bytes);
    return;
  }
  int from_device = is_on_device(source), to_device = is_on_device(target);
  int is_real = bytes <= LARGEST_REAL_COPY || !(from_device || to_device);
  int is_true = is_real && (!from_device || virtual_gpu_knows(source, bytes));
  if (!is_true && !to_device) {
    if (!on_unknown_read) stop("the host read a value that the virtual GPU has not computed");
    on_unknown_read();
  }
  if (is_real) memmove(target, source, bytes);
  if (to_device) (is_true ? virtual_gpu_remember : virtual_gpu_forget)(target, bytes);
}

void fill_bytes(void *target, int value, size_t bytes) {
  if (bytes > LARGEST_REAL_COPY && !is_computing()) {
    virtual_gpu_forget(target, bytes);
    return;
  }
  memset(target, value, bytes);
  virtual_gpu_remember(target, bytes);
}
