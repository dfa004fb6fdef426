// The products of forward.cuh on tensor cores.
// Tiles:  warp = 2 x 8 own pixels, which it multiplies over the channels with every 8 other pixels that they meet under
//         TEAM_ROWS rows of entries. The results are a band of those matrices; the rest is dropped.
// Limits: sm_80, the product, and 16-bit or split elements.
#include "ops/correlation/tiled/forward.cuh"
#include "ops/correlation/tiled/products.cuh"

namespace chanwise::correlation::tiled {

class Sums {
 public:
  /// Four planes are 32 channels, or both parts of 16.
  __device__ __forceinline__ void add(int place) {
    const ThreadPosition position;
    const int first_column = position.column / band_columns * band_columns;
    const int matrix = thread_index() % 32 / 8;
    const int line = thread_index() % 8;
    const int own = place + line * OwnTile::line_bytes +
                    OwnTile::offset_of(matrix / 2, position.row + matrix % 2, position.phase, first_column);
    const int other = place + line * OtherTile::line_bytes +
                      OtherTile::offset_of(matrix, position.row * ROW_SLOPE + position.team * TEAM_ROWS, position.phase,
                                           first_column * COLUMN_SLOPE);
#pragma unroll
    for (int plane = 0; plane < shape.planes(); plane += 4) {
      u32 a[2][4];
      load_matrices<COPIES_TILES>(a[0], own + plane * OwnTile::plane_bytes);
      load_matrices<COPIES_TILES>(a[1], own + (plane + 2) * OwnTile::plane_bytes);
#pragma unroll
      for (int i = 0; i < met_rows * blocks; ++i) {
        u32 b[4];
        load_matrices<COPIES_TILES>(b, other + OtherTile::offset_of(plane, i / blocks, 0, i % blocks * 8));
        add_products(sums_[i / blocks][i % blocks], [&](float (&sum)[4]) {
          constexpr bool split = Split<Element>::parts > 1;
#pragma unroll
          for (int term = 0; term < (split ? Split<Element>::terms : 2); ++term) {
            const int left = split ? left_part<Element>(term) : term;
            const int right = split ? right_part<Element>(term) : term;
            multiply_16<Part>(sum, a[left], b[2 * right], b[2 * right + 1]);
          }
        });
      }
    }
  }

  __device__ __forceinline__ void stage() const {
    const ThreadPosition position;
    const int first_entry = thread_index() % 4 * 2 - position.column % band_columns * COLUMN_SLOPE - LEAD;
#pragma unroll
    for (int i = 0; i < 2 * blocks; ++i) {
      const int entry_column = first_entry + i / 2 * 8 + i % 2;
      if (entry_column < 0 || entry_column >= SECTION_COLUMNS) continue;
#pragma unroll
      for (int j = 0; j < 2 * TEAM_ROWS; ++j) {
        const int below = j % 2;
        const int entry_row = position.team * TEAM_ROWS + j / 2;
        store_shared(result_offset(entry_row * SECTION_COLUMNS + entry_column, position.pixel(below)),
                     sums_[j / 2 + below * ROW_SLOPE][i / 2][2 * below + i % 2]);
      }
    }
  }

 private:
  static constexpr int met_rows = ROW_SLOPE + TEAM_ROWS;
  static constexpr int blocks = shape.band_width() / 8;

  float sums_[met_rows][blocks][4] = {};
};

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    banded_correlation(const __grid_constant__ Parameters p, const Element* first, const Element* second,
                       Element* output) {
  correlate<Sums>(p, first, second, output);
}

}  // namespace chanwise::correlation::tiled
