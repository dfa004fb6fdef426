// A block's results on their way out. They pass through shared memory, so that whole sectors are stored in any layout.
#pragma once

#include "device/vector.cuh"
#include "ops/correlation/tiled/tile.cuh"

namespace chanwise::correlation::tiled {

constexpr int result_offset(int layer, int pixel) {
  return (LAYERS_INNER ? pixel : layer) * shape.result_pitch() +
         (LAYERS_INNER ? layer : pixel) * static_cast<int>(sizeof(Sum));
}

/// Calls `visit(layer, row, column, offset)` for this thread's share of the results, a grain at a time.
template <class Visit>
__device__ __forceinline__ void for_each_grain(const Parameters& p, Stretch rows, Stretch columns, const Visit& visit) {
  constexpr u32 inners = (LAYERS_INNER ? shape.layers() : shape.pixels()) / RESULT_GRAIN;
  constexpr u32 outers = LAYERS_INNER ? shape.pixels() : shape.layers();
  constexpr u32 lanes = lesser<u32>(inners, threads);
  constexpr u32 crews = threads / lanes;
  const u32 crew = thread_index() / lanes;
  if (crew >= crews) return;
#pragma unroll 1
  for (u32 inner = thread_index() % lanes; inner < inners; inner += lanes) {
#pragma unroll 2
    for (u32 outer = crew; outer < outers; outer += crews) {
      const u32 layer = LAYERS_INNER ? inner * RESULT_GRAIN : outer;
      const u32 pixel = LAYERS_INNER ? outer : inner * RESULT_GRAIN;
      const int row = rows.result(p.rows, pixel / width);
      const int column = columns.result(p.columns, pixel % width);
      if (row < p.rows.results && column < p.columns.results) visit(layer, row, column, result_offset(layer, pixel));
    }
  }
}

/// A `Target` tells whether it `has` a layer, and gives a result's `address` and its `exact` value.
template <class Target>
__device__ __forceinline__ void store_results(const Parameters& p, Stretch rows, Stretch columns,
                                              const Target& target) {
  struct alignas(RESULT_GRAIN * sizeof(Sum)) Sums {
    Sum at[RESULT_GRAIN];
  };
  const auto divisor = static_cast<Sum>(p.sides.geometry.divisor);
  Sum zero_if_finite = 0;
  for_each_grain(p, rows, columns, [&](u32 layer, int row, int column, int offset) {
    if (!target.has(layer)) return;
    Sums sums = load_shared<Sums>(offset);
#pragma unroll
    for (Sum& sum : sums.at) {
      zero_if_finite += 0 * sum;
      sum = finite_quotient(sum, divisor);
    }
    Vector<Element, RESULT_GRAIN>::rounded(sums.at).store(target.address(layer, row, column));
  });
  if (zero_if_finite == 0) return;

  for_each_grain(p, rows, columns, [&](u32 layer, int row, int column, int offset) {
#pragma unroll 1
    for (int i = 0; i < RESULT_GRAIN && target.has(layer); ++i) {
      if (0 * load_shared<Sum>(offset + i * sizeof(Sum)) == 0) continue;
      const u32 own_layer = layer + (LAYERS_INNER ? i : 0);
      const int own_column = column + (LAYERS_INNER ? 0 : i);
      store_global(target.address(own_layer, row, own_column),
                   narrow<Element>(target.exact(own_layer, row, own_column)));
    }
  });
}

}  // namespace chanwise::correlation::tiled
