#include "torch/native.h"

#include <dlfcn.h>

#include <cstdint>
#include <tuple>

namespace chanwise::torch::native {
namespace {

// Each of these types is laid out and passed like PyTorch's. A destructor of its own makes a type travel by address.

// NOLINTBEGIN(modernize-use-equals-default)
struct Tensor {  // at::Tensor, to which a TensorHandle points. Here it counts no references.
  void* impl;
  ~Tensor() {}
};
struct SymInt {  // c10::SymInt, which holds a number of ordinary size as it is
  Int value;
  ~SymInt() {}
};
// NOLINTEND(modernize-use-equals-default)

struct Ints {  // c10::IntArrayRef, and c10::SymIntArrayRef
  const Int* data;
  std::size_t size;

  Ints(const auto& values) : data(std::to_address(values.begin())), size(values.size()) {}
};

struct TorchDevice {  // c10::Device
  std::int8_t type;
  std::int8_t index;
};

using Choice = std::optional<std::int8_t>;  // of a c10::ScalarType, Layout or MemoryFormat
using EmptyStrided = Tensor(Ints, Ints, Choice, Choice, std::optional<TorchDevice>, std::optional<bool>);

constexpr std::int8_t contiguous_format = 0;      // c10::MemoryFormat
constexpr int onednn = 8, onednn_transposed = 9;  // at::native::ConvBackend
constexpr int convolutions = 1;                   // at::Float32Op

const Tensor& tensor_at(TensorHandle handle) { return *reinterpret_cast<const Tensor*>(handle); }

// Takes over the reference that a result came with.
OwnedTensor owned(const Tensor& result) { return OwnedTensor(reinterpret_cast<TensorHandle>(new Tensor(result))); }

struct Functions {
  Tensor (*convolution)(const Tensor&, const Tensor&, const std::optional<Tensor>&, Ints, Ints, Ints, bool, Ints, Int,
                        bool, bool, bool, bool);
  std::tuple<Tensor, Tensor, Tensor> (*convolution_backward)(const Tensor&, const Tensor&, const Tensor&,
                                                             std::optional<Ints>, Ints, Ints, Ints, bool, Ints, Int,
                                                             Mask);
  int (*select_backend)(const Tensor&, const Tensor&, const std::optional<Tensor>&, Ints, Ints, Ints, bool, Ints,
                        SymInt, std::optional<Ints>);
  std::int8_t (*memory_format)(const Tensor&, const Tensor&, int backend);
  EmptyStrided* empty_on_cpu;
  EmptyStrided* empty_on_gpu;
  void* (*global_context)();
  bool (*enables_cudnn)(void* context);
  bool (*allows_tf32)(void* context, std::optional<int> operation);
  bool (*records_gradients)();
  bool (*requires_gradient)(const void* impl);
};

Functions load() {
  Functions found{};
  // What this release lacks stays null.
  const auto find = []<class Signature>(Signature*& function, const char* name, void* library = abi().cpu_library) {
    function = reinterpret_cast<Signature*>(dlsym(library, name));
  };
  find(found.convolution,
       "_ZN2at6native12_convolutionERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefIlEESA_SA_bSA_lbbbb");
  find(found.convolution_backward,
       "_ZN2at6native20convolution_backwardERKNS_6TensorES3_S3_N3c1016OptionalArrayRefIlEENS4_8ArrayRefIlEES8_S8_bS8_"
       "lSt5arrayIbLm3EE");
  find(found.select_backend,
       "_ZN2at6native19select_conv_backendERKNS_6TensorES3_RKSt8optionalIS1_EN3c108ArrayRefINS8_6SymIntEEESB_SB_bSB_"
       "SA_NS8_16OptionalArrayRefISA_EE");
  find(found.memory_format, "_ZN2at6native32_determine_backend_memory_formatERKNS_6TensorES3_NS0_11ConvBackendE");
  find(found.empty_on_cpu,
       "_ZN2at6detail17empty_strided_cpuEN3c108ArrayRefIlEES3_St8optionalINS1_10ScalarTypeEES4_INS1_6LayoutEES4_INS1_"
       "6DeviceEES4_IbE");
  if (abi().gpu_library != nullptr) {
    find(
        found.empty_on_gpu,
        "_ZN2at6detail18empty_strided_cudaEN3c108ArrayRefIlEES3_St8optionalINS1_10ScalarTypeEES4_INS1_6LayoutEES4_INS1_"
        "6DeviceEES4_IbE",
        abi().gpu_library);
  }
  find(found.global_context, "_ZN2at13globalContextEv");
  find(found.enables_cudnn, "_ZNK2at7Context16userEnabledCuDNNEv");
  find(found.allows_tf32, "_ZNK2at7Context14allowTF32CuDNNESt8optionalINS_9Float32OpEE");
  find(found.records_gradients, "_ZN3c108GradMode10is_enabledEv");
  find(found.requires_gradient, "_ZNK3c1010TensorImpl13requires_gradEv");
  return found;
}

const Functions& at() {
  static const Functions functions = load();
  return functions;
}

}  // namespace

bool has_convolution() {
  return at().convolution != nullptr && at().convolution_backward != nullptr && at().select_backend != nullptr &&
         at().memory_format != nullptr && at().global_context != nullptr && at().enables_cudnn != nullptr;
}

OwnedTensor convolution(const Convolution& call, TensorHandle bias, const Switches& switches) {
  return owned(at().convolution(
      tensor_at(call.input), tensor_at(call.weight), bias != nullptr ? std::optional(tensor_at(bias)) : std::nullopt,
      call.stride, call.padding, call.dilation, call.transposed, call.output_padding, call.groups, switches.benchmark,
      switches.deterministic, switches.cudnn_enabled, switches.allow_tf32));
}

Gradients convolution_backward(const Convolution& call, TensorHandle grad_output,
                               const std::optional<std::vector<Int>>& bias_sizes, Mask mask) {
  const auto [input, weight, bias] =
      at().convolution_backward(tensor_at(grad_output), tensor_at(call.input), tensor_at(call.weight),
                                bias_sizes ? std::optional(Ints(*bias_sizes)) : std::nullopt, call.stride, call.padding,
                                call.dilation, call.transposed, call.output_padding, call.groups, mask);
  return {owned(input), owned(weight), owned(bias)};
}

Backend backend_of(const Convolution& call, TensorHandle input, TensorHandle weight) {
  const int backend =
      at().select_backend(tensor_at(call.input), tensor_at(call.weight), std::nullopt, call.stride, call.padding,
                          call.dilation, call.transposed, call.output_padding, {call.groups}, std::nullopt);
  const bool is_first = at().memory_format(tensor_at(input), tensor_at(weight), backend) == contiguous_format;
  return {.is_onednn = backend == onednn || backend == onednn_transposed,
          .layout = is_first ? Layout::channels_first : Layout::channels_last};
}

OwnedTensor empty_strided(const View& view, Device device) {
  EmptyStrided* const empty = device.is_gpu() ? at().empty_on_gpu : at().empty_on_cpu;
  if (empty == nullptr) return nullptr;
  const TorchDevice place{.type = static_cast<std::int8_t>(device.is_gpu() ? abi().cuda_type : abi().cpu_type),
                          .index = static_cast<std::int8_t>(device.is_gpu() ? device.index : -1)};
  const auto dtype = static_cast<std::int8_t>(abi().dtypes[static_cast<int>(view.dtype)]);
  return owned(empty(view.sizes, view.strides, dtype, {}, place, {}));
}

bool needs_gradient(TensorHandle tensor) {
  return at().records_gradients != nullptr && at().requires_gradient != nullptr && at().records_gradients() &&
         at().requires_gradient(tensor_at(tensor).impl);
}

bool cudnn_enabled() { return at().enables_cudnn(at().global_context()); }

// Without the functions it counts as off, which is exact.
bool tf32_convolutions() {
  return at().global_context != nullptr && at().allows_tf32 != nullptr &&
         at().allows_tf32(at().global_context(), convolutions);
}

}  // namespace chanwise::torch::native
