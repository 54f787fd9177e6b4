/* A stand-in for the CUDA libraries, which counts device memory and runs no kernel.

   All the files here are linked into one library, which is preloaded into a rank. A function of the real libraries
   is either implemented here, listed here as safe to skip, or unknown. build.py generates the unknown ones, and a
   call to one of them ends the launch: to return success would leave its results unwritten.

   In the C calling conventions of Linux a function may leave out the trailing parameters that it does not use. */
#pragma once
#define _GNU_SOURCE
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* loader.c */
long setting(const char *name);
const char *text_setting(const char *name);
int is_computing(void);
_Noreturn void stop(const char *format, ...) __attribute__((format(printf, 1, 2)));
_Noreturn void stop_at_unknown_call(const char *function);
void *own_function(const char *name);
void *new_handle(void);

/* device.c */
int device_attribute(int attribute);
int device_count(void);

/* memory.c */
enum { ALIGNMENT = 2 << 20 };
int take_memory(size_t bytes);
void return_memory(size_t bytes);
size_t free_memory(void);
void *reserve_addresses(size_t bytes);
size_t release_addresses(void *address);
int is_on_device(const void *address);
void pin(void *address, size_t bytes);
void unpin(void *address);
int is_pinned(const void *address);

/* values.c */
enum { LARGEST_REAL_COPY = 1 << 20 };
void copy_bytes(void *target, const void *source, size_t bytes);
void fill_bytes(void *target, int value, size_t bytes);
void skip_kernel(void);

#pragma GCC visibility pop

void virtual_gpu_forget(const void *address, size_t bytes);

/* A function that returns nothing but a status, and has no effect on memory. */
#define SKIPPED(function) int function(void) { return 0; }

/* A function that would compute on the device, in memory that its caller has allocated. */
#define KERNEL(function) int function(void) { skip_kernel(); return 0; }

/* A function whose only result is an opaque handle, in its first parameter. */
#define CREATES_HANDLE(function) int function(void **handle) { *handle = new_handle(); return 0; }

/* Another name of a function in the same file, as another CUDA release spells it. */
#define ALSO_NAMED(name, function) extern __typeof(function) name __attribute__((alias(#function)));

#define UNKNOWN(function) __attribute__((weak)) void function(void) { stop_at_unknown_call(#function); }
