// Streams and events, and when their work runs. torch's streams are all non-blocking, so the
// default stream orders no other.
#include <chrono>

#include "runtime.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kQueueLength = 1024;
// Lazy work that an event is polled for must run in the end, or a loop that polls would not.
constexpr int kPollsBeforeRunning = 50;

// The first are the devices' default streams. None is freed, since an event may still name it.
std::deque<Stream>& streams() {
  static auto* const all = [] {
    auto* defaults = new std::deque<Stream>;
    for (int device = 0; device < settings().devices; ++device) defaults->push_back({device});
    return defaults;
  }();
  return *all;
}

struct Event {
  Stream* stream = nullptr;
  uint64_t position = 0;
  int polls = 0;
  std::shared_ptr<Capture> capture;
  std::shared_ptr<Clock::time_point> time = std::make_shared<Clock::time_point>();

  bool is_done() const { return !stream || stream->done >= position; }
};

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

void run_until(Stream& stream, uint64_t position) {
  while (stream.done < position && !stream.queue.empty()) {
    const Work work = std::move(stream.queue.front());
    stream.queue.pop_front();
    try {
      work();
    } catch (const std::exception& error) {
      record_fault(error.what());
    }
    ++stream.done;
  }
  stream.asleep = false;
}

cudaError_t refuse_if_captured(const Event& event, const char* call) {
  if (!event.capture) return refuse_in_strict_capture(call);
  return invalidate(*event.capture, cudaErrorCapturedEvent,
                    std::string(call) + " of an event recorded in a capture");
}

}  // namespace

bool is_default(cudaStream_t handle) {
  return !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
}

Stream& stream_of(cudaStream_t handle) {
  return is_default(handle) ? streams()[current_device] : *reinterpret_cast<Stream*>(handle);
}

cudaError_t push(Stream& stream, Work work) {
  has_context = true;
  if (stream.capture) return add_node(stream, std::move(work));
  stream.queue.push_back(std::move(work));
  ++stream.queued;
  if (settings().mode != Mode::kLazy && !stream.asleep) {
    run_until(stream, stream.queued);
  } else if (stream.queue.size() > kQueueLength) {  // a full queue blocks the host
    run_until(stream, stream.queued - kQueueLength / 2);
  }
  return cudaSuccess;
}

int enqueue(void* stream, Work work) {
  const std::lock_guard lock(mutex());
  return push(stream_of(cudaStream_t(stream)), std::move(work));
}

cudaError_t synchronize(Stream& stream) {
  if (stream.capture) return refuse_in(*stream.capture, "synchronize");
  run_until(stream, stream.queued);
  return report_fault();
}

void finish_device(int device) {
  for (Stream& stream : streams()) {
    if (stream.device == device) run_until(stream, stream.queued);
  }
}

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  SIM_CALL();
  SIM_TRY(refuse_in_any_capture(__func__));
  finish_device(current_device);
  return report_fault();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int priority) {
  SIM_CALL();
  if (flags != cudaStreamNonBlocking) return not_simulated("a blocking stream");
  streams().push_back({current_device, priority});
  *handle = cudaStream_t(&streams().back());
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

SIM_ACCEPT(cudaStreamDestroy)

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  const std::lock_guard lock(mutex());
  *priority = stream_of(handle).priority;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  SIM_CALL();
  SIM_TRY(refuse_in_strict_capture(__func__));
  return synchronize(stream_of(handle));
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  SIM_CALL();
  return synchronize(stream_of(handle));
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream_handle, cudaEvent_t event_handle,
                                unsigned flags) {
  SIM_CALL();
  if (flags) return not_simulated("a wait for an external event");
  const Event& event = event_of(event_handle);
  Stream& stream = stream_of(stream_handle);
  if (!event.stream) return cudaSuccess;
  if (is_open(event.capture)) {
    if (is_default(stream_handle))
      return refuse_in(*event.capture, "the default stream waiting for a captured event");
    add_dependency(event.capture, stream, *event.stream);
    return cudaSuccess;
  }
  if (stream.capture) {
    return invalidate(*stream.capture, cudaErrorStreamCaptureIsolation,
                      "dependency created on uncaptured work in another stream");
  }
  return push(stream,
              [other = event.stream, position = event.position] { run_until(*other, position); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  SIM_CALL();
  *handle = cudaEvent_t(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  SIM_CALL();
  delete &event_of(handle);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event_handle, cudaStream_t stream_handle) {
  SIM_CALL();
  Event& event = event_of(event_handle);
  Stream& stream = stream_of(stream_handle);
  event.stream = &stream;
  event.capture = stream.capture;
  event.polls = 0;
  if (event.capture) return cudaSuccess;
  SIM_TRY(push(stream, [time = event.time] { *time = Clock::now(); }));
  event.position = stream.queued;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return flags ? not_simulated("an external event") : cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  SIM_CALL();
  Event& event = event_of(handle);
  SIM_TRY(refuse_if_captured(event, __func__));
  if (event.stream && ++event.polls > kPollsBeforeRunning) run_until(*event.stream, event.position);
  return event.is_done() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  SIM_CALL();
  const Event& event = event_of(handle);
  SIM_TRY(refuse_if_captured(event, __func__));
  if (event.stream) run_until(*event.stream, event.position);
  return report_fault();
}

// The host's time, so that benchmarks can be rehearsed. It says nothing of a card's.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  SIM_CALL();
  const Event &start = event_of(from), &end = event_of(to);
  if (!start.is_done() || !end.is_done()) return fail(cudaErrorNotReady, "device not ready");
  *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
  return cudaSuccess;
}

}  // extern "C"
}  // namespace sim
