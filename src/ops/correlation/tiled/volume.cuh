// A section of the output's gradient in shared memory, as one value for each entry and own pixel: the sum over the
// windows in which that pixel meets the other image under that entry.
#pragma once

#include "ops/correlation/tiled/tile.cuh"

namespace chanwise::correlation::tiled {

using Staged = Choose<WINDOWED, Sum, Element>;

constexpr int volume_width = shape.volume_width();

/// A copy starts at an aligned column, so an entry's values may lie a few places further on in their row.
struct Skew {
  int first = 0;  // the column of the volume that the tile's first pixel has under the section's first entry
  int step = 0;

  [[nodiscard]] __device__ int column(int entry_column) const { return first + entry_column * step; }
  [[nodiscard]] __device__ int of(int entry_column) const {
    return COPIES_VOLUME ? column(entry_column) & (copied_columns - 1) : 0;
  }
};

constexpr int volume_offset(int entry_row, int entry_column, int pixel) {
  return shape.other_bytes() + (entry_row * SECTION_COLUMNS + entry_column) * shape.volume_pitch() +
         pixel * static_cast<int>(sizeof(Staged));
}

/// Finds the output whose window starts at a place.
template <int Stride>
__device__ __forceinline__ bool starts_window(const Axis& axis, int place, u32& position) {
  position = static_cast<u32>(place) / Stride;
  return (Stride == 1 || (place >= 0 && place % Stride == 0)) && position < static_cast<u32>(axis.output);
}

template <class T>
__device__ __forceinline__ T load_if(bool wanted, const T* address) {
  const union {  // NVRTC has __builtin_bit_cast only from 12.2 on
    Packet<sizeof(T) / 2> bits;
    T value;
  } loaded{load_global_if<sizeof(T) / 2>(wanted, address)};
  return loaded.value;
}

/// From an own pixel to the start of its windows under an entry.
__device__ inline int shift_of(const Parameters& p, const Side& side, int axis, int entry) {
  const Reach& reach = p.sides.geometry.axes[axis];
  const int own = static_cast<int>(side.first_shift[axis]) + entry * static_cast<int>(reach.patch_dilation);
  return static_cast<int>(reach.window.pad) + (side.is_second ? own : 0);
}
__device__ inline int shift_step(const Parameters& p, const Side& side, int axis) {
  return side.is_second ? static_cast<int>(p.sides.geometry.axes[axis].patch_dilation) : 0;
}

/// This wraps around only if it is not used.
__device__ inline u32 times(u32 index, i64 stride) { return index * static_cast<u32>(stride); }

/// One row of the section for one pixel.
class VolumeRow {
 public:
  __device__ __forceinline__ explicit VolumeRow(u32 number)
      : exists_(number < SECTION_ROWS * shape.pixels()),
        entry_row_(ENTRIES_INNER ? number % SECTION_ROWS : number / shape.pixels()),
        pixel_(ENTRIES_INNER ? number / SECTION_ROWS : number % shape.pixels()) {}

  /// `volume` is the image's first entry, and `first` the section's.
  __device__ __forceinline__ void fetch(const Parameters& p, const Side& side, const Element* volume, Stretch rows,
                                        Stretch columns, const int (&first)[2]) {
    const Reach& down = p.sides.geometry.axes[0];
    const Reach& across = p.sides.geometry.axes[1];
    const int entry_row = first[0] + entry_row_;
    const int columns_left = exists_ && entry_row < down.patch ? static_cast<int>(across.patch) - first[1] : 0;
    const int top = rows.result(p.rows, pixel_ / width) + shift_of(p, side, 0, entry_row);
    const int left = columns.result(p.columns, pixel_ % width) + shift_of(p, side, 1, first[1]);
    const int step = shift_step(p, side, 1);
    const VolumeStrides& strides = side.volume;

#pragma unroll 1
    for (int row_tap = 0; row_tap < (WINDOWED ? down.window.taps : 1); ++row_tap) {
      u32 row = 0;
      const bool has_row =
          starts_window<ROW_STRIDE>(down.window, top - row_tap * static_cast<int>(down.window.dilation), row);
      const u32 start =
          times(entry_row, strides.entry[0]) + times(first[1], strides.entry[1]) + times(row, strides.spatial[0]);
#pragma unroll 1
      for (int column_tap = 0; column_tap < (WINDOWED ? across.window.taps : 1); ++column_tap) {
#pragma unroll
        for (int entry = 0; entry < SECTION_COLUMNS; ++entry) {
          u32 column = 0;
          const int place = left + entry * step - column_tap * static_cast<int>(across.window.dilation);
          const bool present =
              starts_window<COLUMN_STRIDE>(across.window, place, column) && has_row && entry < columns_left;
          const auto offset =
              static_cast<int>(start + times(entry, strides.entry[1]) + times(column, strides.spatial[1]));
          add(values_[entry], load_if(present, volume + offset));
        }
      }
    }
  }

  __device__ __forceinline__ void store() const {
    if (!exists_) return;
#pragma unroll
    for (int entry = 0; entry < SECTION_COLUMNS; ++entry)
      store_shared(volume_offset(entry_row_, entry, pixel_), values_[entry]);
  }

 private:
  template <class T>
  static __device__ void add(T& staged, Element value) {
    if constexpr (WINDOWED) {
      staged += widen(value);
    } else {
      staged = value;
    }
  }

  bool exists_;
  u32 entry_row_;
  u32 pixel_;
  Staged values_[SECTION_COLUMNS] = {};
};

/// `Count` rows are in flight at once.
template <int Count, class Fetch>
__device__ __forceinline__ void stage_rows(u32 number, const Fetch& fetch) {
  if constexpr (Count > 0) {
    VolumeRow row(number);
    fetch(row);
    stage_rows<Count - 1>(number + threads, fetch);
    row.store();
  }
}

/// Without a window or a stride. A thread copies the same few columns for every row of the section.
__device__ __forceinline__ void copy_volume(const Parameters& p, const Side& side, const Element* volume, Stretch rows,
                                            Skew skew, const int (&first)[2]) {
  constexpr u32 pieces = volume_width / copied_columns;
  constexpr int piece_bytes = lesser<int>(copied_columns * sizeof(Element), 16);
  const Reach& down = p.sides.geometry.axes[0];
  const Reach& across = p.sides.geometry.axes[1];
  const VolumeStrides& strides = side.volume;
  const int row_step = shift_step(p, side, 0);
  const auto step = static_cast<int>(times(1, strides.entry[0]) + times(row_step, strides.spatial[0]));
#pragma unroll 1
  for (u32 number = fresh_thread_index(); number < SECTION_COLUMNS * ROWS * pieces; number += threads) {
    const int place = number % pieces * copied_columns, own_row = number / pieces % ROWS,
              entry = number / pieces / ROWS;
    const u32 column = skew.column(entry) - skew.of(entry) + place;
    const u32 row = rows.result(p.rows, own_row) + shift_of(p, side, 0, first[0]);
    const bool is_wanted = first[1] + entry < static_cast<int>(across.patch) &&
                           column < static_cast<u32>(across.window.output) && place < width + skew.of(entry);
    const int entry_rows = is_wanted ? static_cast<int>(down.patch) - first[0] : 0;
    const Element* address =
        volume + static_cast<int>(times(first[0], strides.entry[0]) + times(first[1] + entry, strides.entry[1]) +
                                  times(row, strides.spatial[0]) + column);
#pragma unroll
    for (int entry_row = 0; entry_row < SECTION_ROWS; ++entry_row) {
      copy_async<piece_bytes>(
          volume_offset(entry_row, entry, own_row * volume_width + place), address,
          entry_row < entry_rows && row + entry_row * row_step < static_cast<u32>(down.window.output));
      address = opaque(address + step);
    }
  }
}

__device__ __forceinline__ Skew stage_volume(const Parameters& p, const Side& side, const Element* volume, Stretch rows,
                                             Stretch columns, const int (&first)[2]) {
  const Skew skew{columns.first + shift_of(p, side, 1, first[1]), shift_step(p, side, 1)};
  if constexpr (COPIES_VOLUME) {
    copy_volume(p, side, volume, rows, skew, first);
  } else {
#pragma unroll 1
    for (u32 number = fresh_thread_index(); number < SECTION_ROWS * shape.pixels(); number += VOLUME_BATCH * threads) {
      stage_rows<VOLUME_BATCH>(number, [&](VolumeRow& row) { row.fetch(p, side, volume, rows, columns, first); });
    }
  }
  return skew;
}

}  // namespace chanwise::correlation::tiled
