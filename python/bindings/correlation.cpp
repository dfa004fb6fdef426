// The correlation's problem.
#include "chanwise/correlation.h"

#include "module.h"
#include "ops/correlation/problem.h"

namespace chanwise::python {

void bind_correlation(nb::module_& module) {
  using Optional = std::optional<View>;

  nb::class_<Correlation>(module, "Correlation")
      .def("__init__", [](Correlation* self, const View& first, const View& second, const View& output,
                          const Optional& first_gradient, const Optional& second_gradient, const Integers& pairs,
                          bool difference, bool mean) {
        new (self) Correlation{first,          second,          output,
                               first_gradient, second_gradient, correlation::comparison_of(pairs, difference, mean)};
      });
}

}  // namespace chanwise::python
