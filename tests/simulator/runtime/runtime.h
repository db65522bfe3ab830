// What the files of the runtime share. One lock guards all of their state.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "../simulator.h"

// Other libraries call in before this one's globals are constructed and after they are destroyed.
// So state is reached through a function, is made at first use, and is never freed.
#define SIM_STATE(name, ...)                      \
  __VA_ARGS__& name() {                           \
    static auto* const state = new __VA_ARGS__(); \
    return *state;                                \
  }

#define SIM_COUNT(name, amount)                \
  do {                                         \
    static long& total = ::sim::counter(name); \
    total += amount;                           \
  } while (false)

// Opens a call that is counted and traced.
#define SIM_CALL()                                     \
  const std::lock_guard lock(::sim::mutex());          \
  if (::sim::settings().trace) ::sim::print(__func__); \
  SIM_COUNT(__func__, 1)

#define SIM_TRY(call) \
  if (const cudaError_t error = (call)) return error

// Defines a call that only sets what no result here depends on, whatever its declaration.
#define SIM_ACCEPT(name)              \
  int accept_##name() __asm__(#name); \
  int accept_##name() { return 0; }

namespace sim {

// calls.cpp

enum class Mode { kLazy, kEager, kNull };
struct Settings {
  Mode mode;
  int devices;
  size_t memory_bytes;
  bool trace;
};
const Settings& settings();
inline bool has_values() { return settings().mode != Mode::kNull; }

std::recursive_mutex& mutex();
long& counter(const char* name);
void print(const std::string& message);

// Makes `error` this thread's last, with `why` as its text, and returns it.
cudaError_t fail(cudaError_t error, const std::string& why);
// A fault is reported at the next wait. Unlike a card's it is not sticky, so later tests still run.
void record_fault(const std::string& why);
cudaError_t report_fault();
// Fails, and is a fault as well, in case the caller does not look.
cudaError_t not_simulated(const std::string& what);

// devices.cpp

inline thread_local int current_device = 0;
inline thread_local bool has_context = false;

// streams.cpp

struct Capture;

struct Stream {
  int device = 0, priority = 0;
  std::deque<Work> queue;
  uint64_t queued = 0, done = 0;
  bool asleep = false;  // after torch.cuda._sleep, even eager work waits
  std::shared_ptr<Capture> capture;
};

bool is_default(cudaStream_t handle);
Stream& stream_of(cudaStream_t handle);
cudaError_t push(Stream& stream, Work work);
cudaError_t synchronize(Stream& stream);
void finish_device(int device);

// graphs.cpp

bool any_capture();
// Fails the call, and with it the capture.
cudaError_t invalidate(Capture& capture, cudaError_t error, const std::string& why);
cudaError_t refuse_in(Capture& capture, const std::string& what);
cudaError_t refuse_in_any_capture(const char* what);
// For the calls that only a capture in the relaxed mode tolerates.
cudaError_t refuse_in_strict_capture(const char* what);
cudaError_t add_node(Stream& stream, Work work);
bool is_open(const std::shared_ptr<Capture>& capture);
// `waiting` waits for an event that was captured on `recorded`: a fork or a join.
void add_dependency(const std::shared_ptr<Capture>& capture, Stream& waiting, Stream& recorded);

// memory.cpp

enum class Direction { kToDevice, kToHost, kWithinDevices };
cudaError_t copy(void* to, const void* from, size_t bytes, Stream& stream);

// cupti.cpp

void profile_launch(const Stream& stream, const char* kernel);
void profile_copy(const Stream& stream, Direction direction);

}  // namespace sim
