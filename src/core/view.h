// Questions about strided views, and their validation.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "chanwise/tensor.h"

namespace chanwise {

/// A view in its role in a problem.
struct Operand {
  std::string_view name;
  const View* view;
  bool written;
};

/// Holds the place of an optional operand that is left out, where a later one is given.
const View& absent_view();
inline const View* view_in(const std::optional<View>& view) { return view ? &*view : &absent_view(); }

/// The value, which is added if it is absent.
template <class Value>
Value& made(std::optional<Value>& value) {
  return value ? *value : value.emplace();
}

/// The size of an axis, which is 0 if the view lacks that one, and empty if the view has none yet.
inline std::optional<std::int64_t> size_on(const View& view, std::size_t axis) {
  return view.sizes.empty() ? std::nullopt : std::optional(view.sizes[axis]);
}

/// The sizes from this axis on, if there are any.
Dims sizes_from(const Dims& sizes, std::size_t axis);

/// Throws unless the sizes are non-negative and their product is within `size_limit`.
std::int64_t element_count(const Dims& sizes, std::string_view name = "a tensor");

/// The offsets, in elements from the first, of the lowest and highest that a valid, non-empty view holds.
struct Extent {
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
};
Extent extent_of(const View& view);

/// Whether a valid, non-empty view can be written: each axis steps past all that the axes of smaller stride reach.
bool has_distinct_elements(const View& view);

void validate(const Operand& operand);

/// Throws unless these are the sizes of a batch of two-dimensional images.
void check_image(const Dims& input);

/// Throws unless the operand is absent, or valid with this type and these sizes.
void expect(const Operand& operand, DType dtype, const Dims& sizes);

/// The stride of an axis, or 0 if the axis has one element or the view none, so that it is safe to multiply.
std::int64_t step_of(const View& view, std::size_t axis);

/// The most neighbours along an axis that one aligned access can move, wherever in the view they are.
int grain_of(const View& view, std::size_t axis);

/// Channels last only if the view is dense in that layout and not in the other.
Layout layout_of(const View& view);

/// The layout of results: channels last if they lie closer together than the pixels, and the shape does not leave that
/// open. PyTorch's compiled code relies on this being the rule of `is_channels_last`, in _arrays/call.py.
Layout layout_like(const View& image);

/// A dense view whose axes lie in memory in this order, the outermost first.
View dense_in_order(DType dtype, const Dims& sizes, const Dims& order);

/// The same elements, with an axis taken as several of these sizes, whose product must be its own.
View split_axis(const View& view, std::size_t axis, const Dims& sizes);

/// The view's axes in this order, where -1 stands for a new axis of one element and stride 0.
View rearranged(const View& view, const Dims& axes);

/// The view with a new axis of one element, which counts as contiguous.
View with_axis(const View& view, std::size_t axis);

/// The view with these sizes, where its axes of one element repeat that.
View broadcast_to(const View& view, const Dims& sizes);

/// The offset of each element from the first, in row-major order.
std::vector<std::int64_t> offsets_of(const View& view);

/// Whether two views of one shape have their elements at the same offsets.
bool lie_alike(const View& a, const View& b);

/// "8x96x56x56" for 'x'.
std::string join(const Dims& values, char separator = 'x');

std::size_t hash_of(const View& view, std::size_t seed);
std::size_t hash_of(const Dims& values, std::size_t seed);

}  // namespace chanwise
