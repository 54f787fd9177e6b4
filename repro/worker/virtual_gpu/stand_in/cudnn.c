/* cuDNN. Every graph is supported, by one engine that needs no workspace. Real engines may need some, which is why
   findings say that cuDNN's workspaces are not counted. Recurrent networks are unknown: their reserve space is most
   of their memory. */
#include "stand_in.h"

#include <cudnn_version.h>

/* From cudnn_graph.h, which cannot be included without declaring every function. */
enum {
  HEURISTIC_RESULTS = 202,
  CONFIGURATION_ENGINE = 300,
  CONFIGURATION_KNOB_CHOICES = 302,
  CONFIGURATION_WORKSPACE_SIZE = 303,
  CONFIGURATION_SHARED_MEMORY_USED = 304,
  PLAN_CONFIGURATION = 401,
  PLAN_WORKSPACE_SIZE = 402,
  GRAPH_ENGINE_COUNT = 802,
  ENGINE_INDEX = 1301,
  ENGINE_KNOBS = 1302,
  ENGINE_NUMERICAL_NOTES = 1303,
  ENGINE_LAYOUTS = 1304,
  ENGINE_BEHAVIOR_NOTES = 1305,
};

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return STACK_CUDA_VERSION; }
const char *cudnnGetErrorString(void) { return "an error of the virtual GPU"; }
void cudnnGetLastErrorString(char *text, size_t capacity) { if (capacity) *text = '\0'; }

int cudnnGetProperty(int property, int *value) {
  *value = property == 0 ? CUDNN_MAJOR : property == 1 ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
  return 0;
}

CREATES_HANDLE(cudnnCreate)
SKIPPED(cudnnDestroy)
SKIPPED(cudnnSetStream)
int cudnnGetStream(void *handle, void **stream) { *stream = NULL; return 0; }

/* Graphs: convolutions and attention */

int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = new_handle(); return 0; }
SKIPPED(cudnnBackendDestroyDescriptor)
SKIPPED(cudnnBackendSetAttribute)
SKIPPED(cudnnBackendFinalize)
KERNEL(cudnnBackendExecute)

int cudnnBackendGetAttribute(void *descriptor, int attribute, int type, int64_t capacity, int64_t *count, void *values) {
  int64_t available = 1;
  int has_room = values && capacity > 0;
  switch (attribute) {
    case HEURISTIC_RESULTS:
    case CONFIGURATION_ENGINE:
    case PLAN_CONFIGURATION:
      break; /* The caller made the descriptors that would be filled in. */
    case CONFIGURATION_KNOB_CHOICES:
    case ENGINE_KNOBS:
    case ENGINE_NUMERICAL_NOTES:
    case ENGINE_LAYOUTS:
    case ENGINE_BEHAVIOR_NOTES:
      available = 0;
      break;
    case GRAPH_ENGINE_COUNT:
      if (has_room) *(int64_t *)values = 1;
      break;
    case CONFIGURATION_WORKSPACE_SIZE:
    case PLAN_WORKSPACE_SIZE:
    case ENGINE_INDEX:
      if (has_room) *(int64_t *)values = 0;
      break;
    case CONFIGURATION_SHARED_MEMORY_USED:
      if (has_room) *(int32_t *)values = 0;
      break;
    default:
      stop("the virtual GPU does not know attribute %d of the CUDA call cudnnBackendGetAttribute", attribute);
  }
  if (count) *count = available;
  return 0;
}

/* Batch normalization */

CREATES_HANDLE(cudnnCreateTensorDescriptor)
SKIPPED(cudnnDestroyTensorDescriptor)
SKIPPED(cudnnSetTensorNdDescriptor)
KERNEL(cudnnBatchNormalizationForwardInference)
KERNEL(cudnnBatchNormalizationForwardTrainingEx)
KERNEL(cudnnBatchNormalizationBackwardEx)

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *handle, int mode, int operations, void *x, void *z,
                                                             void *y, void *scale, void *activation, size_t *bytes) {
  *bytes = 0;
  return 0;
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *handle, int mode, int operations, void *x, void *y,
                                                      void *dy, void *dz, void *dx, void *scale, void *activation,
                                                      size_t *bytes) {
  *bytes = 0;
  return 0;
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *handle, int mode, int operations, void *activation,
                                                         void *x, size_t *bytes) {
  *bytes = 0;
  return 0;
}
