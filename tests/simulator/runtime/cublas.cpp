// cuBLAS's products, which compute nothing: the operators supply the values. Parameters that go
// unused are left out.
#include "runtime.h"

namespace sim {
namespace {

int skip_product(const char* name) {
  if (has_values() && !dry_run().active)
    return not_simulated(std::string(name) + " outside any operator");
  SIM_COUNT("launches", 1);
  ++dry_run().skipped;
  return 0;
}

}  // namespace

#define PRODUCT(name)           \
  int name() {                  \
    SIM_CALL();                 \
    return skip_product(#name); \
  }
#define PRODUCT_OF_EACH_TYPE(name) \
  PRODUCT(cublasS##name) PRODUCT(cublasD##name) PRODUCT(cublasC##name) PRODUCT(cublasZ##name)

extern "C" {

PRODUCT_OF_EACH_TYPE(gemm_v2)
PRODUCT_OF_EACH_TYPE(gemmStridedBatched)
PRODUCT_OF_EACH_TYPE(gemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)
PRODUCT(cublasCdotc_v2)
PRODUCT(cublasCdotu_v2)
PRODUCT(cublasZdotc_v2)
PRODUCT(cublasZdotu_v2)
PRODUCT(cublasDotEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasLtMatmul)

SIM_ACCEPT(cublasDestroy_v2)
SIM_ACCEPT(cublasGetMathMode)        // only ever handed back to its setter
SIM_ACCEPT(cublasGetPointerMode_v2)  // likewise
SIM_ACCEPT(cublasSetMathMode)
SIM_ACCEPT(cublasSetPointerMode_v2)
SIM_ACCEPT(cublasSetSmCountTarget)
SIM_ACCEPT(cublasSetStream_v2)
SIM_ACCEPT(cublasSetWorkspace_v2)
SIM_ACCEPT(cublasLtMatmulDescCreate)
SIM_ACCEPT(cublasLtMatmulDescDestroy)
SIM_ACCEPT(cublasLtMatmulDescSetAttribute)
SIM_ACCEPT(cublasLtMatmulPreferenceCreate)
SIM_ACCEPT(cublasLtMatmulPreferenceDestroy)
SIM_ACCEPT(cublasLtMatmulPreferenceSetAttribute)
SIM_ACCEPT(cublasLtMatrixLayoutCreate)
SIM_ACCEPT(cublasLtMatrixLayoutDestroy)
SIM_ACCEPT(cublasLtMatrixLayoutSetAttribute)

// torch keeps a workspace for each handle, so no two are equal.
int cublasCreate_v2(void** handle) {
  SIM_CALL();
  *handle = new char;
  return refuse_in_strict_capture(__func__);
}

int cublasLtCreate(void** handle) {
  *handle = new char;
  return 0;
}

size_t cublasLtGetVersion() { return CUDA_VERSION * 10; }

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                   int* found) {
  *found = 1;
  return 0;
}

}  // extern "C"
}  // namespace sim
