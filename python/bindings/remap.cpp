// The problems of padding and sliding windows.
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
}

}  // namespace chanwise::python
