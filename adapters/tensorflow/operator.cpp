// TensorFlow's operator `Chanwise`, which runs any problem with one result on the CPU. Saved models hold it, so what
// its inputs and attributes mean must not change.
//
//   operands  the tensors that the problem reads
//   shape     that of the result, or empty if the problem implies it
//   call      the problem line, without what the tensors tell
//   roles     for each operand and then the result, its name and the order in which the problem takes its axes, such as
//             "input:0312 weight:3201 output:0312"
#include <algorithm>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <vector>

#include "chanwise/plan.h"
#include "core/line.h"
#include "core/view.h"
#include "python/module.h"
#include "python/options.h"
#include "tensorflow/api.h"

namespace chanwise::tensorflow {
namespace {

const Api& api() {
  static const auto* const found = [] {
    SharedLibrary library = SharedLibrary::loaded("libtensorflow_framework.so.2");
    if (!library) throw std::runtime_error("chanwise cannot find libtensorflow_framework.so.2 in this process");
    return new Api{std::move(library)};
  }();
  return *found;
}

using OwnedStatus = std::unique_ptr<Status, decltype([](Status* status) { api().delete_status(status); })>;
using OwnedTensor = std::unique_ptr<Tensor, decltype([](Tensor* tensor) { api().delete_tensor(tensor); })>;

// Calls `function(arguments..., status)`, and throws if that fails.
void checked(auto function, auto... arguments) {
  const OwnedStatus status(api().new_status());
  function(arguments..., status.get());
  if (api().code(status.get()) == resource_exhausted) throw std::bad_alloc();
  if (api().code(status.get()) != 0) throw std::runtime_error(api().message(status.get()));
}

// No exception may reach TensorFlow.
template <class Owner>
void guarded(Owner* owner, void (*fail)(Owner*, Status*), auto action) {
  const auto report = [&](int code, const std::exception& error) {
    const OwnedStatus status(api().new_status());
    api().set_status(status.get(), code, ("chanwise: " + std::string(error.what())).c_str());
    fail(owner, status.get());
  };
  try {
    action();
  } catch (const InvalidArgument& error) {
    report(invalid_argument, error);
  } catch (const std::bad_alloc& error) {
    report(resource_exhausted, error);
  } catch (const std::exception& error) {
    report(internal, error);
  }
}

struct Role {
  std::string name;
  Dims axes;

  explicit Role(std::string_view text) : name(text.substr(0, text.find(':'))) {
    const std::string_view digits = text.substr(std::min(name.size() + 1, text.size()));
    if (digits.size() > Dims::capacity ||
        !std::ranges::is_permutation(digits, std::string_view("01234567").substr(0, digits.size()))) {
      throw InvalidArgument("the role " + std::string(text) + " needs a colon and an order of axes");
    }
    for (const char digit : digits) axes.push_back(digit - '0');
  }

  [[nodiscard]] NamedView view_of(DType dtype, const Dims& sizes) const {
    if (sizes.size() != axes.size())
      throw InvalidArgument(name + " must have " + std::to_string(axes.size()) + " axes");
    return {name, rearranged(View::dense(dtype, sizes), axes)};
  }
};

Dims sizes_of(const Tensor* tensor) {
  if (api().rank(tensor) > static_cast<int>(Dims::capacity)) throw InvalidArgument("a tensor has too many axes");
  Dims sizes;
  for (int axis = 0; axis < api().rank(tensor); ++axis) sizes.push_back(api().size(tensor, axis));
  return sizes;
}

class Node {
 public:
  explicit Node(Construction* construction) : call_(attribute(construction, "call")) {
    const std::string roles = attribute(construction, "roles");
    for (const std::string_view role : split(roles, ' ')) roles_.emplace_back(role);
  }

  void run(Context* context) const {
    if (api().input_count(context) != std::ssize(roles_)) throw InvalidArgument("each tensor needs one role");
    std::vector<OwnedTensor> tensors;
    for (int index = 0; index < std::ssize(roles_); ++index) {
      Tensor* tensor = nullptr;
      checked(api().input, context, index, &tensor);
      tensors.emplace_back(tensor);
    }
    const int type = api().type(tensors.front().get());
    const DType dtype = type == float32   ? DType::float32
                        : type == float64 ? DType::float64
                        : type == float16 ? DType::float16
                                          : DType::bfloat16;
    std::vector<NamedView> views;
    for (std::size_t index = 0; index + 1 < roles_.size(); ++index) {
      views.push_back(roles_[index].view_of(dtype, sizes_of(tensors[index].get())));
      views.back().view.alignment = alignment_of(api().data(tensors[index].get()));
    }
    const Dims sizes = result_sizes(tensors.back().get(), views);
    views.push_back(roles_.back().view_of(dtype, sizes));
    const Problem problem = make_problem(call_, views);
    const Plan plan(problem, Device::cpu(), python::options_with(false));

    checked([&](Status* status) {
      tensors.back().reset(api().allocate_output(context, 0, type, sizes.begin(), static_cast<int>(sizes.size()),
                                                 element_count(sizes) * size_of(dtype), status));
    });
    std::vector<std::byte> workspace(plan.workspace_bytes());
    plan.run(addresses_of(problem, tensors), workspace.data());
  }

 private:
  static std::string attribute(Construction* construction, const char* name) {
    std::int32_t items = 0;
    std::int32_t bytes = 0;
    checked(api().attribute_size, construction, name, &items, &bytes);
    std::string text(bytes, ' ');
    checked(api().string_attribute, construction, name, text.data(), text.size());
    return text;
  }

  [[nodiscard]] Dims result_sizes(const Tensor* shape, std::span<const NamedView> operands) const {
    const Role& role = roles_.back();
    const auto rank = static_cast<std::size_t>(element_count(sizes_of(shape)));
    if (rank == role.axes.size()) return Dims(std::span(static_cast<const std::int64_t*>(api().data(shape)), rank));
    if (rank > 0) throw InvalidArgument("shape must have " + std::to_string(role.axes.size()) + " elements, or none");
    for (const OperandInfo& operand : describe_operands(make_problem(call_, operands))) {
      if (operand.name != role.name || !operand.view || operand.view->sizes.size() != role.axes.size()) continue;
      Dims sizes = role.axes;
      for (std::size_t axis = 0; axis < sizes.size(); ++axis) sizes[role.axes[axis]] = operand.view->sizes[axis];
      return sizes;
    }
    throw InvalidArgument("the problem has no result that suits the role " + role.name);
  }

  [[nodiscard]] Operands addresses_of(const Problem& problem, const std::vector<OwnedTensor>& tensors) const {
    Operands addresses{};
    for (std::size_t slot = 0; const OperandInfo& operand : describe_operands(problem)) {
      const auto role = std::ranges::find(roles_, operand.name, &Role::name);
      if (operand.view && (role == roles_.end() || operand.written != (role + 1 == roles_.end())))
        throw InvalidArgument(std::string(operand.name) + " has no role, or the wrong one");
      addresses.at(slot++) = operand.view ? api().data(tensors[role - roles_.begin()].get()) : nullptr;
    }
    return addresses;
  }

  std::string call_;
  std::vector<Role> roles_;
};

void register_operator() {
  constexpr const char* name = "Chanwise";
  OpBuilder* const builder = api().new_op(name);
  for (const char* attribute : {"N: int >= 1", "T: {half, bfloat16, float, double}", "call: string", "roles: string"})
    api().add_attribute(builder, attribute);
  api().add_input(builder, "operands: N * T");
  api().add_input(builder, "shape: int64");
  api().add_output(builder, "result: T");
  // A shape function in C can read no attribute but a type, so the caller sets the shape.
  api().set_shape_function(builder, api().unknown_shape);
  checked(api().register_op, builder);

  const auto create = [](Construction* construction) -> void* {
    Node* node = nullptr;
    guarded(construction, api().fail_construction, [&] { node = new Node(construction); });
    return node;
  };
  const auto compute = [](void* node, Context* context) {
    guarded(context, api().fail, [&] { static_cast<const Node*>(node)->run(context); });
  };
  const auto destroy = [](void* node) { delete static_cast<Node*>(node); };
  checked(api().register_kernel, name, api().new_kernel(name, "CPU", create, compute, destroy));
}

}  // namespace
}  // namespace chanwise::tensorflow

namespace chanwise::python {

void bind_tensorflow(nb::module_& module) {
  module.def("register_tensorflow_operator", [] {
    static std::once_flag once;
    std::call_once(once, tensorflow::register_operator);
  });
}

}  // namespace chanwise::python
