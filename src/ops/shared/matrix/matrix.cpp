#include "ops/shared/matrix/matrix.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "core/line.h"

namespace chanwise::matrix {
namespace {

// Leaves room for the indices of a last tile that is partly empty.
constexpr i64 narrow_limit = i64{1} << 30;

// A tensor per column has its elements even if there are no rows.
View held_by(const Tensor& tensor) {
  View view = tensor.view;
  for (std::size_t axis = 0; tensor.per_column && axis < view.sizes.size(); ++axis) {
    if (view.strides[axis] == 0) view.sizes[axis] = 1;
  }
  return view;
}

void append_axis(const Tensors& tensors, std::size_t axis, AxisGroup& group) {
  const auto stride = [&](int operand) { return tensors[operand] ? step_of(held_by(tensors[operand]), axis) : 0; };
  const int last = group.rank - 1;
  bool continues = last >= 0;
  for (int operand = 0; continues && operand < most_operands; ++operand) {
    continues = stride(operand) == group.strides[operand][last] * group.sizes[last];
  }
  if (!continues) {
    for (int operand = 0; operand < most_operands; ++operand) group.strides[operand][group.rank] = stride(operand);
    group.sizes[group.rank++] = 1;
  }
  const i64 size = tensors[0].view.sizes[axis];
  group.sizes[group.rank - 1] *= size;
  group.count *= size;
}

void close(AxisGroup& group) {
  if (group.rank == 0 || group.count == 0) group = AxisGroup{.count = group.count, .rank = 1, .sizes = {group.count}};
  for (int axis = 0; axis < group.rank; ++axis) {
    group.divisors[axis] = Divisor::of(static_cast<int>(std::clamp<i64>(group.sizes[axis], 1, narrow_limit)));
  }
}

// The longest run that is one access in this tensor.
int grain_in(const Arrangement& arrangement, int operand) {
  const AxisGroup& inner = arrangement.inner();
  if (inner.strides[operand][0] != 1) return 1;
  const View& view = arrangement.tensors[operand].view;
  i64 grain = std::gcd<i64>(inner.sizes[0], view.alignment / size_of(view.dtype));
  for (int axis = 0; axis < most_axes; ++axis) {
    grain = std::gcd(grain, arrangement.outer().strides[operand][axis]);
    if (axis > 0) grain = std::gcd(grain, inner.strides[operand][axis]);
  }
  return static_cast<int>(grain);
}

bool needs_wide_indices(const Arrangement& arrangement) {
  const auto reaches_far = [](const Tensor& tensor) {
    if (!tensor || element_count(held_by(tensor).sizes) == 0) return false;
    const Extent extent = extent_of(held_by(tensor));
    return extent.highest - extent.lowest >= narrow_limit;
  };
  return std::max(arrangement.inner().count, arrangement.outer().count) >= narrow_limit ||
         std::ranges::any_of(arrangement.tensors, reaches_far);
}

}  // namespace

double Arrangement::bytes() const {
  double per_element = 0;
  for (const auto& tensor : tensors) per_element += tensor && !tensor.per_column ? size_of(tensor.view.dtype) : 0;
  return per_element * static_cast<double>(matrix.rows.count) * static_cast<double>(matrix.columns.count);
}

int Arrangement::widest_element() const {
  int size = 1;
  for (const auto& tensor : tensors)
    size = std::max(size, tensor && !tensor.per_column ? size_of(tensor.view.dtype) : 0);
  return size;
}

DType Arrangement::dtype(int operand) const { return tensors[tensors[operand] ? operand : 0].view.dtype; }

Arrangement arrange(const Tensors& tensors, int leader, std::bitset<most_axes> row_axes) {
  const View& view = tensors[leader].view;
  std::vector<std::size_t> axes;
  for (std::size_t axis = 0; axis < view.sizes.size(); ++axis) {
    if (view.sizes[axis] != 1) axes.push_back(axis);
  }
  std::ranges::stable_sort(axes, {}, [&](std::size_t axis) { return std::abs(step_of(view, axis)); });
  Arrangement arrangement{.tensors = tensors, .row_major = axes.empty() || !row_axes[axes.front()]};
  auto& [rows, columns] = arrangement.matrix;
  for (const std::size_t axis : axes) append_axis(tensors, axis, row_axes[axis] ? rows : columns);
  close(rows);
  close(columns);
  return arrangement;
}

int widest_run(const Arrangement& arrangement) {
  int width = 0;
  for (int operand = 0; operand < most_operands; ++operand) {
    const auto& tensor = arrangement.tensors[operand];
    if (tensor && !tensor.per_column && arrangement.inner().strides[operand][0] == 1) {
      width = std::gcd(width, grain_in(arrangement, operand));
    }
  }
  return std::clamp(width, 1, max_alignment / arrangement.widest_element());
}

bool is_scattered(const Arrangement& arrangement, int operand, int width) {
  return arrangement.tensors[operand] &&
         grain_in(arrangement, operand) < std::min(width, max_alignment / size_of(arrangement.dtype(operand)));
}

void add_tensors(const Arrangement& arrangement, int width, int operands, Launch& launch, int transposed) {
  int scattered = 0;
  for (int operand = 0; operand < operands; ++operand) {
    const Tensor& tensor = arrangement.tensors[arrangement.tensors[operand] ? operand : 0];
    if (operand != transposed && is_scattered(arrangement, operand, width)) scattered |= 1 << operand;
    launch.pointers.push_back(tensor.slot);
    launch.shifts.push_back(tensor.shift);
  }
  launch.kernel.add({{"ROW_MAJOR", arrangement.row_major},
                     {"ROW_AXES", arrangement.matrix.rows.rank},
                     {"COLUMN_AXES", arrangement.matrix.columns.rank},
                     {"WIDTH", width},
                     {"SCATTERED", scattered},
                     {"WIDE_INDICES", needs_wide_indices(arrangement)}});
}

void check_dtypes(std::span<const Operand> operands) {
  const DType first = operands.front().view->dtype;
  for (const auto& [name, view, written] : operands) {
    if (view == &absent_view()) continue;
    if (!is_floating(view->dtype)) throw InvalidArgument(std::string(name) + " must have a floating-point dtype");
    if ((view->dtype == DType::float64) != (first == DType::float64)) {
      throw InvalidArgument(std::string(name) + " has dtype " + name_of(view->dtype, dtype_names) + " and the input " +
                            name_of(first, dtype_names) + ", but float64 mixes with no other");
    }
  }
}

}  // namespace chanwise::matrix
