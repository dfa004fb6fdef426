// The entrance: problems, plans and counters.
#include "chanwise/plan.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include "plan/choice.h"
#include "plan/forecast.h"
#include "plan/loading.h"
#include "plan/problem.h"
#include "plan/random_problem.h"
#include "python/module.h"
#include "python/options.h"
#include "runtime/background.h"
#include "runtime/gpu/compiler.h"

namespace chanwise::python {
namespace {

Problem problem_of(std::string_view call, const std::map<std::string, std::optional<View>>& views) {
  std::vector<NamedView> named;
  named.reserve(views.size());
  for (const auto& [name, view] : views) {
    if (view) named.push_back({name, *view});
  }
  return make_problem(call, named);
}

// By slot, those that are present: the name, the view and whether it is written.
auto operands_by_slot(const Problem& problem) {
  std::map<std::size_t, std::tuple<std::string_view, View, bool>> operands;
  for (std::size_t slot = 0; const auto& [name, view, written, axes] : describe_operands(problem)) {
    if (view) operands.try_emplace(slot, name, *view, written);
    ++slot;
  }
  return operands;
}

// By name: the slot, and whether it has a batch axis and a channel axis.
auto roles_of(std::string_view operator_name) {
  std::map<std::string_view, std::tuple<std::size_t, bool, bool>> roles;
  for (const OperandInfo& operand : describe_operands(operator_name)) {
    roles.emplace(operand.name, std::tuple(roles.size(), operand.axes.batch, operand.axes.channel));
  }
  return roles;
}

}  // namespace

void bind_plan(nb::module_& module) {
  nb::class_<Problem>(module, "Problem");  // NOLINT(bugprone-unused-raii)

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
  nb::class_<std::shared_future<int>>(module, "Precompile")
      .def("new_kernels", [](const std::shared_future<int>& count) { return count.get(); }, WithoutGil());
  module.def(
      "start_precompile",
      [](const Problem& problem, const Gpu& card, const std::filesystem::path& folder) {
        return in_background([=, options = options_with(false)] { return precompile(problem, card, folder, options); });
      },
      WithoutGil());
  module.def(
      "compile_ahead",
      [](const Problem& problem, int gpu, bool allow_split) {
        compile_ahead(problem, device_of(gpu), options_with(allow_split));
      },
      WithoutGil());
  module.def(
      "compile_gradients_ahead",
      [](const Problem& forward, int gpu, bool allow_split, bool of_input, bool of_weight) {
        compile_gradients_ahead(forward, device_of(gpu), options_with(allow_split),
                                {.input = of_input, .weight = of_weight});
      },
      WithoutGil());
  module.def("kernels_loaded", gpu::kernels_loaded);
  Py_AtExit(close_background);  // whichever thread has queued the jobs
  module.def("set_batch_invariant", [](bool on) { batch_invariant() = on; });

  module.def("make_problem", problem_of);
  module.def("parse_problem", parse_problem);
  module.def("random_problem", random_problem);
  module.def("problem_line", [](const Problem& problem) { return to_string(problem); });
  module.def("operands", operands_by_slot);
  module.def("roles", roles_of);
  module.def("least_work", [](const Problem& problem) {
    const Work work = least_work(problem);
    return std::pair(work.bytes, work.multiply_adds);
  });
  module.def("counters", counters);
}

}  // namespace chanwise::python
