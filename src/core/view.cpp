#include "core/view.h"

#include <bit>
#include <cstdlib>
#include <numeric>
#include <utility>
#include <vector>

#include "chanwise/error.h"
#include "core/checked.h"
#include "core/line.h"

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
    case DType::int8:
    case DType::uint8:
      return 1;
    case DType::float16:
    case DType::bfloat16:
    case DType::int16:
    case DType::uint16:
      return 2;
    case DType::float32:
    case DType::int32:
    case DType::uint32:
      return 4;
    case DType::float64:
    case DType::int64:
    case DType::uint64:
      return 8;
  }
  throw InvalidArgument("dtype is not a DType");
}

Dims::Dims(std::span<const std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  if (size_ == capacity) throw InvalidArgument("more than " + std::to_string(capacity) + " axes");
  values_[size_++] = value;
}

View View::dense(DType dtype, const Dims& sizes, Layout layout) {
  const bool channels_last = layout == Layout::channels_last && sizes.size() > 2;
  Dims order;
  for (std::int64_t axis = 0; axis < std::ssize(sizes); ++axis) {
    if (!channels_last || axis != 1) order.push_back(axis);
  }
  if (channels_last) order.push_back(1);
  return dense_in_order(dtype, sizes, order);
}

int alignment_of(const void* data) {
  return 1 << std::countr_zero(reinterpret_cast<std::uintptr_t>(data) | max_alignment);
}

const View& absent_view() {
  static const View view = View::dense(DType::float32, {0});
  return view;
}

Dims sizes_from(const Dims& sizes, std::size_t axis) {
  return Dims(std::span(sizes).subspan(std::min(axis, sizes.size())));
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

void check_image(const Dims& input) {
  if (input.size() != 4) throw InvalidArgument("input (" + join(input) + ") must be batch x channels x height x width");
  element_count(input, "input");
}

void expect(const Operand& operand, DType dtype, const Dims& sizes) {
  if (operand.view == &absent_view()) return;
  const std::string name(operand.name);
  if (operand.view->dtype != dtype) {
    throw InvalidArgument(name + " has dtype " + name_of(operand.view->dtype, dtype_names) + ", but must have " +
                          name_of(dtype, dtype_names));
  }
  if (operand.view->sizes != sizes) {
    throw InvalidArgument(name + " (" + join(operand.view->sizes) + ") must be " + join(sizes));
  }
  validate(operand);
}

std::int64_t step_of(const View& view, std::size_t axis) {
  return view.sizes[axis] > 1 && std::ranges::count(view.sizes, 0) == 0 ? view.strides[axis] : 0;
}

int grain_of(const View& view, std::size_t axis) {
  if (step_of(view, axis) != 1) return 1;
  std::int64_t grain = std::gcd(view.sizes[axis], view.alignment / size_of(view.dtype));
  for (std::size_t other = 0; other < view.sizes.size(); ++other) {
    if (other != axis) grain = std::gcd(grain, step_of(view, other));
  }
  return static_cast<int>(grain);
}

Layout layout_of(const View& view) {
  const auto is_dense = [&](Layout layout) {
    return view.strides == View::dense(view.dtype, view.sizes, layout).strides;
  };
  return is_dense(Layout::channels_last) && !is_dense(Layout::channels_first) ? Layout::channels_last
                                                                              : Layout::channels_first;
}

Layout layout_like(const View& image) {
  bool last = false;
  for (std::size_t axis = 2; axis < image.sizes.size(); ++axis) {
    if (image.sizes[axis] <= 1) continue;
    last = image.sizes[1] != 1 && image.strides[1] != 0 && std::abs(image.strides[1]) < std::abs(image.strides[axis]);
    if (!last) break;
  }
  return last ? Layout::channels_last : Layout::channels_first;
}

View dense_in_order(DType dtype, const Dims& sizes, const Dims& order) {
  View view{.dtype = dtype, .sizes = sizes, .strides = sizes};
  std::int64_t stride = 1;
  for (std::size_t place = order.size(); place-- > 0;) {
    const std::int64_t axis = order[place];
    view.strides[axis] = stride;
    stride = checked_multiply_add(stride, std::max<std::int64_t>(sizes[axis], 1), 0, "the tensor");
  }
  return view;
}

View split_axis(const View& view, std::size_t axis, const Dims& sizes) {
  const View parts = View::dense(view.dtype, sizes);
  View split{.dtype = view.dtype, .alignment = view.alignment};
  for (std::size_t at = 0; at < view.sizes.size(); ++at) {
    for (std::size_t part = 0; part < (at == axis ? sizes.size() : 1); ++part) {
      split.sizes.push_back(at == axis ? sizes[part] : view.sizes[at]);
      split.strides.push_back(at == axis ? step_of(view, at) * parts.strides[part] : view.strides[at]);
    }
  }
  return split;
}

View rearranged(const View& view, const Dims& axes) {
  View result{.dtype = view.dtype, .alignment = view.alignment};
  for (const std::int64_t axis : axes) {
    result.sizes.push_back(axis < 0 ? 1 : view.sizes[axis]);
    result.strides.push_back(axis < 0 ? 0 : view.strides[axis]);
  }
  return result;
}

View with_axis(const View& view, std::size_t axis) {
  Dims axes;
  for (std::size_t at = 0; at <= view.sizes.size(); ++at) {
    axes.push_back(at == axis ? -1 : static_cast<std::int64_t>(at < axis ? at : at - 1));
  }
  View wider = rearranged(view, axes);
  wider.strides[axis] = 1;
  return wider;
}

View broadcast_to(const View& view, const Dims& sizes) {
  View wider = view;
  wider.sizes = sizes;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) wider.strides[axis] = step_of(view, axis);
  return wider;
}

std::vector<std::int64_t> offsets_of(const View& view) {
  std::vector<std::int64_t> offsets(element_count(view.sizes));
  std::size_t known = 1;
  for (std::size_t axis = view.sizes.size(); axis-- > 0 && !offsets.empty();) {
    const std::size_t period = known;
    for (; known < period * view.sizes[axis]; ++known) offsets[known] = offsets[known - period] + view.strides[axis];
  }
  return offsets;
}

bool lie_alike(const View& a, const View& b) {
  for (std::size_t axis = 0; axis < a.sizes.size(); ++axis) {
    if (step_of(a, axis) != step_of(b, axis)) return false;
  }
  return true;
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
