// The sums of forward.cuh by ordinary arithmetic.
// Tiles:  thread = THREAD_ROWS own pixels below each other, by TEAM_ROWS rows of entries. Each other pixel that it
//         reads serves all of them.
// Limits: none beyond the tiles'.
#include "ops/correlation/tiled/forward.cuh"

namespace chanwise::correlation::tiled {

__device__ __forceinline__ void add_terms(Sum& sum, const Channels& a, const Channels& b) {
  // Differences all have one sign, so they are added up in short runs, which costs nothing.
  Sum run = 0;
#pragma unroll
  for (int channel = 0; channel < plane_channels; ++channel) {
    if (!DIFFERENCE) sum += a.at[channel] * b.at[channel];
    const Sum distance = absolute(a.at[channel] - b.at[channel]);
    run = channel == 0 ? distance : run + distance;
  }
  if (DIFFERENCE) sum += run;
}

class Sums {
 public:
  __device__ __forceinline__ void add(int /*place*/) {
    const ThreadPosition position;
#pragma unroll 1
    for (int plane = 0; plane < shape.planes(); ++plane) {
      Channels own[THREAD_ROWS];
#pragma unroll
      for (int below = 0; below < THREAD_ROWS; ++below) {
        own[below] =
            load_shared<Channels>(OwnTile::offset_of(plane, position.row + below, position.phase, position.column));
      }
      const int first = OtherTile::offset_of(plane, position.row * ROW_SLOPE + position.team * TEAM_ROWS,
                                             position.phase, position.column * COLUMN_SLOPE + LEAD);
#pragma unroll
      for (int i = 0; i < met_rows * SECTION_COLUMNS; ++i) {
        const int row = i / SECTION_COLUMNS;
        const int column = i % SECTION_COLUMNS;
        const auto other = load_shared<Channels>(first + OtherTile::offset_of(0, row, 0, column));
#pragma unroll
        for (int below = 0; below < THREAD_ROWS; ++below) {
          const int entry_row = row - below * ROW_SLOPE;
          if (entry_row >= 0 && entry_row < TEAM_ROWS)
            add_terms(sums_[below][entry_row * SECTION_COLUMNS + column], own[below], other);
        }
      }
    }
  }

  __device__ __forceinline__ void stage() const {
    const ThreadPosition position;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * entries; ++i) {
      store_shared(result_offset(position.team * entries + i % entries, position.pixel(i / entries)),
                   sums_[i / entries][i % entries]);
    }
  }

 private:
  static constexpr int met_rows = (THREAD_ROWS - 1) * ROW_SLOPE + TEAM_ROWS;
  static constexpr int entries = TEAM_ROWS * SECTION_COLUMNS;

  Sum sums_[THREAD_ROWS][entries] = {};
};

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    direct_correlation(const __grid_constant__ Parameters p, const Element* first, const Element* second,
                       Element* output) {
  correlate<Sums>(p, first, second, output);
}

}  // namespace chanwise::correlation::tiled
