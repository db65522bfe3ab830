// NCCL for one rank, where every collective is a copy. Trailing parameters that go unused are left
// out, and a communicator holds nothing.
#include "runtime.h"

namespace sim {
namespace {

int collective(const void* from, void* to, size_t count, int type, cudaStream_t stream) {
  SIM_CALL();
  constexpr size_t kBytes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // by ncclDataType_t
  return from == to ? cudaSuccess : copy(to, from, count * kBytes[type], stream_of(stream));
}

}  // namespace

extern "C" {

SIM_ACCEPT(ncclGetUniqueId)
SIM_ACCEPT(ncclGroupStart)
SIM_ACCEPT(ncclGroupEnd)
SIM_ACCEPT(ncclCommAbort)
SIM_ACCEPT(ncclCommDestroy)
SIM_ACCEPT(ncclCommFinalize)

int ncclGetVersion(int* version) {
  *version = 22800;
  return 0;
}

const char* ncclGetErrorString(int error) { return cudaGetErrorString(cudaError_t(error)); }
const char* ncclGetLastError() { return cudaGetErrorString(cudaErrorUnknown); }

int ncclCommInitRankConfig(void** communicator, int ranks) {
  *communicator = new char;
  return ranks == 1 ? cudaSuccess : not_simulated("several NCCL ranks");
}

int ncclCommSplit(void*, int, int, void** communicator) {
  return ncclCommInitRankConfig(communicator, 1);
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

int ncclCommCount(void*, int* ranks) {
  *ranks = 1;
  return 0;
}

int ncclCommUserRank(void*, int* rank) {
  *rank = 0;
  return 0;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int, void*,
                  cudaStream_t stream) {
  return collective(from, to, count, type, stream);
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int, void*,
                      cudaStream_t stream) {
  return collective(from, to, count, type, stream);
}

int ncclAllGather(const void* from, void* to, size_t count, int type, void*, cudaStream_t stream) {
  return collective(from, to, count, type, stream);
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int, void*,
                  cudaStream_t stream) {
  return collective(from, to, count, type, stream);
}

int ncclBcast(void* values, size_t count, int type, int, void*, cudaStream_t stream) {
  return collective(values, values, count, type, stream);
}

}  // extern "C"
}  // namespace sim
