/* The CUDA driver, libcuda. Triton and nvFuser load and launch their kernels through it. */
#include "stand_in.h"

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801 };
enum { FUNCTION_MAX_THREADS_PER_BLOCK = 0, FUNCTION_REGISTERS = 4 };
enum { POINTER_ON_DEVICE = 3 };

static char the_context;

int cuGetErrorString(int error, const char **text) {
  *text = error == OUT_OF_MEMORY ? "out of memory" : "an error of the virtual GPU";
  return 0;
}
ALSO_NAMED(cuGetErrorName, cuGetErrorString)

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
  *function = own_function(name);
  if (status) *status = *function == NULL;
  return 0;
}

/* NVIDIA's own libraries reach the driver's private interface through this. NVRTC compiles well without it. */
int cuGetExportTable(const void **table) { *table = NULL; return NOT_SUPPORTED; }

/* The device and its context */

SKIPPED(cuInit)
SKIPPED(cuLogsRegisterCallback) /* torch only asks for the driver's log to add it to an error's message. */
SKIPPED(cuLogsUnregisterCallback)
SKIPPED(cuCtxSetCurrent)
SKIPPED(cuCtxSynchronize)
SKIPPED(cuCtxSetLimit)
SKIPPED(cuStreamSynchronize)
int cuDriverGetVersion(int *version) { *version = STACK_CUDA_VERSION; return 0; }
int cuDeviceGetCount(int *count) { *count = device_count(); return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
ALSO_NAMED(cuCtxGetDevice, cuDeviceGet)
ALSO_NAMED(cuCtxGetDevice_v2, cuDeviceGet)
int cuDeviceGetAttribute(int *value, int attribute) { *value = device_attribute(attribute); return 0; }
int cuCtxGetCurrent(void **context) { *context = &the_context; return 0; }
ALSO_NAMED(cuDevicePrimaryCtxRetain, cuCtxGetCurrent)
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *flags = 0; *active = 1; return 0; }
int cuCtxGetLimit(size_t *limit) { *limit = 1 << 30; return 0; }

/* Kernels */

CREATES_HANDLE(cuModuleLoad)
CREATES_HANDLE(cuModuleLoadData)
CREATES_HANDLE(cuModuleLoadDataEx)
CREATES_HANDLE(cuModuleGetFunction)
SKIPPED(cuModuleUnload)
SKIPPED(cuFuncSetAttribute)
SKIPPED(cuFuncSetCacheConfig)
SKIPPED(cuTensorMapEncodeTiled) /* Only a kernel reads the map that it writes. */
KERNEL(cuLaunchKernel)
KERNEL(cuLaunchKernelEx)
KERNEL(cuLaunchCooperativeKernel)

int cuFuncGetAttribute(int *value, int attribute) {
  *value = attribute == FUNCTION_MAX_THREADS_PER_BLOCK ? 1024 : attribute == FUNCTION_REGISTERS ? 32 : 0;
  return 0;
}

/* Callers count a kernel's parameters by asking for each until this error comes. */
int cuFuncGetParamInfo(void) { return INVALID_VALUE; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 8; return 0; }
int cuOccupancyMaxActiveClusters(int *clusters) { *clusters = 16; return 0; }

int cuPointerGetAttribute(void **value, int attribute, void *address) {
  if (attribute != POINTER_ON_DEVICE) stop_at_unknown_call("cuPointerGetAttribute");
  *value = address;
  return 0;
}

/* Virtual memory, for the allocator's expandable segments. The handle of an allocation is its size. */

int cuMemAddressReserve(void **address, size_t bytes) { *address = reserve_addresses(bytes); return 0; }
int cuMemAddressFree(void *address) { release_addresses(address); return 0; }
int cuMemCreate(size_t *handle, size_t bytes) { *handle = bytes; return take_memory(bytes) ? 0 : OUT_OF_MEMORY; }
int cuMemRelease(size_t handle) { return_memory(handle); return 0; }
int cuMemUnmap(void *address, size_t bytes) { virtual_gpu_forget(address, bytes); return 0; }
int cuMemGetAllocationGranularity(size_t *granularity) { *granularity = ALIGNMENT; return 0; }
SKIPPED(cuMemMap)
SKIPPED(cuMemSetAccess)
