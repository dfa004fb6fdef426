#include "ops/shared/vector/lanes.h"

#include <utility>

namespace chanwise::packing {

Verdict verdict_of(const LaneKernels& kernels, const Work& work, std::function<void(const Operands&)> run) {
  // In proportion to the work, so that the widest vectors win whatever the batch.
  const double multiply_adds_per_us = 4000.0 * kernels.lanes;
  return std::vector{
      Schedule{.on_host = std::move(run), .estimate_us = work.multiply_adds / multiply_adds_per_us, .fast = true}};
}

Grid ones(const LaneKernels& kernels) {
  alignas(64) static constinit std::array<float, most_lanes> narrow{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
  alignas(64) static constinit std::array<double, most_lanes / 2> wide{1, 1, 1, 1, 1, 1, 1, 1};
  void* const data = kernels.dtype == DType::float64 ? static_cast<void*>(wide.data()) : narrow.data();
  return {.data = static_cast<std::byte*>(data)};
}

Lanes::Lanes(const LaneKernels& kernels, void* data, DType dtype, const i64 (&strides)[3])
    : kernels_(kernels),
      data_(static_cast<std::byte*>(data)),
      element_bytes_(size_of(dtype)),
      strides_{strides[0] * element_bytes_, strides[1] * element_bytes_, strides[2] * element_bytes_},
      box_{.dtype = dtype} {}

i64 Lanes::list_lines(const Point& first, const Point& sizes, std::vector<CacheLines>& lines) const {
  const bool dense = strides_[2] >= 0 && strides_[2] < cache_line;
  if (sizes[0] * sizes[1] * sizes[2] == 0 || !(dense || box_.adjacent)) return 0;
  const bool whole_rows = strides_[1] == sizes[2] * strides_[2];
  const i64 length = whole_rows ? sizes[1] * sizes[2] : sizes[2];
  const i64 count = dense ? (length - 1) * strides_[2] / cache_line + 1 : length;
  const std::size_t before = lines.size();
  for (int lane = 0; lane < (box_.adjacent ? 1 : box_.lanes); ++lane) {
    const std::byte* const corner = in_place(first).data + (box_.adjacent ? 0 : box_.offsets[lane]);
    for (i64 plane = 0; plane < sizes[0]; ++plane) {
      for (i64 row = 0; row < (whole_rows ? 1 : sizes[1]); ++row) {
        lines.push_back({corner + plane * strides_[0] + row * strides_[1], dense ? cache_line : strides_[2], count});
      }
    }
  }
  return count * static_cast<i64>(lines.size() - before);
}

void Lanes::move(void (*kernel)(const Transfer&), const Point& first, const Point& sizes, const Grid& packed,
                 const Point& directions) {
  if (sizes[0] * sizes[1] * sizes[2] == 0) return;
  box_.memory = in_place(first).data;
  box_.packed = packed;
  for (int axis = 0; axis < 3; ++axis) {
    box_.sizes[axis] = sizes[axis];
    box_.strides[axis] = strides_[axis] * directions[axis];
  }
  // Rows that follow each other on both sides make one long row, which is transposed with less waste.
  for (int axis = 1; axis >= 0; --axis) {
    i64& length = box_.sizes[2];
    if (box_.sizes[axis] == 1 || packed.steps[axis] != length * packed.steps[2]) continue;
    if (length == 1) box_.strides[2] = box_.strides[axis];
    if (box_.strides[axis] != length * box_.strides[2]) continue;
    length *= box_.sizes[axis];
    box_.sizes[axis] = 1;
  }
  kernel(box_);
}

}  // namespace chanwise::packing
