// Gives torch's CUDA operators their values. torch's real CUDA host code runs first, "dry": it
// checks its arguments, allocates its outputs and makes its runtime calls, but its kernels do
// nothing. The CPU operator, on aliases of the same memory, is then queued on the stream in their
// place.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/from_blob.h>
#include <ATen/record_function.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>

#include "simulator.h"

namespace sim {
namespace {

using at::Tensor;
using c10::DispatchKey;
using c10::IValue;
using c10::cuda::CUDAStream;
using torch::jit::Stack;
using Names = std::set<std::string>;
using Outputs = std::vector<std::vector<Tensor>>;  // the tensors in each of an operator's results

// These need no kernel, and their copies are real.
const Names kUntouched = {"empty",          "empty_strided",       "resize_",    "set_",
                          "record_stream",  "_local_scalar_dense", "as_strided", "view",
                          "_reshape_alias", "_to_sparse"};
// The host reads what these kernels compute, so there can be no dry run.
const Names kWaiting = {
    "nonzero",    "masked_select",      "equal",    "_unique",          "_unique2",
    "unique_dim", "unique_consecutive", "bincount", "repeat_interleave"};
// These have no kernel of their own for CUDA, but launch one without the dispatcher.
const Names kComposite = {"copy_", "convolution", "convolution_backward"};

// No autograd, autocast, Python modes or profiler, whichever thread runs the stream's work.
struct PlainDispatch {
  c10::InferenceMode inference;
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(DispatchKey::BackendSelect),
                                        c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks};
  at::DisableRecordFunctionGuard unrecorded;
};

class DryRunGuard {
 public:
  explicit DryRunGuard(bool active) : before_(std::exchange(dry_run().active, active)) {}
  ~DryRunGuard() { dry_run().active = before_; }

 private:
  const bool before_;
};

// The alias owns nothing: as on a card, memory that is freed too early is used all the same.
Tensor host_alias(const Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  if (!tensor.is_cuda()) {  // a kernel takes a host scalar by value
    Tensor copy = tensor.clone();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
      copy.unsafeGetTensorImpl()->set_wrapped_number(true);
    return copy;
  }
  char* data = tensor.numel() ? host_address(tensor.const_data_ptr(), 1) : nullptr;
  Tensor alias = at::from_blob(data, tensor.sizes(), tensor.strides(),
                               at::TensorOptions().dtype(tensor.dtype()).device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> tensors;
  map_tensors(value, [&](const Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

CUDAStream stream_for(const Stack& arguments) {
  for (const IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().has_index())
      return c10::cuda::getCurrentCUDAStream(argument.toDevice().index());
    for (const Tensor& tensor : tensors_in(argument)) {
      if (tensor.defined() && tensor.is_cuda())
        return c10::cuda::getCurrentCUDAStream(tensor.get_device());
    }
  }
  return c10::cuda::getCurrentCUDAStream();
}

// Seeded by the CUDA generator's state, which the dry run then advances. A capture hides that
// state.
at::Generator host_generator(const IValue& given, c10::Device device) {
  static uint64_t captured = 0;
  if (c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None) {
    return at::detail::createCPUGenerator(++captured);
  }
  const at::Generator own =
      given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
  return at::detail::createCPUGenerator(own.current_seed() * 1000003 + own.get_offset() + 77);
}

void replace_generator(const c10::FunctionSchema& schema, Stack& arguments, c10::Device device) {
  if (const auto index = schema.argumentIndexWithName("generator")) {
    arguments[*index] = host_generator(arguments[*index], device);
  }
}

Stack on_host(const Stack& arguments) {
  const PlainDispatch guard;
  Stack aliases;
  for (const IValue& argument : arguments) {
    aliases.push_back(argument.isDevice() ? c10::Device(at::kCPU)
                                          : map_tensors(argument, host_alias));
  }
  return aliases;
}

// Aliases of the tensors that the dry run has made, and left at the end of the stack.
Outputs new_outputs(const c10::FunctionSchema& schema, const Stack& stack) {
  const PlainDispatch guard;
  Outputs outputs(schema.returns().size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (schema.returns()[i].alias_info()) continue;
    outputs[i] = tensors_in(map_tensors(stack[stack.size() - outputs.size() + i], host_alias));
  }
  return outputs;
}

bool divides_by_host_scalar(const std::string& name, const c10::FunctionSchema& schema,
                            const Stack& arguments) {
  if ((name != "div" && name != "div_") || schema.overload_name() != "Tensor") return false;
  const Tensor &dividend = arguments[0].toTensor(), &divisor = arguments[1].toTensor();
  return divisor.is_cpu() && !dividend.is_complex() && !divisor.is_complex();
}

// torch's CUDA kernel divides by a host scalar in this way, which rounds unlike its CPU kernel.
void multiply_by_reciprocal(const Stack& arguments, const Outputs& outputs) {
  const PlainDispatch guard;
  const Tensor& dividend = arguments[0].toTensor();
  const Tensor& result = outputs[0].empty() ? dividend : outputs[0][0];
  const double divisor = arguments[1].toTensor().item<double>();
  result.copy_(result.scalar_type() == at::kDouble
                   ? dividend.to(at::kDouble).mul(1 / divisor)
                   : dividend.to(at::kFloat).mul(1 / float(divisor)));
}

void call_on_host(const c10::OperatorHandle& op, Stack& stack) {
  const PlainDispatch guard;
  const std::string& name = op.schema().name();
  if ((name == "aten::_softmax" || name == "aten::_log_softmax") && stack[2].toBool()) {
    stack[0] = stack[0].toTensor().to(at::kFloat);  // the CPU has no half_to_float
    stack[2] = false;
  }
  op.callBoxed(stack);
}

void compute_outputs(const c10::OperatorHandle& op, Stack stack, const Outputs& outputs) {
  try {
    call_on_host(op, stack);
  } catch (const c10::Error& error) {
    throw std::runtime_error("the CPU's " + op.schema().name() + ": " +
                             error.what_without_backtrace());
  }
  const PlainDispatch guard;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::vector<Tensor> computed = tensors_in(stack[i]);
    for (size_t k = 0; k < outputs[i].size(); ++k) {
      const Tensor& output = outputs[i][k];
      if (output.defined() && computed[k].defined() && computed[k].numel())
        output.copy_(computed[k].reshape(output.sizes()));
    }
  }
}

void wait_and_call_on_host(const c10::OperatorHandle& op, const Stack& arguments, CUDAStream stream,
                           Stack& stack) {
  const DryRunGuard real_copies(false);
  c10::cuda::stream_synchronize(stream);
  Stack results = on_host(arguments);
  call_on_host(op, results);
  torch::jit::drop(stack, arguments.size());
  for (const IValue& result : results) {
    stack.push_back(map_tensors(result, [&](const Tensor& t) { return t.to(stream.device()); }));
  }
}

class SimulatedOperator : public c10::OperatorKernel {
 public:
  SimulatedOperator(c10::SafeKernelFunction real, std::string name)
      : real_(std::move(real)), name_(std::move(name)), waits_(kWaiting.count(name_)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    if (dry_run().active && !waits_) return real_.callBoxed(op, keys, stack);
    const c10::FunctionSchema& schema = op.schema();
    Stack given(stack->end() - schema.arguments().size(), stack->end());
    if (name_ == "copy_" && given[0].toTensor().device() != given[1].toTensor().device()) {
      return real_.callBoxed(op, keys, stack);
    }
    const CUDAStream stream = stream_for(given);
    if (waits_) return wait_and_call_on_host(op, given, stream, *stack);

    replace_generator(schema, given, stream.device());
    if (!run_dry(op, keys, stack)) return;  // a view, or nothing to do
    const bool by_reciprocal = divides_by_host_scalar(name_, schema, given);
    Work work = [op, by_reciprocal, arguments = on_host(given),
                 outputs = new_outputs(schema, *stack)] {
      by_reciprocal ? multiply_by_reciprocal(arguments, outputs)
                    : compute_outputs(op, arguments, outputs);
    };
    const c10::cuda::CUDAGuard guard(stream.device());  // stream 0 is the current device's
    C10_CUDA_CHECK(cudaError_t(enqueue(stream.stream(), std::move(work))));
  }

 private:
  // Returns whether it would have given the device any work.
  bool run_dry(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const DryRunGuard dry(true);
    const long before = dry_run().skipped;
    real_.callBoxed(op, keys, stack);
    return dry_run().skipped != before;
  }

  const c10::SafeKernelFunction real_;
  const std::string name_;
  const bool waits_;
};

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

// Never freed, or torch's own kernels would return.
torch::Library& new_library(DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
}

Tensor to_dense(const Tensor& sparse, std::optional<at::ScalarType>, std::optional<bool>) {
  return sparse.cpu().to_dense().to(sparse.device());
}

}  // namespace

extern "C" void sim_install() {
  IgnoreWarnings ignore;  // of the kernels that are overridden
  const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
  new_library(DispatchKey::SparseCUDA).impl("_to_dense", to_dense);
  torch::Library& library = new_library(DispatchKey::CUDA);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(full);
    if (!op || !full.name.starts_with("aten::")) continue;
    const std::string name = full.name.substr(strlen("aten::"));
    if (kUntouched.count(name)) continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::CUDA) && !kComposite.count(name)) continue;
    auto kernel = std::make_unique<SimulatedOperator>(
        op->getComputedKernelForDispatchKey(DispatchKey::CUDA), name);
    library.impl(c10::toString(full).c_str(),
                 torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

}  // namespace sim
