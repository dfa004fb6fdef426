// How the CPU cuts images into segments, and moves those between the operands and scratch memory.
//
// A segment is a few channels and pixels of one image, in the input's order. The segments of a *tile* of channels all
// start alike, so one set of per-element tables serves them. A task is a run of a tile's segments. Tasks depend on
// nothing but the problem, so any number of threads gives the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>

#include "device/arithmetic.h"
#include "ops/norm/problem.h"
#include "ops/norm/vector/kernels.h"

namespace chanwise::norm {

/// With its tables, a segment fits the L1 cache.
inline constexpr i64 segment_length = 1024;
/// Bounds the rounding errors of the sums, which are then added in float64.
inline constexpr i64 summed_segments = 128;

struct Segment {
  i64 image, channel, channels, pixel, pixels;

  [[nodiscard]] i64 count() const { return channels * pixels; }
};

struct Segments {
  Shape shape;
  bool channels_inside;
  i64 channels, pixels;  // in a whole segment
  i64 tiles, per_image, per_task;
  i64 parts;  // tasks for each tile

  explicit Segments(const Norm& problem);

  /// By its tile, and its number there.
  [[nodiscard]] Segment at(i64 tile, i64 number) const;

  /// Makes it the next of its tile.
  void advance(Segment& segment) const {
    segment.pixel += pixels;
    if (segment.pixel >= shape.pixels) segment.pixel = 0, ++segment.image;
    segment.pixels = std::min(pixels, shape.pixels - segment.pixel);
  }

  // These go between a number for each of a tile's `count` channels, and one for each element of a whole segment.

  template <class T>
  void spread(const T* numbers, i64 count, T* table) const {
    for (i64 pixel = 0; channels_inside && pixel < pixels; ++pixel) std::copy_n(numbers, count, table + pixel * count);
    for (i64 at = 0; !channels_inside && at < count; ++at) std::fill_n(table + at * pixels, pixels, numbers[at]);
  }

  template <class T>
  void add_up(const T* table, i64 count, double* totals) const {
    for (i64 pixel = 0; channels_inside && pixel < pixels; ++pixel) {
      for (i64 at = 0; at < count; ++at) totals[at] += table[pixel * count + at];
    }
    for (i64 at = 0; !channels_inside && at < count; ++at, table += pixels) {
      std::array<double, 8> sums{};  // which the compiler makes vectors of
      i64 pixel = 0;
      for (; pixel + 8 <= pixels; pixel += 8) {
        for (int i = 0; i < 8; ++i) sums[i] += table[pixel + i];
      }
      totals[at] += std::accumulate(table + pixel, table + pixels, std::accumulate(sums.begin(), sums.end(), 0.0));
    }
  }
};

/// An operand that has the input's shape.
class Image {
 public:
  Image(const View& view, void* data, const Segments& segments, const simd::Rows& rows);

  /// Its own memory, if the kernels can use that for the segment.
  [[nodiscard]] void* in_place(const Segment& segment) const {
    const bool fits = size_ == kernels_.sum_bytes && segment.count() % segment_grain == 0 && is_contiguous(segment);
    return fits ? address(segment, 0, 0) : nullptr;
  }

  // Each moves a segment between the operand and sums.
  void load(const Segment& segment, void* sums) const { move(kernels_.load, segment, sums); }
  void add(const Segment& segment, void* sums) const { move(kernels_.add, segment, sums); }
  void store(const Segment& segment, void* sums) const { move(kernels_.store, segment, sums); }

 private:
  [[nodiscard]] bool is_contiguous(const Segment& segment) const {
    return (segment.channels == 1 || channel_step_ == (channels_inside_ ? 1 : segment.pixels)) &&
           (segment.pixels == 1 || pixel_step_ == (channels_inside_ ? segment.channels : 1));
  }
  [[nodiscard]] std::byte* address(const Segment& segment, i64 channel, i64 pixel) const {
    const i64 within =
        pixel_step_ ? (segment.pixel + pixel) * *pixel_step_ : pixel_offset(*view_, segment.pixel + pixel);
    return data_ + (segment.image * image_step_ + (segment.channel + channel) * channel_step_ + within) * size_;
  }
  void move(decltype(simd::RowKernels::load) how, const Segment& segment, void* sums) const;

  const View* view_;
  std::byte* data_;
  simd::RowKernels kernels_;
  bool channels_inside_;
  i64 size_, image_step_, channel_step_;
  std::optional<i64> pixel_step_;
};

}  // namespace chanwise::norm
