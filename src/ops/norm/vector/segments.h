// How the CPU cuts images into segments, and moves those between the operands and scratch memory.
//
// A segment is a few channels and pixels of one image, in the input's order. The segments of a *tile* of channels all
// start alike, so one set of per-element tables serves them. A task is a run of a tile's segments. Tasks depend on
// nothing but the problem, so any number of threads gives the same bits.
#pragma once

#include <algorithm>

#include "device/arithmetic.h"
#include "ops/norm/problem.h"
#include "ops/norm/vector/kernels.h"

namespace chanwise::norm {

/// With its tables, a segment fits the L1 cache.
inline constexpr i64 segment_length = 512;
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

  /// Calls `visit(element, channel)` with the numbers of each, within a whole segment of so many channels.
  void each_element(i64 tile_channels, const auto& visit) const {
    const i64 outer = channels_inside ? pixels : tile_channels, inner = channels_inside ? tile_channels : pixels;
    for (i64 slow = 0; slow < outer; ++slow) {
      for (i64 fast = 0; fast < inner; ++fast) visit(slow * inner + fast, channels_inside ? fast : slow);
    }
  }
};

/// An operand that has the input's shape.
class Image {
 public:
  Image(const View& view, void* data, const Segments& segments, const simd::Rows& rows);

  /// Its own memory, if the kernels can use that for the segment.
  [[nodiscard]] void* in_place(const Segment& segment) const;

  // Each moves a segment between the operand and sums.
  void load(const Segment& segment, void* sums) const { move(kernels_.load, segment, sums); }
  void add(const Segment& segment, void* sums) const { move(kernels_.add, segment, sums); }
  void store(const Segment& segment, void* sums) const { move(kernels_.store, segment, sums); }

 private:
  [[nodiscard]] bool is_contiguous(const Segment& segment) const;
  [[nodiscard]] std::byte* address(const Segment& segment, i64 channel, i64 pixel) const;
  void move(decltype(simd::RowKernels::load) how, const Segment& segment, void* sums) const;

  const View* view_;
  std::byte* data_;
  simd::RowKernels kernels_;
  bool channels_inside_;
  i64 size_, image_step_, channel_step_;
  std::optional<i64> pixel_step_;
};

}  // namespace chanwise::norm
