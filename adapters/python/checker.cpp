// The checker, for the commands.
#include "plan/checker.h"

#include <nanobind/stl/string.h>

#include "python/module.h"

namespace chanwise::python {
namespace {

// Of one plan, on copies of a trial's operands.
struct Calls {
  const Trial* trial;
  Plan plan;
  OperandCopies copies;

  void enqueue(std::size_t call, Address stream) const {
    plan.run(copies.addresses(call), copies.workspace(), pointer_at(stream));
  }
  // It must be the first call.
  Finding check() {
    enqueue(0, 0);
    return trial->judge(copies.fetch(), precision_of(plan.algorithm()));
  }
};

}  // namespace

void bind_checker(nb::module_& module) {
  nb::class_<Finding>(module, "Finding")
      .def_ro("share_of_bound", &Finding::share_of_bound)
      .def_ro("fault", &Finding::fault);

  nb::class_<Trial>(module, "Trial")
      .def(
          "__init__",
          [](Trial* self, const Problem& problem, bool non_finite, bool is_timed) {
            new (self) Trial(problem, non_finite ? Data::non_finite : Data::random, is_timed);
          },
          "problem"_a, "non_finite"_a = false, "is_timed"_a = false, WithoutGil());

  nb::class_<Calls>(module, "Calls")
      .def(
          "__init__",
          [](Calls* self, const Trial& trial, const Plan& plan, GpuIndex gpu, int copies) {
            new (self)
                Calls{&trial, plan, OperandCopies(device_of(gpu), trial.operands(), plan.workspace_bytes(), copies)};
          },
          "trial"_a, "plan"_a, "gpu"_a.none(), "copies"_a = 1, nb::keep_alive<1, 2>(), WithoutGil())
      .def("enqueue", &Calls::enqueue, WithoutGil())
      .def("check", &Calls::check, WithoutGil());
}

}  // namespace chanwise::python
