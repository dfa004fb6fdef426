// The input rows of a tile that is computed in one shot, without a loop.
#pragma once

#include "ops/depthwise/direct/operands.cuh"

namespace chanwise::depthwise::direct {

/// Hands over the rows that `Rows` output rows meet, by layer and then by row. All the loads of a layer start together,
/// before the one in front of it is used.
template <int Rows, int Layers>
class Shot {
  static constexpr int first_row = row_pace.first_input();
  static constexpr int rows = row_pace.end_input(Rows) - first_row;

 public:
  /// `layer_of` gives each of the layers.
  template <class LayerOf>
  __device__ __forceinline__ Shot(const Source& source, const LayerOf& layer_of) : source_(source) {
    unrolled<Layers>([&](auto layer) { layers_[layer] = layer_of(layer); });
    fetch(0);
  }

  /// Calls `use(window, output_row, row_tap, layer)` for each pair of an input row and an output row that meet.
  template <class Use>
  __device__ __forceinline__ void take(const Use& use) {
    unrolled<Layers * rows>([&](auto index) {
      constexpr int layer = decltype(index)::value / rows;
      constexpr int row = decltype(index)::value % rows;
      if constexpr (row == 0 && layer + 1 < Layers) fetch(layer + 1);
      Window window;
      source_.widen(fetched_[layer][row], window, layers_[layer], first_row + row);
#pragma unroll
      for (int output_row = 0; output_row < Rows; ++output_row) {
        const int tap = row_pace.tap_between(output_row, first_row + row);
        if (tap >= 0) use(window, output_row, tap, layer);
      }
    });
  }

 private:
  __device__ __forceinline__ void fetch(int layer) {
    unrolled<rows>([&](auto row) { source_.fetch(fetched_[layer][row], layers_[layer], first_row + row); });
  }

  const Source& source_;
  Source::Layer layers_[Layers];
  FetchedWindow fetched_[Layers][rows];
};

}  // namespace chanwise::depthwise::direct
