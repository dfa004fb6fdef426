// Puts our convolution kernels into PyTorch's dispatcher, and takes them out again.
#include <nanobind/stl/string.h>

#include <memory>
#include <utility>
#include <vector>

#include "module.h"
#include "torch/convolution.h"
#include "torch/kernels.h"
#include "torch/operator_call.h"
#include "torch/threads.h"

namespace chanwise::python {
namespace {

struct DeleteLibrary {
  void operator()(torch::LibraryHandle library) const { torch::abi().delete_library(library); }
};

// A set of registrations, which last as long as it does.
using Library = std::unique_ptr<torch::OpaqueLibrary, DeleteLibrary>;

Library override_for(const char* dispatch_key) {
  const torch::Abi& abi = torch::abi();
  torch::LibraryHandle handle = nullptr;
  torch::check(abi.new_library("aten", dispatch_key, "chanwise", 0, &handle));
  Library library(handle);
  torch::check(abi.library_impl(handle, "convolution", torch::convolution, torch::abi_version));
  torch::check(abi.library_impl(handle, "convolution_backward", torch::convolution_backward, torch::abi_version));
  return library;
}

// Guarded by the GIL. Never destroyed, because PyTorch's dispatcher may be gone first when the process exits.
std::vector<Library>& installed() {
  static auto* const libraries = new std::vector<Library>;
  return *libraries;
}

void install() {
  if (!installed().empty()) return;
  std::vector<Library> libraries;
  libraries.push_back(override_for("CPU"));
  if (torch::abi().cuda.convolution != nullptr) libraries.push_back(override_for("CUDA"));
  installed() = std::move(libraries);
}

}  // namespace

void bind_torch(nb::module_& module) {
  module.def("install_torch_causal_kernels", torch::install_causal_kernels);
  module.def("install_torch_correlation_kernels", torch::install_correlation_kernels);
  module.def("install_torch_depthwise_kernels", torch::install_depthwise_kernels);
  module.def("install_torch_mixing_kernels", torch::install_mixing_kernels);
  module.def("install_torch_norm_relu_kernels", torch::install_norm_relu_kernels);
  module.def("install_torch_pack_kernels", torch::install_pack_kernels);
  module.def("install_torch_remap_kernels", torch::install_remap_kernels);
  module.def("count_hand_back", torch::count_hand_back);
  module.def("last_torch_refusal", [] { return torch::last_refusal; });
  module.def("use_torch_threads", torch::use_threads);
  module.def("install_torch_override", install);
  module.def("remove_torch_override", [] { installed().clear(); });
  module.def("has_torch_override", [] { return !installed().empty(); });
  module.def("take_slow_problems", [](bool take) { torch::take_slow_problems = take; });
}

}  // namespace chanwise::python
