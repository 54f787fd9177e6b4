/* cuBLAS and cuBLASLt. torch allocates their workspaces itself, so those are counted. */
#include "stand_in.h"

#include <string.h>

enum { HEURISTIC_RESULT_BYTES = 96 };

CREATES_HANDLE(cublasCreate_v2)
SKIPPED(cublasDestroy_v2)
SKIPPED(cublasSetStream_v2)
SKIPPED(cublasSetWorkspace_v2)
SKIPPED(cublasSetMathMode)
SKIPPED(cublasSetPointerMode_v2)
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return 0; }
ALSO_NAMED(cublasGetMathMode, cublasGetPointerMode_v2)

KERNEL(cublasGemmEx)
KERNEL(cublasGemmStridedBatchedEx)
KERNEL(cublasSgemmEx)
KERNEL(cublasDotEx) /* torch asks for the dot product in device memory, so the host does not read it. */

#define PRODUCTS(type) \
  KERNEL(cublas##type##gemm_v2) KERNEL(cublas##type##gemmStridedBatched) KERNEL(cublas##type##gemv_v2)
PRODUCTS(S)
PRODUCTS(D)
PRODUCTS(C)
PRODUCTS(Z)
KERNEL(cublasSdot_v2)
KERNEL(cublasDdot_v2)

CREATES_HANDLE(cublasLtCreate)
SKIPPED(cublasLtDestroy)
KERNEL(cublasLtMatmul)

#define DESCRIPTOR(name) CREATES_HANDLE(name##Create) SKIPPED(name##SetAttribute) SKIPPED(name##Destroy)
DESCRIPTOR(cublasLtMatmulDesc)
DESCRIPTOR(cublasLtMatrixLayout)
DESCRIPTOR(cublasLtMatmulPreference)

/* There is always one algorithm, which needs no workspace. */
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *result_count) {
  memset(results, 0, HEURISTIC_RESULT_BYTES);
  *result_count = 1;
  return 0;
}
