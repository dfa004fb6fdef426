// The kernels of the operators that python/chanwise/torch/ declares.
#pragma once

#include <array>
#include <bitset>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "torch/arguments.h"

namespace chanwise::torch {

/// What to do for a call. A buffer's number is the position of a value or, counting on from there, of a new tensor.
struct Recipe {
  std::vector<View> tensors;                                // the new ones
  std::vector<std::pair<Problem, std::vector<int>>> steps;  // each with its buffers by slot, and -1 for none
  std::vector<int> results;                                 // among the new tensors
};

/// An argument, with a view in place of a tensor. A list of tensors is several values: its length, and their views.
using Value = std::variant<std::monostate, View, bool, Int, double, std::string, std::vector<Int>>;

struct Schema {
  std::string name;
  std::vector<std::string> arguments;
  std::vector<Type> types;
  std::vector<bool> written;
  /// Runs once for each distinct list of values. Later calls only look the recipe up, allocate and launch.
  std::function<Recipe(const std::vector<Value>&, Device)> translate;
};

/// One call of an operator, to which its arguments are added in order. Its first tensor settles the device.
class Call {
 public:
  static constexpr std::size_t most_buffers = 48;

  explicit Call(const Schema& schema) : schema_(schema) {}

  void add(Value value);
  /// It may be null, and otherwise must outlive the call.
  void add_tensor(TensorHandle tensor);
  void add_tensors(const std::vector<TensorHandle>& tensors);

  /// A result that the recipe leaves out is null.
  std::vector<OwnedTensor> run();

 private:
  void add_view(TensorHandle tensor);
  void add_momentum(double momentum);

  const Schema& schema_;
  std::size_t arguments_ = 0;  // so far
  std::optional<Device> device_;
  std::size_t count_ = 0;              // of values
  double momentum_ = 0;                // that the run gives its norms, in place of their plans' own
  std::bitset<most_buffers> momenta_;  // the values that equal it
  std::array<Value, most_buffers> values_;
  std::array<void*, most_buffers> addresses_{};
};

/// Gives an operator its kernel, for the rest of the process. Returns its number, for `schema_of`.
std::size_t install_kernel(Schema schema);
const Schema& schema_of(std::size_t kernel);
void install_pack_kernels();
/// Defines chanwise::_run, which AOTInductor's packages call in place of all our other operators.
void install_recipe_operator();

/// The message of the last InvalidArgument from a `noted` kernel on this thread. Newer releases of PyTorch turn any
/// exception into a RuntimeError, and by this our Python tells which ones were ValueErrors.
inline thread_local std::string last_refusal;

template <BoxedKernel kernel>
void noted(Boxed* stack, std::uint64_t arguments, std::uint64_t results) try {
  kernel(stack, arguments, results);
} catch (const InvalidArgument& error) {
  last_refusal = error.what();
  throw;
}

/// Registers kernels by their operators' names, on the CPU and for CUDA, for the rest of the process.
void install_kernels(std::initializer_list<std::pair<const char*, BoxedKernel>> kernels,
                     const char* space = "chanwise");

}  // namespace chanwise::torch
