// Element types and strided views. A view describes memory and holds no pointer, so that one plan serves many buffers.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

namespace chanwise {

/// The integer types are for int8 convolution, indices, labels, and the operators that only move or add elements.
enum class DType : std::uint8_t {
  float16,
  bfloat16,
  float32,
  float64,
  int32,
  int8,
  uint8,
  int16,
  uint16,
  uint32,
  int64,
  uint64
};

constexpr bool is_floating(DType dtype) { return dtype <= DType::float64; }

/// Bytes per element.
int size_of(DType dtype);

/// One integer per axis, stored inline. More than `capacity` of them is an InvalidArgument.
class Dims {
 public:
  static constexpr std::size_t capacity = 8;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values);

  void push_back(std::int64_t value);
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t operator[](std::size_t axis) const { return values_[axis]; }
  std::int64_t& operator[](std::size_t axis) { return values_[axis]; }

  bool operator==(const Dims& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<std::int64_t, capacity> values_{};
  std::size_t size_ = 0;
};

/// The order in memory of a dense tensor whose logical shape is (batch, channels, spatial...).
enum class Layout : std::uint8_t { channels_first, channels_last };

/// No kernel gains from an address aligned to more bytes than this.
inline constexpr int max_alignment = 16;

struct View {
  DType dtype = DType::float32;
  Dims sizes;
  /// In elements. Those of an operand that is only read may be zero; any may be negative.
  Dims strides;
  /// A power of two, at most `max_alignment`, that divides the address of the first element.
  int alignment = max_alignment;

  static View dense(DType dtype, const Dims& sizes, Layout layout = Layout::channels_first);

  bool operator==(const View&) const = default;
};

/// A view with the name of the operand that it is.
struct NamedView {
  std::string_view name;
  View view;
};

/// Whether an operand has an axis of images, and one of channels, along which the work falls into independent parts.
struct Axes {
  bool batch = false;
  bool channel = false;
};

/// The value of `View::alignment` for a tensor whose first element is at `data`.
int alignment_of(const void* data);

/// The addresses of the operands' first elements, in the order that the operator's header gives. All others are null.
using Operands = std::array<void*, 32>;

}  // namespace chanwise
