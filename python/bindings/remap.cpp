// The problems of padding and sliding windows.
#include "torch/remap.h"

#include "chanwise/pad.h"
#include "chanwise/sliding_window.h"
#include "module.h"

namespace chanwise::python {

void bind_remap(nb::module_& module) {
  nb::class_<SlidingWindow>(module, "SlidingWindow").def(nb::init<bool, View, View, Window>());
  nb::class_<Pad>(module, "Pad")
      .def("__init__", [](Pad* self, bool backward, const View& input, const View& output, const Integers& before,
                          const Integers& after, PaddingMode mode, double value) {
        new (self) Pad{backward, input, output, Dims(before), Dims(after), mode, value};
      });

  module.def("pad_output_shape", [](const Integers& input, const Integers& before, const Integers& after) {
    return tuple_of(pad_output_sizes(Dims(input), Dims(before), Dims(after)));
  });
  module.def("install_torch_remap_kernels", torch::install_remap_kernels);
}

}  // namespace chanwise::python
