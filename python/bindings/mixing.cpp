// The problems of local-share convolution and the fused weight gradient.
#include "module.h"
#include "ops/mixing/problem.h"

namespace chanwise::python {

void bind_mixing(nb::module_& module) {
  nb::class_<LocalShare>(module, "LocalShare").def(nb::init<Pass, View, View, View, Window, Mode>());
  nb::class_<FusedWgrad>(module, "FusedWgrad")
      .def(nb::init<View, View, View, View, View, std::optional<View>, Window, double, double>());

  module.def("local_share_output_shape", [](const Integers& input, const Integers& weight, const Window& window) {
    return tuple_of(local_share_output_sizes(Dims(input), Dims(weight), window));
  });
}

}  // namespace chanwise::python
