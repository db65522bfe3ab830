// Stream capture, its rules, and graphs. A graph replays its nodes in the order of their capture.
#include <utility>

#include "runtime.h"

namespace sim {

using Graph = std::vector<Work>;
using Executable = std::shared_ptr<const Graph>;  // a queued launch outlives its handle

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  Stream* origin;
  std::unique_ptr<Graph> graph = std::make_unique<Graph>();
  bool invalid = false;
  std::set<Stream*> streams, unjoined;
};

namespace {

SIM_STATE(captures, std::set<std::shared_ptr<Capture>>)
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

cudaError_t fail_as_invalidated() {
  return fail(cudaErrorStreamCaptureInvalidated,
              "operation failed due to a previous error during capture");
}

cudaStreamCaptureStatus status_of(const Capture* capture) {
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture->invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

}  // namespace

bool any_capture() { return !captures().empty(); }
bool is_open(const std::shared_ptr<Capture>& capture) { return captures().count(capture); }

cudaError_t invalidate(Capture& capture, cudaError_t error, const std::string& why) {
  capture.invalid = true;
  return fail(error, why);
}

cudaError_t refuse_in(Capture& capture, const std::string& what) {
  return invalidate(capture, cudaErrorStreamCaptureUnsupported,
                    what + ": operation not permitted when stream is capturing");
}

cudaError_t refuse_in_any_capture(const char* what) {
  return any_capture() ? refuse_in(**captures().begin(), what) : cudaSuccess;
}

cudaError_t refuse_in_strict_capture(const char* what) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (const auto& capture : captures()) {
    if (capture->mode != cudaStreamCaptureModeRelaxed) return refuse_in(*capture, what);
  }
  return cudaSuccess;
}

cudaError_t add_node(Stream& stream, Work work) {
  Capture& capture = *stream.capture;
  if (capture.invalid) return fail_as_invalidated();
  capture.graph->push_back(std::move(work));
  if (&stream != capture.origin) capture.unjoined.insert(&stream);
  return cudaSuccess;
}

void add_dependency(const std::shared_ptr<Capture>& capture, Stream& waiting, Stream& recorded) {
  waiting.capture = capture;
  capture->streams.insert(&waiting);
  const bool takes_over = &waiting != &recorded && capture->unjoined.erase(&recorded);
  if (takes_over && &waiting != capture->origin) capture->unjoined.insert(&waiting);
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  SIM_CALL();
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  SIM_CALL();
  static unsigned long long last_id = 0;
  Stream& stream = stream_of(handle);
  if (is_default(handle) || stream.capture)
    return fail(cudaErrorStreamCaptureUnsupported, "this stream cannot begin a capture");
  stream.capture = std::make_shared<Capture>(Capture{++last_id, mode, &stream});
  stream.capture->streams.insert(&stream);
  captures().insert(stream.capture);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  SIM_CALL();
  *graph = nullptr;
  const auto capture = stream_of(handle).capture;
  if (!capture) return fail(cudaErrorIllegalState, "no capture to end");
  for (Stream* stream : capture->streams) stream->capture = nullptr;
  captures().erase(capture);
  if (capture->invalid) return fail_as_invalidated();
  if (!capture->unjoined.empty())
    return fail(cudaErrorStreamCaptureUnjoined, "capturing stream has unjoined work");
  *graph = cudaGraph_t(capture->graph.release());
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  SIM_CALL();
  *status = status_of(stream_of(handle).capture.get());
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  SIM_CALL();
  // The nodes have no edges here. Calls that would follow one are missing.
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  const Capture* capture = stream_of(handle).capture.get();
  *status = status_of(capture);
  if (capture && id) *id = capture->id;
  if (capture && graph) *graph = cudaGraph_t(capture->graph.get());
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  SIM_CALL();
  if (nodes) return not_simulated("the nodes of a graph");
  *count = reinterpret_cast<Graph*>(graph)->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  SIM_CALL();
  *executable = cudaGraphExec_t(new Executable(new Graph(*reinterpret_cast<Graph*>(graph))));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  SIM_CALL();
  return push(stream_of(stream), [graph = *reinterpret_cast<Executable*>(executable)] {
    for (const Work& node : *graph) node();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  SIM_CALL();
  delete reinterpret_cast<Graph*>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  SIM_CALL();
  delete reinterpret_cast<Executable*>(executable);
  return cudaSuccess;
}

}  // extern "C"
}  // namespace sim
