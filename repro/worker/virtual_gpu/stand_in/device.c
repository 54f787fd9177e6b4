/* The properties that the GPU reports. Compilers choose their kernels by these figures, and torch its workspaces. */
#include "stand_in.h"

#include <driver_types.h>
#include <stdio.h>
#include <string.h>

int device_count(void) { return is_computing() ? setting("COMPUTING_DEVICES") : 1; }

/* The driver and the runtime number their attributes alike. */
int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return setting("CAPABILITY") / 10;
    case cudaDevAttrComputeCapabilityMinor: return setting("CAPABILITY") % 10;
    case cudaDevAttrMultiProcessorCount: return setting("MULTIPROCESSORS");
    case cudaDevAttrMaxThreadsPerMultiProcessor: return setting("THREADS_PER_MULTIPROCESSOR");
    case cudaDevAttrMaxBlocksPerMultiprocessor: return setting("THREADS_PER_MULTIPROCESSOR") / 64;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return setting("SHARED_MEMORY_KIB") << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return (setting("SHARED_MEMORY_KIB") - 1) << 10;
    case cudaDevAttrL2CacheSize: return setting("L2_CACHE_MIB") << 20;
    case cudaDevAttrClockRate: return setting("CLOCK_MHZ") * 1000;
    case cudaDevAttrMemoryClockRate: return setting("MEMORY_CLOCK_MHZ") * 1000;
    case cudaDevAttrGlobalMemoryBusWidth: return setting("MEMORY_BUS_BITS");

    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY:
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrTotalConstantMemory:
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrCooperativeLaunch: return 1;
    default: return 0; /* The other attributes describe features, which this GPU lacks. */
  }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  /* Later releases of one major version append fields, which an older caller has no room for. */
  memset(properties, 0, offsetof(struct cudaDeviceProp, reservedSharedMemPerBlock));
  snprintf(properties->name, sizeof properties->name, "%s", text_setting("NAME"));
  properties->totalGlobalMem = setting("TOTAL_BYTES");
#define FIELD(field, attribute) properties->field = device_attribute(cudaDevAttr##attribute)
  FIELD(major, ComputeCapabilityMajor);
  FIELD(minor, ComputeCapabilityMinor);
  FIELD(multiProcessorCount, MultiProcessorCount);
  FIELD(warpSize, WarpSize);
  FIELD(sharedMemPerBlock, MaxSharedMemoryPerBlock);
  FIELD(sharedMemPerBlockOptin, MaxSharedMemoryPerBlockOptin);
  FIELD(sharedMemPerMultiprocessor, MaxSharedMemoryPerMultiprocessor);
  FIELD(reservedSharedMemPerBlock, ReservedSharedMemoryPerBlock);
  FIELD(regsPerBlock, MaxRegistersPerBlock);
  FIELD(regsPerMultiprocessor, MaxRegistersPerMultiprocessor);
  FIELD(maxThreadsPerBlock, MaxThreadsPerBlock);
  FIELD(maxThreadsPerMultiProcessor, MaxThreadsPerMultiProcessor);
  FIELD(maxBlocksPerMultiProcessor, MaxBlocksPerMultiprocessor);
  FIELD(maxThreadsDim[0], MaxBlockDimX);
  FIELD(maxThreadsDim[1], MaxBlockDimY);
  FIELD(maxThreadsDim[2], MaxBlockDimZ);
  FIELD(maxGridSize[0], MaxGridDimX);
  FIELD(maxGridSize[1], MaxGridDimY);
  FIELD(maxGridSize[2], MaxGridDimZ);
  FIELD(l2CacheSize, L2CacheSize);
  FIELD(memoryBusWidth, GlobalMemoryBusWidth);
  FIELD(totalConstMem, TotalConstantMemory);
  FIELD(unifiedAddressing, UnifiedAddressing);
  FIELD(concurrentKernels, ConcurrentKernels);
  FIELD(cooperativeLaunch, CooperativeLaunch);
#if STACK_CUDA_VERSION < 13000
  FIELD(clockRate, ClockRate);
  FIELD(memoryClockRate, MemoryClockRate);
#endif
  return 0;
}
ALSO_NAMED(cudaGetDeviceProperties_v2, cudaGetDeviceProperties)
