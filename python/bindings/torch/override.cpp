// Puts our kernels into PyTorch's dispatcher.
#include <nanobind/stl/string.h>

#include "module.h"
#include "torch/convolution.h"
#include "torch/kernels.h"
#include "torch/native.h"
#include "torch/operator_call.h"
#include "torch/threads.h"

namespace chanwise::python {
namespace {

// The dispatcher must not change under a running call, so the kernels stay, and are switched by a flag.
bool install_override() {
  if (!torch::native::has_convolution()) return false;
  torch::install_kernels({{"_convolution", torch::convolution}, {"convolution_backward", torch::convolution_backward}},
                         "aten");
  return true;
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
  module.def("install_torch_override", install_override);
  module.def("switch_torch_override", [](bool on) { torch::override_is_on = on; });
  module.def("has_torch_override", [] { return torch::override_is_on.load(); });
  module.def("take_slow_problems", [](bool take) { torch::take_slow_problems = take; });
}

}  // namespace chanwise::python
