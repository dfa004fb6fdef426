// What the two kernels share: a block's place in the sheet, the copies of its rows, and their way into matrices.
#pragma once

#include "device/non_finite.cuh"
#include "ops/depthwise/banded_last/march_parameters.h"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise::last {

using Pixel = Packet<warp_channels>;

/// Zeros in a matrix spread a NaN or Inf. A block that meets one goes over its outputs again with ordinary arithmetic,
/// a *patch* of so many at a time.
inline constexpr int patch_columns = 4;

__device__ inline int lane_index() { return thread_index() & 31; }
__device__ inline int warp_index() { return thread_index() >> 5; }

__device__ inline float element_if(bool present, const Element* address) {
  return widen(Element{load_global_if<1>(present, address).words[0]});
}

/// A block's share of the sheet.
struct WorkRange {
  int part;
  int first_channel;
  int first_piece;
  int first_row;
  int rows;

  __device__ explicit WorkRange(const March& p) : part(static_cast<int>(block_index())) {
    first_channel = p.channel_groups.take_from(part) * block_channels;
    int band = part;
    first_piece = p.piece_groups.take_from(band) * pieces;
    first_row = band * p.band;
    rows = lesser(p.band, p.rows - first_row);
  }

  /// Where the inputs of one of its pieces start, counted in the sheet's.
  [[nodiscard]] __device__ int input_piece(const March& p, int piece) const {
    return first_piece + piece + p.output_pieces.quotient(first_piece + piece);
  }
  /// And in a row in shared memory.
  [[nodiscard]] __device__ int input_offset(const March& p, int piece) const {
    return (input_piece(p, piece) - input_piece(p, 0)) * piece_bytes;
  }

  /// Calls `use(at, columns)` for a warp's share of the block's outputs, while that returns true. Each call gets up to
  /// `patch_columns` of a row, and a lane has one channel.
  template <class Use>
  __device__ __forceinline__ void for_patches(const March& p, const Use& use) const {
    constexpr int across = pieces * piece_columns / patch_columns;
    const Geometry& geometry = p.sums.geometry;
    const int channel = first_channel + lane_index();
    if (channel >= geometry.channels) return;
#pragma unroll 1
    for (int index = warp_index(); index < rows * across; index += warps) {
      const int place = index % across * patch_columns;
      int beside = first_piece + place / piece_columns;
      const int column = p.output_pieces.take_from(beside) * piece_columns + place % piece_columns;
      int above = first_row + index / across;
      const int row = p.image_rows.take_from(above);
      const int image = above * p.across + beside;
      const int columns = static_cast<int>(geometry.axes[2].output) - column;
      const bool exists = beside < p.across && image < geometry.images && row < geometry.axes[1].output && columns > 0;
      if (exists && !use(Position<int>{image, channel, {0, row, column}}, columns)) return;
    }
  }
};

/// The inputs that a patch meets through any 8 columns of taps, with zeros for the padding.
struct Window {
  static constexpr int columns = patch_columns + piece_columns - 1;

  float values[ROW_TAPS][columns];

  // The nearest input stands in for one that is absent. Loads with tests of their own would wait for each other.
  __device__ __forceinline__ Window(const Geometry& geometry, const Element* input, const Position<int>& at) {
    const auto wanted = [&](int axis, int tap) {
      return at.spatial[axis] + tap - static_cast<int>(geometry.axes[axis].pad);
    };
    const auto nearest = [&](int axis, int tap) {
      return greater(lesser(wanted(axis, tap), static_cast<int>(geometry.axes[axis].input) - 1), 0);
    };
    const auto mask = [&](int axis, int tap) { return opaque(wanted(axis, tap) == nearest(axis, tap) ? ~0U : 0); };
    input += offset_of(geometry.input, Position<int>{at.image, at.channel});
    i64 offsets[columns];
    u32 masks[columns];
#pragma unroll
    for (int column = 0; column < columns; ++column) {
      offsets[column] = nearest(2, column) * geometry.input.spatial[2];
      masks[column] = mask(2, column);
    }
#pragma unroll
    for (int row = 0; row < ROW_TAPS; ++row) {
      const Element* line = opaque(input + nearest(1, row) * geometry.input.spatial[1]);
      const u32 row_mask = mask(1, row);
#pragma unroll
      for (int column = 0; column < columns; ++column)
        values[row][column] =
            float_of_bits(bits_of_float(widen(load_global(line + offsets[column]))) & masks[column] & row_mask);
    }
  }
};

/// One thread's packets of a tensor's rows, from the block's first row down. A warp takes every eighth piece.
template <bool Input, class T>
class Rows {
 public:
  __device__ Rows(const March& p, const WorkRange& share, T* tensor, const Strides& strides)
      : p_(p), strides_(strides), above_(share.first_row) {
    row_ = p.image_rows.take_from(above_);
    const Axis& width = geometry().axes[2];
    const int channel = share.first_channel + lane_index() % 4 * packet_channels;
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      int beside = (Input ? share.input_piece(p, 0) : share.first_piece) + warp_index() + slot * warps;
      const int column = (Input ? p.input_pieces : p.output_pieces).take_from(beside) * piece_columns +
                         lane_index() / 4 - (Input ? static_cast<int>(width.pad) : 0);
      const bool present = beside < p.across && channel < geometry().channels &&
                           static_cast<u32>(column) < static_cast<u32>(Input ? width.input : width.output);
      images_[slot] = present ? static_cast<int>(geometry().images) - beside : 0;
      origins_[slot] = opaque(tensor + offset_of(strides, Position<int>{beside, channel, {0, 0, column}}));
    }
  }

  /// Starts to copy the next row to `offset`. It is zeros where the tensor has none, and unless `wanted`.
  __device__ void load(int offset, bool wanted) {
    for_packets(offset, wanted, [](int place, T* address, bool present) { copy_async<16>(place, address, present); });
  }

  /// Whether its packets of the next row hold a NaN or an Inf.
  __device__ bool finds_non_finite() {
    bool found = false;
    for_packets(0, true, [&](int /*place*/, T* address, bool present) {
      found |= any_non_finite<Element>(load_global_if<packet_channels>(present, address).words);
    });
    return found;
  }

  __device__ void store(int offset) {
    for_packets(offset, true, [](int place, T* address, bool present) {
      store_global_if(present, address, load_shared_if<packet_channels>(present, place));
    });
  }

 private:
  static constexpr int slots = (Input ? 2 : 1) * pieces / warps;

  [[nodiscard]] __device__ const Geometry& geometry() const { return p_.sums.geometry; }

  template <class Use>
  __device__ __forceinline__ void for_packets(int offset, bool wanted, const Use& use) {
    const Axis& height = geometry().axes[1];
    const int row = row_ - (Input ? static_cast<int>(height.pad) : 0);
    const bool exists = wanted && static_cast<u32>(row) < static_cast<u32>(Input ? height.input : height.output);
    const int image = above_ * p_.across;
    const i64 distance = image * strides_.image + row * strides_.spatial[1];
    offset += warp_index() * piece_bytes + pixel_offset(lane_index() / 4) + lane_index() % 4 * 16;
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      if (slot * warps >= pieces && warp_index() + slot * warps >= p_.input_row_pieces) break;
      use(offset + slot * warps * piece_bytes, origins_[slot] + distance, exists && image < images_[slot]);
    }
    if (++row_ == p_.image_rows.value) row_ = 0, ++above_;
  }

  const March& p_;
  const Strides& strides_;
  int above_;
  int row_;
  T* origins_[slots];
  int images_[slots];  // the packet exists in those rows of images that start before this one
};

/// The places of the rows in the ring.
class Stages {
 public:
  __device__ Stages(int offset, int bytes) : first_(offset), bytes_(bytes), offset_(offset) {}

  __device__ int next() {
    const int current = offset_;
    offset_ = offset_ == first_ + (stages_in_ring - 1) * bytes_ ? first_ : offset_ + bytes_;
    return current;
  }

 private:
  int first_;
  int bytes_;
  int offset_;
};

/// Turns this warp's channels of two pixels into a word of a matrix for each channel.
template <int Words>
__device__ inline void load_word(u32 (&matrices)[warp_channels][Words], int word, int first, int second) {
  const int own = warp_index() * int{sizeof(Pixel)};
  const auto low = load_shared<Pixel>(first + own), high = load_shared<Pixel>(second + own);
#pragma unroll
  for (int channel = 0; channel < warp_channels; ++channel)
    matrices[channel][word] = join_halves(low.words[channel / 2], high.words[channel / 2], channel % 2);
}

/// Takes so many steps. `use(turn, step, offset)` finds its row at `offset`, which `load(step, offset)` started to
/// copy earlier. `turn` is the step modulo ROW_TAPS, and a constant once unrolled.
template <class Load, class Prepare, class Use>
__device__ __forceinline__ void march(int steps, Stages stages, const Load& load, const Prepare& prepare,
                                      const Use& use) {
  Stages ahead = stages;
#pragma unroll 1
  for (int step = 0; step < stages_in_ring - 1; ++step) {
    load(step, ahead.next());
    commit_copies();
  }
  prepare();
  int step = 0;
#pragma unroll 1
  while (step < steps) {
#pragma unroll
    for (int turn = 0; turn < ROW_TAPS; ++turn) {
      wait_copies<stages_in_ring - 2>();
      sync_block();
      load(step + stages_in_ring - 1, ahead.next());
      commit_copies();
      use(turn, step, stages.next());
      if (++step == steps) break;
    }
  }
  wait_copies<0>();
}

}  // namespace chanwise::depthwise::last
