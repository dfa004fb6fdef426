// What is the same for every operator: problem lines, plans and counters.
#include "chanwise/plan.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "module.h"
#include "options.h"
#include "plan/choice.h"
#include "plan/loading.h"
#include "plan/problem.h"
#include "plan/random_problem.h"

namespace chanwise::python {
namespace {

using Role = std::tuple<std::string_view, View, bool>;

std::map<std::size_t, Role> roles_of(const Problem& problem) {
  std::map<std::size_t, Role> roles;
  std::size_t slot = 0;
  for (const auto& [name, view, written] : operands_in(problem)) {
    if (view != &absent_view()) roles.emplace(slot, Role{name, *view, written});
    ++slot;
  }
  return roles;
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Plan>(module, "Plan")
      .def(
          "__init__",
          [](Plan* self, const Problem& problem, GpuIndex gpu, const std::string& algorithm, bool allow_split) {
            Options options = options_with(allow_split);
            options.algorithm = algorithm;
            new (self) Plan(problem, device_of(gpu), options);
          },
          "problem"_a, "gpu"_a.none(), "algorithm"_a, "allow_split"_a = false, WithoutGil())
      .def_prop_ro("algorithm", &Plan::algorithm)
      .def_prop_ro("workspace_bytes", &Plan::workspace_bytes)
      .def(
          "run",
          [](const Plan& plan, const std::vector<Address>& addresses, Address workspace, Address stream) {
            Operands operands{};
            for (std::size_t slot = 0; slot < addresses.size(); ++slot) operands.at(slot) = pointer_at(addresses[slot]);
            plan.run(operands, pointer_at(workspace), pointer_at(stream));
          },
          WithoutGil());

  nb::class_<Candidate>(module, "Candidate")
      .def_ro("algorithm", &Candidate::algorithm)
      .def_ro("refusal", &Candidate::refusal)
      .def_ro("estimate_us", &Candidate::estimate_us)
      .def_ro("workspace_bytes", &Candidate::workspace_bytes);

  module.def(
      "explain",
      [](const Problem& problem, const Gpu* card, bool allow_split) {
        return candidates_for(problem, card, options_with(allow_split));
      },
      "problem"_a, "card"_a.none(), "allow_split"_a);
  module.def(
      "precompile",
      [](const Problem& problem, const Gpu& card, const std::filesystem::path& folder) {
        return precompile(problem, card, folder, options_with(false));
      },
      WithoutGil());
  module.def("set_batch_invariant", [](bool on) { batch_invariant() = on; });

  module.def("parse_problem", parse_problem);
  module.def("random_problem", random_problem);
  module.def("problem_line", [](const Problem& problem) { return to_string(problem); });
  module.def("operands", roles_of);
  module.def("least_work", [](const Problem& problem) {
    const Work work = least_work(problem);
    return std::pair(work.bytes, work.multiply_adds);
  });
  module.def("counters", counters);
}

}  // namespace chanwise::python
