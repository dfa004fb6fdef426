// The arguments that PyTorch's dispatcher hands to a boxed kernel.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <string>
#include <vector>

#include "torch/tensor.h"

namespace chanwise::torch {

enum class Type : std::uint8_t {
  boolean,
  number,
  real,
  string,
  tensor,
  list,
  tensor_list,
  optional_tensor,
  optional_list
};

/// Takes over the values on a stack, which is then free for the results. Readers borrow; the destructor frees.
class Arguments {
 public:
  static constexpr std::size_t capacity = 32;

  Arguments(const Boxed* stack, std::span<const Type> types);
  Arguments(const Arguments&) = delete;
  Arguments& operator=(const Arguments&) = delete;
  ~Arguments();

  [[nodiscard]] std::size_t size() const { return types_.size(); }
  [[nodiscard]] Int number(std::size_t index) const { return static_cast<Int>(values_[index]); }
  [[nodiscard]] double real(std::size_t index) const { return std::bit_cast<double>(values_[index]); }
  [[nodiscard]] std::string string(std::size_t index) const;
  /// Null for an optional tensor that is absent or undefined.
  [[nodiscard]] TensorHandle tensor(std::size_t index) const;
  /// Empty for an optional list that is absent.
  [[nodiscard]] std::vector<Int> list(std::size_t index) const;
  [[nodiscard]] std::vector<TensorHandle> tensors(std::size_t index) const;
  /// Whether an optional argument is given.
  [[nodiscard]] bool has(std::size_t index) const { return values_[index] != 0; }

 private:
  /// The handle of a tensor or a list, or 0 for an absent one.
  [[nodiscard]] Boxed handle(std::size_t index) const;

  std::array<Boxed, capacity> values_{};
  std::span<const Type> types_;
};

/// A kernel's result. A null tensor becomes an undefined one, which Python sees as None.
Boxed box(OwnedTensor tensor);

}  // namespace chanwise::torch
