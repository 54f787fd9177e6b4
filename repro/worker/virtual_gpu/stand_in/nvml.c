/* NVML, through which torch counts the devices and fills in its out-of-memory message. */
#include "stand_in.h"

SKIPPED(nvmlInit)
SKIPPED(nvmlInit_v2)
SKIPPED(nvmlShutdown)
int nvmlDeviceGetCount_v2(unsigned *count) { *count = device_count(); return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = STACK_CUDA_VERSION; return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { *device = new_handle(); return 0; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { *count = 0; return 0; }

/* torch looks these up at its start. There is no NVML here for build.py to take their names from. */
UNKNOWN(nvmlDeviceGetNvLinkRemoteDeviceType)
UNKNOWN(nvmlDeviceGetNvLinkRemotePciInfo_v2)
UNKNOWN(nvmlDeviceGetGpuFabricInfoV)
