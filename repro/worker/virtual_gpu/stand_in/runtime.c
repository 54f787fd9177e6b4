/* The CUDA runtime, libcudart. The work of a device is finished as soon as it is asked for. */
#include "stand_in.h"

#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

/* Errors */

static __thread int last_error;

static int fail(int error) { return last_error = error; }

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(int error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  return error == cudaSuccess ? "no error" : "an error of the virtual GPU";
}
ALSO_NAMED(cudaGetErrorName, cudaGetErrorString)

/* The device */

static __thread int current_device;

int cudaSetDevice(int device) {
  if (device < 0 || device >= device_count()) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return 0;
}

int cudaRuntimeGetVersion(int *version) { *version = STACK_CUDA_VERSION; return 0; }
ALSO_NAMED(cudaDriverGetVersion, cudaRuntimeGetVersion)
int cudaGetDeviceCount(int *count) { *count = device_count(); return 0; }
int cudaGetDevice(int *device) { *device = current_device; return 0; }
int cudaDeviceGetAttribute(int *value, int attribute) { *value = device_attribute(attribute); return 0; }
SKIPPED(cudaDeviceSynchronize)

int cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags, int *status) {
  *function = own_function(name);
  if (status) *status = *function == NULL;
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, unsigned long long flags,
                                     int *status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

/* Memory */

int cudaMalloc(void **address, size_t bytes) {
  if (!take_memory(bytes)) return fail(cudaErrorMemoryAllocation);
  *address = bytes ? reserve_addresses(bytes) : NULL;
  return 0;
}

int cudaFree(void *address) { return_memory(release_addresses(address)); return 0; }

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = free_memory();
  *total_bytes = setting("TOTAL_BYTES");
  return 0;
}

int cudaHostAlloc(void **address, size_t bytes) {
  if (posix_memalign(address, 4096, bytes)) stop("the host has no memory left for %zu pinned bytes", bytes);
  pin(*address, bytes);
  return 0;
}
ALSO_NAMED(cudaMallocHost, cudaHostAlloc)
int cudaFreeHost(void *address) { unpin(address); free(address); return 0; }
int cudaHostRegister(void *address, size_t bytes) { pin(address, bytes); return 0; }
int cudaHostUnregister(void *address) { unpin(address); return 0; }

int cudaMemcpy(void *target, const void *source, size_t bytes) { copy_bytes(target, source, bytes); return 0; }
ALSO_NAMED(cudaMemcpyAsync, cudaMemcpy)
int cudaMemset(void *target, int value, size_t bytes) { fill_bytes(target, value, bytes); return 0; }
ALSO_NAMED(cudaMemsetAsync, cudaMemset)

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
  int on_device = is_on_device(address);
  attributes->type = is_pinned(address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  if (on_device) attributes->type = cudaMemoryTypeDevice;
  attributes->device = current_device;
  attributes->devicePointer = on_device ? address : NULL;
  attributes->hostPointer = on_device ? NULL : address;
  return 0;
}

/* Streams and events. Capturing a CUDA graph is unknown: replaying one would hide its kernels from values.c. */

CREATES_HANDLE(cudaStreamCreate)
CREATES_HANDLE(cudaStreamCreateWithFlags)
CREATES_HANDLE(cudaStreamCreateWithPriority)
CREATES_HANDLE(cudaEventCreate)
CREATES_HANDLE(cudaEventCreateWithFlags)
SKIPPED(cudaStreamDestroy)
SKIPPED(cudaStreamQuery)
SKIPPED(cudaStreamSynchronize)
SKIPPED(cudaStreamWaitEvent)
SKIPPED(cudaEventDestroy)
SKIPPED(cudaEventQuery)
SKIPPED(cudaEventRecord)
SKIPPED(cudaEventRecordWithFlags)
SKIPPED(cudaEventSynchronize)
SKIPPED(cudaThreadExchangeStreamCaptureMode)
SKIPPED(cudaProfilerStart)
SKIPPED(cudaProfilerStop)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }
int cudaStreamGetPriority(void *stream, int *priority) { *priority = 0; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = cudaStreamCaptureStatusNone; return 0; }
ALSO_NAMED(cudaStreamGetCaptureInfo, cudaStreamIsCapturing)
ALSO_NAMED(cudaStreamGetCaptureInfo_v2, cudaStreamIsCapturing)

/* Everything takes equally long, so an autotuner keeps its first choice. The time is long, so it does not repeat. */
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1000; return 0; }
ALSO_NAMED(cudaEventElapsedTime_v2, cudaEventElapsedTime)

/* Kernels */

CREATES_HANDLE(__cudaGetKernel)
void *__cudaRegisterFatBinary(void) { return new_handle(); }
SKIPPED(__cudaRegisterFatBinaryEnd)
SKIPPED(__cudaUnregisterFatBinary)
SKIPPED(__cudaRegisterFunction)
SKIPPED(__cudaRegisterVar)
SKIPPED(__cudaRegisterHostVar)
SKIPPED(__cudaPushCallConfiguration)
SKIPPED(cudaFuncSetAttribute)
SKIPPED(cudaFuncSetCacheConfig)
KERNEL(cudaLaunchKernel)
KERNEL(__cudaLaunchKernel)
KERNEL(cudaLaunchKernelExC)
KERNEL(cudaLaunchCooperativeKernel)

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = *block = (dim3){1, 1, 1};
  *shared_bytes = 0;
  *stream = NULL;
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 2; return 0; }
ALSO_NAMED(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cudaOccupancyMaxActiveBlocksPerMultiprocessor)

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  memset(attributes, 0, offsetof(struct cudaFuncAttributes, preferredShmemCarveout));
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = setting("CAPABILITY");
  return 0;
}
