#include "core/view.h"

#include <bit>
#include <cstdlib>
#include <utility>
#include <vector>

#include "chanwise/error.h"
#include "core/checked.h"

namespace chanwise {

bool has_distinct_elements(const View& view) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < view.sizes.size(); ++axis) {
    if (view.sizes[axis] > 1) axes.emplace_back(std::abs(view.strides[axis]), view.sizes[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
}

int size_of(DType dtype) {
  switch (dtype) {
    case DType::float16:
    case DType::bfloat16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float64:
      return 8;
  }
  throw InvalidArgument("dtype is not one of float16, bfloat16, float32, float64 and int32");
}

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (size_ == capacity) throw InvalidArgument("more than " + std::to_string(capacity) + " axes");
  values_[size_++] = value;
}

View View::dense(DType dtype, const Dims& sizes, Layout layout) {
  View view{.dtype = dtype, .sizes = sizes, .strides = sizes};
  std::int64_t stride = 1;
  const auto place = [&](std::size_t axis) {
    view.strides[axis] = stride;
    stride = checked_multiply_add(stride, std::max<std::int64_t>(sizes[axis], 1), 0, "the tensor");
  };
  const bool channels_last = layout == Layout::channels_last && sizes.size() > 2;
  if (channels_last) place(1);
  for (std::size_t axis = sizes.size(); axis-- > 0;) {
    if (!channels_last || axis != 1) place(axis);
  }
  return view;
}

int alignment_of(const void* data) {
  return 1 << std::countr_zero(reinterpret_cast<std::uintptr_t>(data) | max_alignment);
}

const View& absent_view() {
  static const View view = View::dense(DType::float32, {0});
  return view;
}

std::int64_t element_count(const Dims& sizes, std::string_view name) {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    if (size < 0) throw InvalidArgument(std::string(name) + " has a negative size: " + join(sizes));
    count = checked_multiply_add(count, std::max<std::int64_t>(size, 1), 0, name);
  }
  return std::ranges::count(sizes, 0) > 0 ? 0 : count;
}

Extent extent_of(const View& view) {
  Extent extent;
  for (std::size_t axis = 0; axis < view.sizes.size(); ++axis) {
    std::int64_t& end = view.strides[axis] < 0 ? extent.lowest : extent.highest;
    end = checked_multiply_add(view.sizes[axis] - 1, view.strides[axis], end, "a stride");
  }
  return extent;
}

void validate(const Operand& operand) {
  const View& view = *operand.view;
  const std::string name(operand.name);
  if (view.strides.size() != view.sizes.size()) throw InvalidArgument(name + " needs one stride per axis");
  if (view.alignment > max_alignment || !std::has_single_bit(static_cast<unsigned>(view.alignment)) ||
      view.alignment < 1) {
    throw InvalidArgument("the alignment of " + name + " must be a power of two, at most 16");
  }
  if (element_count(view.sizes, name) == 0) return;
  if (view.alignment < size_of(view.dtype)) throw InvalidArgument(name + " is not aligned to its element size");
  const Extent extent = extent_of(view);
  checked_multiply_add(extent.highest - extent.lowest, size_of(view.dtype), 0, name);
  if (operand.written && !has_distinct_elements(view)) {
    throw InvalidArgument(name + " is written, but its strides (" + join(view.strides, ',') +
                          ") make it overlap itself");
  }
}

std::string join(const Dims& values, char separator) {
  std::string text;
  for (const std::int64_t value : values) {
    if (!text.empty()) text += separator;
    text += std::to_string(value);
  }
  return text;
}

std::size_t hash_of(const Dims& values, std::size_t seed) {
  for (const std::int64_t value : values) seed = (std::rotl(seed, 23) ^ value) * 0x9e3779b97f4a7c15;
  return seed + values.size();
}

std::size_t hash_of(const View& view, std::size_t seed) {
  return hash_of(view.sizes, hash_of(view.strides, hash_of(Dims{static_cast<int>(view.dtype), view.alignment}, seed)));
}

}  // namespace chanwise
