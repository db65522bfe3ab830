// What every call needs: the settings, the counts and the errors.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <utility>

#include "runtime.h"

namespace sim {
namespace {

SIM_STATE(counts, std::map<std::string, long>)
SIM_STATE(messages, std::set<std::string>)  // a caller may keep an error's text for ever
SIM_STATE(pending_fault, std::string)
thread_local cudaError_t last_error = cudaSuccess;
thread_local const char* last_message = "";

std::string variable(const char* name, const char* otherwise) {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

Mode read_mode() {
  const std::string name = variable("SIM_MODE", "lazy");
  if (name == "lazy") return Mode::kLazy;
  if (name == "eager") return Mode::kEager;
  if (name == "null") return Mode::kNull;
  print("SIM_MODE must be lazy, eager or null, not " + name);
  _Exit(2);
}

}  // namespace

SIM_STATE(mutex, std::recursive_mutex)

const Settings& settings() {
  static const Mode mode = read_mode();
  static const Settings all = {mode, std::stoi(variable("SIM_DEVICES", "1")),
                               std::stoul(variable("SIM_GB", mode == Mode::kNull ? "80" : "4"))
                                   << 30,
                               getenv("SIM_TRACE") != nullptr};
  return all;
}

long& counter(const char* name) { return counts()[name]; }

void print(const std::string& message) { fprintf(stderr, "[sim] %.600s\n", message.c_str()); }

cudaError_t fail(cudaError_t error, const std::string& why) {
  const std::lock_guard lock(mutex());
  if (settings().trace) print(why);
  last_message = messages().insert("[sim] " + why).first->c_str();
  return last_error = error;
}

void record_fault(const std::string& why) {
  const std::lock_guard lock(mutex());
  print("FAULT " + why);
  if (pending_fault().empty()) pending_fault() = why;
}

cudaError_t report_fault() {
  if (pending_fault().empty()) return cudaSuccess;
  return fail(cudaErrorIllegalAddress, std::exchange(pending_fault(), ""));
}

cudaError_t not_simulated(const std::string& what) {
  record_fault("not simulated: " + what);
  return fail(cudaErrorNotSupported, "not simulated: " + what);
}

DryRun& dry_run() {
  thread_local DryRun state;
  return state;
}

extern "C" {

// The counts since the last call, as JSON.
const char* sim_counts() {
  const std::lock_guard lock(mutex());
  thread_local std::string json;
  std::string entries;
  for (auto& [name, count] : counts()) {
    if (!count) continue;
    entries += (entries.empty() ? "\"" : ",\"") + name + "\":" + std::to_string(count);
    count = 0;
  }
  json = "{" + entries + "}";
  return json.c_str();
}

int sim_missing_call(const char* name) { return not_simulated(name); }

cudaError_t cudaGetLastError() {
  SIM_CALL();
  return std::exchange(last_error, cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  SIM_CALL();
  return last_error;
}

const char* cudaGetErrorString(cudaError_t error) { return error ? last_message : "no error"; }
const char* cudaGetErrorName(cudaError_t error) {
  return error ? "cudaErrorSimulated" : "cudaSuccess";
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

SIM_ACCEPT(cuLogsRegisterCallback)
SIM_ACCEPT(cuLogsUnregisterCallback)

}  // extern "C"
}  // namespace sim
