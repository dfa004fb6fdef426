// The tuner.
#include "chanwise/tune.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "core/line.h"
#include "plan/problem_list.h"
#include "python/module.h"

namespace chanwise::python {

void bind_tune(nb::module_& module) {
  module.attr("text_limit") = text_limit;
  module.def("parse_problems", parse_problems);
  module.def("problem_lines", problem_lines, WithoutGil());
  module.def("used_problems", [](GpuIndex gpu) { return used_problems(device_of(gpu)); }, "gpu"_a.none());
  module.def("tuning_file", [](int gpu) { return tuning_file(device_of(gpu)); });
  module.def(
      "tune",
      [](const Problem& problem, int gpu) {
        const Tuned tuned = tune(problem, device_of(gpu));
        return std::tuple(tuned.algorithm, tuned.schedule, tuned.time_us, tuned.untuned_us);
      },
      WithoutGil());
}

}  // namespace chanwise::python
