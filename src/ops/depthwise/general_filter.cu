// The forward pass and the input gradient from the definition, for any valid problem.
// Tiles:  thread = one output.
// Limits: none. FOLDS is set in the input gradient of a padding mode.
#include "device/index.cuh"
#include "ops/depthwise/epilogue.cuh"
#include "ops/depthwise/general_parameters.h"
#include "ops/depthwise/regions.cuh"

namespace chanwise::depthwise {

// Covers a row of 3 or 7 taps with little waste.
inline constexpr int column_batch = 4;

// Sets the spatial coordinates of `at` to those of one of the positions that are not skipped.
__device__ inline void place(const GeneralFilter& p, Index position, Position<Index>& at) {
  int slab = 0;
  for (; position >= p.slabs[slab]; ++slab) position -= static_cast<Index>(p.slabs[slab]);
#pragma unroll
  for (int axis = 2; axis >= 0; --axis) {
    const auto first = static_cast<Index>(p.skipped[axis].first);
    const auto size = static_cast<Index>(p.skipped[axis].size);
    const i64 all = p.geometry.axes[axis].output;
    Index& coordinate = at.spatial[axis];
    coordinate = take_from(position, axis < slab ? size : axis == slab ? all - size : all);
    if (axis < slab) coordinate += first;
    if (axis == slab && coordinate >= first) coordinate += size;
  }
}

// An input's gradient under a padding mode is the sum of those of its copies.
__device__ inline Total fold_at(const GeneralFilter& p, const Element* gradient, const Element* weight,
                                const Position<Index>& at) {
  const auto copies_on = [&](int axis) {
    const auto size = static_cast<Index>(p.geometry.axes[axis].output);
    return Copies<Index>(p.folded, at.spatial[axis], size, -static_cast<Index>(p.before[axis]),
                         size + static_cast<Index>(p.after[axis]));
  };
  const auto depths = copies_on(0);
  const auto rows = copies_on(1);
  const auto columns = copies_on(2);
  Total sum = 0;
  for (Index depth = 0; depth < depths.count(); ++depth) {
    for (Index row = 0; row < rows.count(); ++row) {
      for (Index column = 0; column < columns.count(); ++column) {
        sum += filter_at<Index, column_batch>(p.geometry, gradient, weight,
                                              {at.image, at.channel, {depths[depth], rows[row], columns[column]}});
      }
    }
  }
  return sum;
}

extern "C" __global__ void general_filter(const __grid_constant__ GeneralFilter p, const Element* input,
                                          const Element* weight, Result* output, const Bias* bias,
                                          const Element* residual, const float* weight_scales,
                                          const Label* input_labels, const Label* output_labels) {
  follow_earlier_kernels();
  const Geometry& geometry = p.geometry;
  const i64 threads = i64{block_count()} * general_threads;
  for (i64 next = i64{block_index()} * general_threads + thread_index(); next < p.outputs; next += threads) {
    auto index = static_cast<Index>(next);
    Position<Index> at{};
    if (p.channels_last) at.channel = take_from(index, p.output_channels);
    place(p, take_from(index, p.positions), at);
    if (!p.channels_last) at.channel = take_from(index, p.output_channels);
    at.image = index;
    const Total sum = FOLDS ? fold_at(p, input, weight, at)
                            : filter_at<Index, column_batch>(geometry, input, weight, at,
                                                             Regions{geometry, input_labels, output_labels});
    store_global(output + offset_of(geometry.output, at),
                 narrow<Result>(finish_at(geometry, sum, p.has_bias ? bias : nullptr, residual, weight_scales, at)));
  }
}

}  // namespace chanwise::depthwise
