// An operand as the lanes of vectors see it, and the form that a box of it takes in scratch memory.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "ops/algorithm.h"
#include "ops/shared/vector/kernels.h"

namespace chanwise::packing {

/// Null if this CPU cannot run them.
template <class Kernels>
const Kernels* kernels_of(const TargetOf<Kernels>& target, DType dtype) {
  return !is_supported(target.set) ? nullptr : dtype == DType::float64 ? &target.float64 : &target.float32;
}

Verdict verdict_of(const LaneKernels& kernels, const Work& work, std::function<void(const Operands&)> run);

inline constexpr i64 cache_line = 64;

using Point = std::array<i64, 3>;

inline i64 dot(const Point& point, const i64 (&steps)[3]) {
  return point[0] * steps[0] + point[1] * steps[1] + point[2] * steps[2];
}

/// The vectors from one packed row to the next. Rows that are a multiple of 16 apart would share few sets of the cache.
inline i64 packed_pitch(const Point& sizes) { return sizes[2] + (sizes[2] % 16 == 0 && sizes[0] * sizes[1] > 1); }

inline i64 packed_vectors(const Point& sizes) { return sizes[0] * sizes[1] * packed_pitch(sizes); }

inline Grid packed_grid(const LaneKernels& kernels, std::byte* data, const Point& sizes) {
  const i64 row = packed_pitch(sizes) * kernels.vector_bytes;
  return {.data = data, .steps = {sizes[1] * row, row, kernels.vector_bytes}};
}

/// A signal of ones, with which a correlation sums its taps.
Grid ones(const LaneKernels& kernels);

inline Grid moved(Grid grid, const Point& by) {
  grid.data += dot(by, grid.steps);
  return grid;
}

/// Set where the lanes are, and then move boxes, whose first corner counts from there.
class Lanes {
 public:
  Lanes(const LaneKernels& kernels, void* data, DType dtype, const i64 (&strides)[3]);

  /// A vector's worth of channels that lie side by side, from this offset in elements.
  void set_adjacent(i64 offset) {
    origin_ = offset * element_bytes_;
    box_.adjacent = true;
  }
  /// Lane l, of `count`, is at `offset_of(l)`.
  void set(int count, auto offset_of) {
    origin_ = 0;
    box_.adjacent = false;
    box_.lanes = count;
    for (int lane = 0; lane < count; ++lane) box_.offsets[lane] = offset_of(lane) * element_bytes_;
  }

  /// The operand itself, if its lanes are adjacent and of the type of the sums.
  [[nodiscard]] Grid in_place(const Point& first) const {
    return {.data = data_ + origin_ + dot(first, strides_), .steps = {strides_[0], strides_[1], strides_[2]}};
  }

  /// On each axis the box is read forwards, backwards or all from its first element, for a direction of 1, -1 or 0.
  void pack(const Point& first, const Point& sizes, const Grid& to, const Point& directions = {1, 1, 1}) {
    move(kernels_.pack, first, sizes, to, directions);
  }
  void unpack(const Point& first, const Point& sizes, const Grid& from) {
    move(kernels_.unpack, first, sizes, from, {1, 1, 1});
  }

  /// Appends the cache lines that hold a box, and returns how many they are. None if its elements are scattered.
  i64 list_lines(const Point& first, const Point& sizes, std::vector<CacheLines>& lines) const;

 private:
  void move(void (*kernel)(const Transfer&), const Point& first, const Point& sizes, const Grid& packed,
            const Point& directions);

  const LaneKernels& kernels_;
  std::byte* data_;
  i64 element_bytes_;
  i64 strides_[3];
  i64 origin_ = 0;
  Transfer box_;
};

}  // namespace chanwise::packing
