/* Puts the stand-in in the place of the real libraries, reads its settings, and ends a launch that it cannot serve. */
#include "stand_in.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Callers look functions up in these libraries by handle, which preloading alone would not catch. With the first two
   replaced, a driver that is installed on the machine is never loaded. */
static const char *const REPLACED[] = {"libcuda.so", "libnvidia-ml.so", "libcudart.so", "libcudnn.so"};

/* cuDNN's front end tries both runtimes, and refuses to find both. The machine may have the other one. */
static const char *const OTHER_RUNTIME = STACK_CUDA_VERSION < 13000 ? "libcudart.so.13" : "libcudart.so.12";

typedef void *Dlopen(const char *, int);

static Dlopen *real_dlopen(void) { return (Dlopen *)dlsym(RTLD_NEXT, "dlopen"); }

__attribute__((noinline)) static const char *own_path(void) {
  Dl_info library;
  dladdr((void *)own_path, &library);
  return library.dli_fname;
}

/* Return the position in REPLACED of the library at `path`, or -1. */
static int replaced_index(const char *path) {
  const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
  for (size_t index = 0; index < sizeof REPLACED / sizeof *REPLACED; index++)
    if (strncmp(name, REPLACED[index], strlen(REPLACED[index])) == 0) return index;
  return -1;
}

/* The last call must compile to a jump, as it does with -O2: glibc searches the RUNPATH of whoever called it. */
void *dlopen(const char *path, int flags) {
  if (path && strcmp(path, OTHER_RUNTIME) == 0) path = "/the virtual GPU has only the CUDA runtime of its torch";
  int index = path ? replaced_index(path) : -1;
  /* torch loads a wheel's library by its path so that others, which name it as a dependency, can be loaded. */
  if (index >= 2 && strchr(path, '/')) real_dlopen()(path, flags);
  return real_dlopen()(index < 0 ? path : own_path(), flags);
}

void *own_function(const char *name) { return dlsym(real_dlopen()(own_path(), RTLD_LAZY), name); }

const char *text_setting(const char *name) {
  char variable[80];
  snprintf(variable, sizeof variable, "REPRO_VIRTUAL_GPU_%s", name);
  const char *value = getenv(variable);
  if (!value) {
    fprintf(stderr, "The virtual GPU needs the variable %s.\n", variable);
    _exit(1);
  }
  return value;
}

long setting(const char *name) { return atol(text_setting(name)); }

/* Return whether device memory holds true values, because computing.py runs the CPU's kernels on it. */
int is_computing(void) { return setting("COMPUTING_DEVICES") > 0; }

/* The reason goes into a file, not into an error code, which the caller might catch and work around. */
void stop(const char *format, ...) {
  FILE *file = fopen(text_setting("STOP_FILE"), "w");
  va_list arguments;
  va_start(arguments, format);
  vfprintf(file ? file : stderr, format, arguments);
  va_end(arguments);
  fflush(NULL);
  raise(SIGURG); /* The rank writes its Python stack at this signal. */
  _exit(1);
}

void stop_at_unknown_call(const char *function) {
  stop("the virtual GPU does not know the CUDA call %s, so this needs a real GPU", function);
}

void *new_handle(void) {
  static uintptr_t last = 0x1000;
  return (void *)__sync_add_and_fetch(&last, 64);
}
