// The table of one instruction set, under the rules in simd/simd.h. The arithmetic is that of the GPU's kernels.
#include "ops/layer_norm/vector/kernels.h"
#include "simd/tail.h"

namespace chanwise::layer_norm {
namespace {

using simd::lanes_of;
using simd::Vector;

/// One pixel, whose channels lie across the lanes.
template <class T>
struct OnePixel {
  static constexpr i64 step = lanes_of<T>;
  i64 line;

  void for_channels(i64 first, i64 end, const auto& body) const { simd::for_vectors<T>(first, end, body); }
  [[nodiscard]] T* at(const matrix::Lines<T>& lines, i64 channel) const {
    return lines.data + line * lines.pitch + channel;
  }
  static Vector<T> parameter(const T* values, i64 channel, const auto& lanes) { return lanes.load(values + channel); }
  static T* sums_at(T* sums, i64 channel) { return sums + channel; }
  static Vector<T> total(const Vector<T>& sums) { return reduce(sums); }
};

/// A pixel in each lane.
template <class T, class Lanes>
struct PixelLanes {
  static constexpr i64 step = 1;
  i64 pixel;
  Lanes lanes;

  void for_channels(i64 first, i64 end, const auto& body) const {
    for (; first < end; ++first) body(first, lanes);
  }
  [[nodiscard]] T* at(const matrix::Lines<T>& lines, i64 channel) const {
    return lines.data + channel * lines.pitch + pixel;
  }
  static Vector<T> parameter(const T* values, i64 channel, const Lanes& /*lanes*/) { return values[channel]; }
  static T* sums_at(T* sums, i64 channel) { return sums + channel * lanes_of<T>; }
  static Vector<T> total(const Vector<T>& sums) { return sums; }
};

/// `add(sums, channel, lanes)` adds one channel's terms. Sums of sums keep the rounding error of many channels small.
template <class T, int Count, class Pixels>
void average(Vector<T> (&means)[Count], const Pixels& pixels, i64 channels, const auto& add) {
  constexpr i64 stretch = 64 * Pixels::step;
  for (i64 first = 0; first < channels; first += stretch) {
    Vector<T> sums[Count] = {};
    pixels.for_channels(first, first + stretch < channels ? first + stretch : channels,
                        [&](i64 channel, const auto& lanes) { add(sums, channel, lanes); });
#pragma GCC unroll 4
    for (int i = 0; i < Count; ++i) means[i] += sums[i];
  }
#pragma GCC unroll 4
  for (int i = 0; i < Count; ++i) means[i] = Pixels::total(means[i]) * (1 / static_cast<T>(channels));
}

template <class T, bool Backward, class Pixels>
void normalize(const Block<T>& block, const Pixels& pixels, i64 channels) {
  Vector<T> pivot[1] = {};
  average<T>(pivot, pixels, channels, [&](auto& sums, i64 channel, const auto& lanes) {
    sums[0] += lanes.load(pixels.at(block.input, channel));
  });
  const auto distance_at = [&](i64 channel, const auto& lanes) {
    return lanes.only(lanes.load(pixels.at(block.input, channel)) - pivot[0]);
  };

  Vector<T> means[Backward ? 4 : 2] = {};
  average<T>(means, pixels, channels, [&](auto& sums, i64 channel, const auto& lanes) {
    const Vector<T> distance = distance_at(channel, lanes);
    sums[0] += distance;
    sums[1] += distance * distance;
    if constexpr (Backward) {
      const Vector<T> g =
          lanes.load(pixels.at(block.output, channel)) * Pixels::parameter(block.weight, channel, lanes);
      sums[2] += g;
      sums[3] += g * distance;
    }
  });
  Vector<T> variance = means[1] - means[0] * means[0];
  where(variance < 0, variance) = 0;
  const Vector<T> scale = 1 / sqrt(variance + block.epsilon), shift = -means[0] * scale;

  pixels.for_channels(0, channels, [&](i64 channel, const auto& lanes) {
    const Vector<T> n = distance_at(channel, lanes) * scale + shift;
    const Vector<T> weight = Pixels::parameter(block.weight, channel, lanes);
    if constexpr (Backward) {
      const Vector<T> dy = lanes.load(pixels.at(block.output, channel)), mean_gn = means[3] * scale + means[2] * shift;
      lanes.store((dy * weight - means[2] - n * mean_gn) * scale, pixels.at(block.input_gradient, channel));
      T* const of_weight = Pixels::sums_at(block.weight_sums, channel);
      T* const of_bias = Pixels::sums_at(block.bias_sums, channel);
      lanes.store(lanes.load(of_weight) + dy * n, of_weight);
      lanes.store(lanes.load(of_bias) + dy, of_bias);
    } else {
      lanes.store(n * weight + Pixels::parameter(block.bias, channel, lanes), pixels.at(block.output, channel));
    }
  });
}

template <class T, bool RowMajor, bool Backward>
[[gnu::flatten]] void run_block(const Block<T>& given) {
  const Block<T> block = given;  // which no store can change
  const auto [lines, length] = block.size;
  if constexpr (RowMajor) {
    for (i64 line = 0; line < lines; ++line) normalize<T, Backward>(block, OnePixel<T>{line}, length);
  } else {
    simd::for_vectors<T>(0, length, [&]<class Lanes>(i64 pixel, const Lanes& lanes) {
      normalize<T, Backward>(block, PixelLanes<T, Lanes>{pixel, lanes}, block.size.lines);
    });
  }
}

template <class T>
constexpr Kernels<T> kernels_for{
    lanes_of<T>,
    {{run_block<T, false, false>, run_block<T, false, true>}, {run_block<T, true, false>, run_block<T, true, true>}}};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .rows = simd::CHANWISE_TARGET, .narrow = kernels_for<float>, .wide = kernels_for<double>};

}  // namespace chanwise::layer_norm
