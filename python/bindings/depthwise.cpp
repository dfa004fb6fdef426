// The depthwise operator's problem.
#include "chanwise/depthwise.h"

#include "module.h"
#include "ops/depthwise/epilogue.h"

namespace chanwise::python {

void bind_depthwise(nb::module_& module) {
  bind_enum<Pass>(module, "Pass", convolution_pass_names);
  bind_enum<Mode>(module, "Mode", convolution_mode_names);
  bind_enum<PaddingMode>(module, "PaddingMode", padding_mode_names);
  bind_enum<Activation>(module, "Activation", activation_names);

  nb::class_<Epilogue>(module, "Epilogue").def(nb::init<>()).def(nb::init<Activation, double, double, double, bool>());

  nb::class_<Window>(module, "Window")
      .def("__init__",
           [](Window* self, const Integers& stride, const Integers& dilation, const Integers& pad_before,
              const Integers& pad_after) {
             new (self) Window{Dims(stride), Dims(dilation), Dims(pad_before), Dims(pad_after)};
           })
      .def_prop_ro("stride", [](const Window& window) { return tuple_of(window.stride); })
      .def_prop_ro("dilation", [](const Window& window) { return tuple_of(window.dilation); })
      .def_prop_ro("pad_before", [](const Window& window) { return tuple_of(window.pad_before); })
      .def_prop_ro("pad_after", [](const Window& window) { return tuple_of(window.pad_after); });

  nb::class_<Regions>(module, "Regions").def(nb::init<View, View>());

  nb::class_<Quantization>(module, "Quantization")
      .def(nb::init<>())
      .def(nb::init<double, double, double, double, std::optional<View>>(), "input"_a, "weight"_a, "residual"_a,
           "output"_a, "weight_scales"_a.none());

  nb::class_<Depthwise>(module, "Depthwise")
      .def(nb::init<Pass, View, View, View, std::optional<View>, Window, Mode, PaddingMode, bool, std::optional<View>,
                    Epilogue, std::optional<Regions>, Quantization>(),
           "which"_a, "input"_a, "weight"_a, "output"_a, "bias"_a.none(), "window"_a, "mode"_a, "padding_mode"_a,
           "transposed"_a, "residual"_a.none(), "epilogue"_a, "regions"_a.none(), "quantization"_a)
      .def_ro("which", &Depthwise::pass)
      .def_ro("input", &Depthwise::input)
      .def_ro("weight", &Depthwise::weight)
      .def_ro("output", &Depthwise::output)
      .def_ro("bias", &Depthwise::bias)
      .def_ro("window", &Depthwise::window)
      .def_ro("padding_mode", &Depthwise::padding_mode)
      .def_ro("regions", &Depthwise::regions)
      .def_ro("transposed", &Depthwise::transposed)
      .def_prop_ro("output_padding",
                   [](const Depthwise& problem) { return tuple_of(depthwise::output_padding_of(problem)); })
      .def_prop_ro("is_fused", depthwise::is_fused);

  module.def("depthwise_output_shape", [](const Integers& input, const Integers& weight, const Window& window) {
    return tuple_of(depthwise_output_sizes(Dims(input), Dims(weight), window));
  });
  module.def("depthwise_transposed_output_shape", [](const Integers& input, const Integers& weight,
                                                     const Window& window, const Integers& output_padding) {
    return tuple_of(depthwise_transposed_output_sizes(Dims(input), Dims(weight), window, Dims(output_padding)));
  });
  module.def("with_same_padding", [](const Integers& input, const Integers& weight, const Window& window) {
    return with_same_padding(Dims(input), Dims(weight), window);
  });
}

}  // namespace chanwise::python
