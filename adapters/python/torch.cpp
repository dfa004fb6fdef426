// Puts our kernels into PyTorch's dispatcher.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>

#include "plan/forecast.h"
#include "python/module.h"
#include "torch/convolution.h"
#include "torch/kernel.h"
#include "torch/threads.h"

namespace chanwise::python {
namespace {

// In the order of torch::Type.
constexpr std::array<std::string_view, 9> type_names{
    "bool", "int", "float", "str", "Tensor", "List[int]", "List[Tensor]", "Optional[Tensor]", "Optional[List[int]]"};

// `translate` is in python/chanwise/torch/_ops/recipe.py, and gives a Recipe's tensors, steps and results.
torch::Recipe recipe_from(nb::handle translate, const std::vector<torch::Value>& values, Device device) {
  using Steps = std::vector<std::pair<Problem, std::vector<int>>>;
  const nb::gil_scoped_acquire gil;
  try {
    auto [tensors, steps, results] = nb::cast<std::tuple<std::vector<View>, Steps, std::vector<int>>>(
        translate(nb::cast(values, nb::rv_policy::copy), device.is_gpu() ? GpuIndex(device.index) : GpuIndex()));
    return {std::move(tensors), std::move(steps), std::move(results)};
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_ValueError)) throw InvalidArgument(nb::str(error.value()).c_str());
    throw std::runtime_error(error.what());
  }
}

// Each argument has a name, a type, and whether it is written.
std::size_t install_kernel(const std::string& name,
                           const std::vector<std::tuple<std::string, std::string, bool>>& arguments,
                           nb::callable translate) {
  torch::Schema schema{.name = name, .translate = std::bind_front(recipe_from, translate.release())};
  for (const auto& [argument, type, written] : arguments) {
    schema.arguments.push_back(argument);
    schema.types.push_back(static_cast<torch::Type>(std::ranges::find(type_names, type) - type_names.begin()));
    if (schema.types.back() > torch::Type::optional_list) throw InvalidArgument("no kernel takes a " + type);
    schema.written.push_back(written);
  }
  return torch::install_kernel(std::move(schema));
}

}  // namespace

void bind_torch(nb::module_& module) {
  bind_torch_eager(module);
  module.def("install_torch_kernel", install_kernel);
  module.def("install_torch_pack_kernels", torch::install_pack_kernels);
  module.def("install_torch_recipe_operator", torch::install_recipe_operator);
  module.def(
      "torch_is_fast",
      [](const Problem& problem, GpuIndex gpu) { return is_fast(problem, device_of(gpu), torch::current_options()); },
      nb::arg("problem"), nb::arg("gpu").none(), WithoutGil());
  module.def(
      "torch_joins_gradients",
      [](const Problem& problem, GpuIndex gpu) {
        return joins_gradients(problem, device_of(gpu), torch::current_options());
      },
      nb::arg("problem"), nb::arg("gpu").none(), WithoutGil());
  module.def("count_hand_back", torch::count_hand_back);
  module.def("last_torch_refusal", [] { return torch::last_refusal; });
  module.def("use_torch_threads", torch::use_threads);
  module.def("install_torch_override", torch::install_override);
  module.def("switch_torch_override", [](bool on) { torch::override_is_on = on; });
  module.def("has_torch_override", [] { return torch::override_is_on.load(); });
}

}  // namespace chanwise::python
