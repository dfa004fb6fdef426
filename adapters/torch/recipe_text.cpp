// chanwise::_run, which runs any recipe that is given as text, on tensors of any size.
// python/chanwise/torch/_ops/aot_inductor.py writes it. Saved packages hold that text, so its meaning must not change.
//
//   layer_norm epsilon=1e-05 input@0:0,2,1 weight@1 output@2:0,2,1
//
// Semicolons separate the steps. Each is a problem line without sizes, and its operands. `name@number` is a tensor,
// counting through the inputs and then the outputs. A list after the colon rearranges its axes, with -1 for a new one.
// A higher number is a temporary, which has the view that the problem gives it in the first step that names it.
// `{index}` stands for one of the call's `numbers`, which are options that depend on a size.
#include <algorithm>
#include <map>

#include "core/line.h"
#include "core/view.h"
#include "torch/kernel.h"

namespace chanwise::torch {
namespace {

struct Buffer {
  int number;  // as a Recipe counts
  View view;
  bool writable;
};

View with_axes(const View& view, const Field& binding, const Dims& axes) {
  bool is_valid = std::ranges::all_of(axes, [&](Int axis) { return axis < std::ssize(view.sizes); });
  for (Int axis = 0; axis < std::ssize(view.sizes); ++axis) {
    const auto uses = std::ranges::count(axes, axis);
    is_valid &= uses == 1 || (uses == 0 && view.sizes[axis] == 1);
  }
  if (!is_valid) throw InvalidArgument(binding.key + " has other axes than its recipe was made for");
  return rearranged(view, axes);
}

class RecipeReader {
 public:
  explicit RecipeReader(const std::vector<Value>& values) : first_temporary_(static_cast<int>(values.size())) {
    int lists = 0;
    for (int number = 0; const Value& value : values) {
      lists += static_cast<int>(std::holds_alternative<Int>(value));
      if (const auto* view = std::get_if<View>(&value)) buffers_[std::ssize(buffers_)] = {number, *view, lists == 2};
      ++number;
    }
  }

  void add_step(std::string_view text) {
    std::string line;
    std::map<std::string_view, Int> numbers;
    std::vector<NamedView> views;
    for (const std::string_view word : split(text, ' ')) {
      const std::size_t at = word.find('@');
      if (at == std::string_view::npos) {
        line.append(word).append(" ");
        continue;
      }
      const std::string_view name = word.substr(0, at);
      const std::vector<std::string_view> parts = split(word.substr(at + 1), ':');
      const Field binding{std::string(name), std::string(parts.at(0))};
      if (const auto found = buffers_.find(numbers[name] = binding.integer()); found != buffers_.end()) {
        const View& view = found->second.view;
        views.push_back({name, parts.size() > 1 ? with_axes(view, binding, binding.integers(parts[1], ',')) : view});
      }
    }
    auto& [problem, slots] = recipe.steps.emplace_back(make_problem(line, views), std::vector<int>());
    for (const OperandInfo& operand : describe_operands(problem)) slots.push_back(buffer_of(operand, numbers));
  }

  Recipe recipe;

 private:
  int buffer_of(const OperandInfo& operand, const std::map<std::string_view, Int>& numbers) {
    if (!operand.view) return -1;
    const auto named = numbers.find(operand.name);
    if (named == numbers.end() || !(operand.written || buffers_.contains(named->second))) {
      throw InvalidArgument(std::string(operand.name) + " is missing");
    }
    const Buffer temporary{first_temporary_ + static_cast<int>(recipe.tensors.size()), *operand.view, true};
    const auto [entry, is_new] = buffers_.try_emplace(named->second, temporary);
    if (is_new) recipe.tensors.push_back(temporary.view);
    if (operand.written && !entry->second.writable) {
      throw InvalidArgument(std::string(operand.name) + " is written, so it must be among the outputs");
    }
    return entry->second.number;
  }

  int first_temporary_;
  std::map<Int, Buffer> buffers_;  // by their numbers in the text
};

Recipe read_recipe(const std::vector<Value>& values, Device /*device*/) {
  auto text = std::get<std::string>(values.end()[-2]);
  for (int index = 0; const Int number : std::get<std::vector<Int>>(values.back())) {
    const std::string mark = "{" + std::to_string(index++) + "}";
    for (std::size_t at = 0; (at = text.find(mark)) != std::string::npos;) {
      text.replace(at, mark.size(), std::to_string(number));
    }
  }
  RecipeReader reader(values);
  for (const std::string_view step : split(text, ';')) reader.add_step(step);
  return std::move(reader.recipe);
}

}  // namespace

void install_recipe_operator() {
  LibraryHandle library = nullptr;  // never deleted, which keeps its definition
  check(abi().new_fragment("chanwise", "chanwise", 0, &library));
  check(abi().library_def(library, "_run(Tensor[] inputs, Tensor(a!)[] outputs, str recipe, SymInt[]? numbers) -> ()"));
  install_kernel({.name = "_run",
                  .arguments = {"inputs", "outputs", "recipe", "numbers"},
                  .types = {Type::tensor_list, Type::tensor_list, Type::string, Type::optional_list},
                  .written = {false, true, false, false},
                  .translate = read_recipe});
}

}  // namespace chanwise::torch
