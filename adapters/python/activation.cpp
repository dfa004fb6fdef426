// The table of activations, which python/chanwise/_activations.py reads.
#include "core/activation.h"

#include <nanobind/stl/string.h>

#include <cmath>

#include "ops/shared/epilogue.h"
#include "python/module.h"

namespace chanwise::python {

void bind_activations(nb::module_& module) {
  module.def("activations", [] {
    nb::typed<nb::dict, nb::str, nb::any> rows;
    for (std::size_t index = 0; index < activation_names.size(); ++index) {
      const auto activation = static_cast<Activation>(index);
      const auto& [value, slope, curvature, slope_from_value] = formulas_of(activation);
      nb::object bounds = nb::none();
      if (traits_of(activation).is_clamp) {
        bounds = nb::make_tuple(chanwise::activate(activation, -HUGE_VAL), chanwise::activate(activation, HUGE_VAL));
      }
      rows[traits_of(activation).name] =
          nb::make_tuple(takes_int8(activation), bounds, value, slope, curvature, slope_from_value);
    }
    return rows;
  });
}

}  // namespace chanwise::python
