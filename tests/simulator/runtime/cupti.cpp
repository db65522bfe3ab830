// Enough of CUPTI's activity API for torch.profiler to list launches and copies.
#include <cupti_activity.h>
#include <cupti_version.h>

#include <chrono>
#include <cstring>
#include <utility>

#include "runtime.h"

namespace sim {
namespace {

union Record {
  CUpti_ActivityKernel9 launch;
  CUpti_ActivityMemcpy6 copy;
  char room[512];  // for the fields that a newer profiler reads
};

SIM_STATE(records, std::vector<Record>)
bool enabled = false;
CUpti_TimestampCallbackFunc timestamp = [] {
  return uint64_t(std::chrono::system_clock::now().time_since_epoch().count());
};
CUpti_BuffersCallbackRequestFunc request_buffer;
CUpti_BuffersCallbackCompleteFunc complete_buffer;
uint8_t* buffer = nullptr;
size_t buffer_bytes = 0;

void borrow_buffer() {
  size_t most_records;
  if (!buffer) request_buffer(&buffer, &buffer_bytes, &most_records);
}

// Null if the profiler would not see this work.
template <class Activity>
Activity* add_record(const Stream& stream, CUpti_ActivityKind kind) {
  if (!enabled || stream.capture) return nullptr;
  borrow_buffer();  // Kineto flushes only once it has lent one
  auto* activity = static_cast<Activity*>(memset(&records().emplace_back(), 0, sizeof(Record)));
  activity->kind = kind;
  activity->start = timestamp();
  activity->end = activity->start + 100;  // made up
  activity->correlationId = records().size();
  return activity;
}

}  // namespace

void profile_launch(const Stream& stream, const char* kernel) {
  auto* launch = add_record<CUpti_ActivityKernel9>(stream, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  if (!launch) return;
  launch->name = kernel;
  launch->gridX = launch->gridY = launch->gridZ = 1;
  launch->blockX = launch->blockY = launch->blockZ = 1;
}

void profile_copy(const Stream& stream, Direction direction) {
  auto* copy = add_record<CUpti_ActivityMemcpy6>(stream, CUPTI_ACTIVITY_KIND_MEMCPY);
  if (!copy) return;
  copy->copyKind = direction == Direction::kToDevice ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                   : direction == Direction::kToHost ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                                                     : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
}

extern "C" {

SIM_ACCEPT(cuptiActivityEnableCudaEventDeviceTimestamps)
SIM_ACCEPT(cuptiActivityEnableDriverApi)
SIM_ACCEPT(cuptiActivityEnableRuntimeApi)
SIM_ACCEPT(cuptiActivityPopExternalCorrelationId)
SIM_ACCEPT(cuptiActivityPushExternalCorrelationId)
SIM_ACCEPT(cuptiActivitySetAttribute)
SIM_ACCEPT(cuptiEnableCallback)
SIM_ACCEPT(cuptiEnableDomain)
SIM_ACCEPT(cuptiFinalize)
SIM_ACCEPT(cuptiSubscribe)
SIM_ACCEPT(cuptiUnsubscribe)

CUptiResult cuptiGetVersion(uint32_t* version) {
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  *text = cudaGetErrorString(cudaError_t(result));
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc callback) {
  timestamp = callback;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  request_buffer = request;
  complete_buffer = complete;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) enabled = true;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  if (kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) enabled = false;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  *dropped = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* filled, size_t bytes, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + sizeof(Record) : filled;
  if (next >= filled + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  const std::lock_guard lock(mutex());
  const std::vector<Record> all = std::exchange(records(), {});
  for (size_t done = 0; done < all.size();) {
    borrow_buffer();
    const size_t count = std::min(all.size() - done, buffer_bytes / sizeof(Record));
    memcpy(buffer, &all[done], count * sizeof(Record));
    complete_buffer(nullptr, 0, std::exchange(buffer, nullptr), buffer_bytes,
                    count * sizeof(Record));
    done += count;
  }
  return CUPTI_SUCCESS;
}

}  // extern "C"
}  // namespace sim
