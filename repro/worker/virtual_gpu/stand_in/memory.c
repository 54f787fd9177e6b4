/* Device memory. It is host address space whose pages are never touched, counted against the size of the GPU. */
#include "stand_in.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef struct {
  char *mapping;
  char *start; /* The first aligned address in the mapping. */
  size_t bytes;
} Reservation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Reservation *reservations;
static size_t reservation_count, bytes_in_use;

size_t free_memory(void) {
  size_t usable = setting("USABLE_BYTES");
  return bytes_in_use < usable ? usable - bytes_in_use : 0;
}

/* Count `bytes` as used, and return whether the GPU had room for them. */
int take_memory(size_t bytes) {
  pthread_mutex_lock(&lock);
  int fits = bytes <= free_memory() || setting("UNLIMITED");
  if (fits) bytes_in_use += bytes;
  pthread_mutex_unlock(&lock);
  return fits;
}

void return_memory(size_t bytes) {
  pthread_mutex_lock(&lock);
  bytes_in_use -= bytes;
  pthread_mutex_unlock(&lock);
}

void *reserve_addresses(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *mapping = mmap(NULL, bytes + ALIGNMENT, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapping == MAP_FAILED) /* The host's limit must not pass for the GPU's. */
    stop("this machine refused the virtual GPU %zu bytes of address space (%s); "
         "check `ulimit -v`, and that vm.overcommit_memory is not 2", bytes, strerror(errno));
  madvise(mapping, bytes + ALIGNMENT, MADV_NOHUGEPAGE); /* Otherwise a copy of one byte would take 2 MiB. */
  madvise(mapping, bytes + ALIGNMENT, MADV_DONTDUMP);
  char *start = mapping + -(uintptr_t)mapping % ALIGNMENT;
  pthread_mutex_lock(&lock);
  reservations = realloc(reservations, (reservation_count + 1) * sizeof *reservations);
  reservations[reservation_count++] = (Reservation){mapping, start, bytes};
  pthread_mutex_unlock(&lock);
  return start;
}

static Reservation *entry_at(Reservation *entries, size_t count, const char *address) {
  for (Reservation *entry = entries; entry < entries + count; entry++)
    if (address >= entry->start && address < entry->start + entry->bytes) return entry;
  return NULL;
}

static Reservation *reservation_at(const char *address) { return entry_at(reservations, reservation_count, address); }

/* Release the reservation at `address`, and return its size. */
size_t release_addresses(void *address) {
  pthread_mutex_lock(&lock);
  Reservation *reservation = reservation_at(address);
  size_t bytes = reservation ? reservation->bytes : 0;
  if (reservation) {
    munmap(reservation->mapping, bytes + ALIGNMENT);
    *reservation = reservations[--reservation_count];
  }
  pthread_mutex_unlock(&lock);
  virtual_gpu_forget(address, bytes);
  return bytes;
}

int is_on_device(const void *address) {
  pthread_mutex_lock(&lock);
  int is_reserved = reservation_at(address) != NULL;
  pthread_mutex_unlock(&lock);
  return is_reserved;
}

/* Pinned host memory is ordinary memory. It is listed only so that `is_pinned`, which DDP asserts, is true of it. */
static Reservation *pinned;
static size_t pinned_count;

void pin(void *address, size_t bytes) {
  pthread_mutex_lock(&lock);
  pinned = realloc(pinned, (pinned_count + 1) * sizeof *pinned);
  pinned[pinned_count++] = (Reservation){address, address, bytes};
  pthread_mutex_unlock(&lock);
}

void unpin(void *address) {
  pthread_mutex_lock(&lock);
  Reservation *entry = entry_at(pinned, pinned_count, address);
  if (entry) *entry = pinned[--pinned_count];
  pthread_mutex_unlock(&lock);
}

int is_pinned(const void *address) {
  pthread_mutex_lock(&lock);
  int is_listed = entry_at(pinned, pinned_count, address) != NULL;
  pthread_mutex_unlock(&lock);
  return is_listed;
}
