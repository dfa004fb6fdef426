// The products of backward.cuh on tensor cores.
// Tiles:  warp = 2 x 8 own pixels by all the block's channels. For each row of other pixels that they meet, their
//         entries form a banded matrix, which multiplies that row.
// Limits: sm_80, the product, and 16-bit or split elements.
#include "ops/correlation/tiled/backward.cuh"
#include "ops/correlation/tiled/products.cuh"

namespace chanwise::correlation::tiled {

constexpr int other_parts = Split<Element>::parts;
// The sum over a window has more digits than a 16-bit element.
constexpr int band_parts = other_parts > 1 ? other_parts : WINDOWED ? 3 : 1;

template <class T>
__device__ __forceinline__ void put_pair(u32 (&band)[band_parts][4], int quarter, T low, T high) {
  if constexpr (sizeof(T) == 2) {
    band[0][quarter] = low.bits | u32{high.bits} << 16;
  } else {
#pragma unroll
    for (auto& part : band) {
      part[quarter] = narrow_pair<Part>(low, high);
      low -= widen_field<Part>(part[quarter], 0);
      high -= widen_field<Part>(part[quarter], 1);
    }
  }
}

class Sums {
 public:
  template <class ReadOwn>
  __device__ explicit Sums(const ReadOwn& /*read_own*/) {}

  __device__ __forceinline__ void add(Skew skew) {
    const ThreadPosition position;
    const int lane = thread_index() % 32;
    const int other = lane % 8 * OtherTile::line_bytes +
                      OtherTile::offset_of(lane / 16, position.row, position.phase,
                                           position.column / band_columns * band_columns + lane / 8 % 2 * 8);
#pragma unroll
    for (int i = 0; i < (SECTION_ROWS + 1) * steps; ++i) {
      const int row = i / steps;
      const int column = i % steps * 16;
      u32 band[band_parts][4];
      load_band(band, position, skew, row, column);
#pragma unroll
      for (int group = 0; group < groups; group += 2) {
        u32 b[other_parts][4];
#pragma unroll
        for (int part = 0; part < other_parts; ++part) {
          load_matrices<!COPIES_TILES>(b[part], other + OtherTile::offset_of(plane_of(group, part), row, 0, column));
        }
        add_group(sums_[group], band, b, 0);
        add_group(sums_[group + 1], band, b, 2);
      }
    }
  }

  __device__ __forceinline__ void stage() const {
    const ThreadPosition position;
#pragma unroll
    for (int i = 0; i < 4 * groups; ++i) {
      const int channel = i / 4 * group_channels + thread_index() % 4 * 2 + i % 2;
      store_shared(result_offset(channel, position.pixel(i / 2 % 2)), sums_[i / 4][i % 4]);
    }
  }

 private:
  static constexpr int steps = shape.band_width() / 16;

  /// The matrix from the own pixels to 16 others.
  static __device__ __forceinline__ void load_band(u32 (&band)[band_parts][4], const ThreadPosition& position,
                                                   Skew skew, int row, int column) {
    const int first_entry = column + thread_index() % 4 * 2 - position.column % band_columns - LEAD;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int below = quarter % 2;
      const auto value = [&](int entry_column) {
        const bool present =
            row >= below && row - below < SECTION_ROWS && static_cast<u32>(entry_column) < SECTION_COLUMNS;
        const int pixel =
            position.pixel(below) + (position.row + below) * (volume_width - width) + skew.of(entry_column);
        return present ? load_shared<Staged>(volume_offset(row - below, entry_column, pixel)) : Staged{};
      };
      put_pair(band, quarter, value(first_entry + quarter / 2 * 8), value(first_entry + quarter / 2 * 8 + 1));
    }
  }

  /// The small terms come first, and the smallest are left out.
  static __device__ __forceinline__ void add_group(float (&sum)[4], const u32 (&band)[band_parts][4],
                                                   const u32 (&b)[other_parts][4], int first) {
    add_products(sum, [&](float (&to)[4]) {
#pragma unroll
      for (int term = band_parts * other_parts - 1; term >= 0; --term) {
        const int left = term / other_parts;
        const int right = term % other_parts;
        if (left + right < band_parts) multiply_16<Part>(to, band[left], b[right][first], b[right][first + 1]);
      }
    });
  }

  float sums_[groups][4] = {};
};

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    banded_correlation_gradients(const __grid_constant__ Parameters p, const Element* first, const Element* second,
                                 const Element* volume, Element* first_gradient, Element* second_gradient) {
  differentiate<Sums>(p, first, second, volume, first_gradient, second_gradient);
}

}  // namespace chanwise::correlation::tiled
