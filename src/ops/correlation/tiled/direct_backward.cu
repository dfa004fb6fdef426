// The sums of backward.cuh by ordinary arithmetic.
// Tiles:  thread = THREAD_ROWS own pixels below each other, by 16 channels. Each other pixel that it reads serves all
//         of them.
// Limits: none beyond the tiles'.
#include "ops/correlation/tiled/backward.cuh"

namespace chanwise::correlation::tiled {

class Sums {
 public:
  template <class ReadOwn>
  __device__ __forceinline__ explicit Sums(const ReadOwn& read_own) {
    const ThreadPosition position;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * thread_channels; ++i) {
      const int below = i / thread_channels;
      const int channel = i % thread_channels;
      own_[below][channel] =
          DIFFERENCE ? read_own(position.team * thread_channels + channel, position.pixel(below)) : 0;
    }
  }

  __device__ __forceinline__ void add(Skew /*skew*/) {
    const ThreadPosition position;
#pragma unroll 1
    for (int row = 0; row < THREAD_ROWS - 1 + SECTION_ROWS; ++row) {
      const int first = OtherTile::offset_of(plane_of(2 * position.team, 0), position.row + row, position.phase,
                                             position.column + LEAD);
#pragma unroll 3
      for (int column = 0; column < SECTION_COLUMNS; ++column) {
        Sum entries[THREAD_ROWS];
#pragma unroll
        for (int below = 0; below < THREAD_ROWS; ++below) {
          const bool present = static_cast<u32>(row - below) < SECTION_ROWS;
          entries[below] =
              present ? widen(load_shared<Staged>(volume_offset(row - below, column, position.pixel(below)))) : 0;
        }
#pragma unroll
        for (int channel = 0; channel < thread_channels; channel += plane_channels) {
          const int plane = plane_of(channel / group_channels, channel % group_channels / plane_channels);
          add_terms(entries, load_shared<Channels>(first + OtherTile::offset_of(plane, 0, 0, column)), channel);
        }
      }
    }
  }

  __device__ __forceinline__ void stage() const {
    const ThreadPosition position;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * thread_channels; ++i) {
      const int below = i / thread_channels;
      const int channel = i % thread_channels;
      store_shared(result_offset(position.team * thread_channels + channel, position.pixel(below)),
                   sums_[below][channel]);
    }
  }

 private:
  __device__ __forceinline__ void add_terms(const Sum (&entries)[THREAD_ROWS], const Channels& others,
                                            int first_channel) {
#pragma unroll
    for (int i = 0; i < THREAD_ROWS * plane_channels; ++i) {
      const int below = i / plane_channels;
      const int channel = first_channel + i % plane_channels;
      const Sum other = others.at[i % plane_channels];
      sums_[below][channel] +=
          DIFFERENCE ? signed_by(own_[below][channel], other, entries[below]) : entries[below] * other;
    }
  }

  Sum own_[THREAD_ROWS][thread_channels];
  Sum sums_[THREAD_ROWS][thread_channels] = {};
};

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    direct_correlation_gradients(const __grid_constant__ Parameters p, const Element* first, const Element* second,
                                 const Element* volume, Element* first_gradient, Element* second_gradient) {
  differentiate<Sums>(p, first, second, volume, first_gradient, second_gradient);
}

}  // namespace chanwise::correlation::tiled
