// The causal problems. Python makes them only by parsing a line; PyTorch's operators make theirs in torch/causal.cpp.
#include "chanwise/causal.h"

#include "module.h"
#include "torch/causal.h"

namespace chanwise::python {

void bind_causal(nb::module_& module) {
  const nb::class_<Causal> convolution(module, "Causal");
  const nb::class_<CausalUpdate> update(module, "CausalUpdate");
  module.def("install_torch_causal_kernels", torch::install_causal_kernels);
}

}  // namespace chanwise::python
