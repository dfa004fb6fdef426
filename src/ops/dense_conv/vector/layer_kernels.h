// What a quantised convolution needs beside the matrix product. Only target.cpp includes this.
#pragma once

#include "device/activation.h"
#include "ops/dense_conv/vector/kernels.h"
#include "simd/math.h"

namespace chanwise::dense_conv {
namespace {

/// Converts int8 to `T`, after adding `Offset`. The last vector overlaps the one before.
template <class T, int Offset = 0, int Lanes = simd::lanes_of<T>>
void from_int8(simd::Row to, simd::Row from, i64 count) {
  using Values = simd::stdx::simd<T, simd::stdx::simd_abi::deduce_t<T, Lanes>>;
  auto* const results = reinterpret_cast<T*>(to.data);
  const auto* const bytes = reinterpret_cast<const i8*>(from.data);
  if (from.step == 1 && count >= Lanes) {
    const auto convert = [&](i64 at) __attribute__((always_inline)) {
      const Values values(bytes + at, simd::stdx::element_aligned);
      (Offset == 0 ? values : values + Values(T{Offset})).copy_to(results + at, simd::stdx::element_aligned);
    };
    for (i64 at = 0; at < count - Lanes; at += Lanes) convert(at);
    return convert(count - Lanes);
  }
  if constexpr (Lanes * sizeof(T) > 16) {
    if (from.step == 1) return from_int8<T, Offset, Lanes / 2>(to, from, count);
  }
  for (i64 i = 0; i < count; ++i) results[i] = static_cast<T>(bytes[i * from.step] + Offset);
}

template <int Pixels>
[[gnu::always_inline]] inline void filter_pixels(const RowFilter& row, i64 pixel, i64 at) {
  simd::Vector<float> sums[Pixels] = {};
  const std::byte* const inputs = row.inputs + pixel * row.input_step + at;
  for (i64 tap = 0; tap < row.taps; ++tap) {
    const auto weight = simd::load<float>(row.weights + tap * row.pitch + at);
    const std::byte* const first = simd::opaque(inputs + row.tap_offsets[tap]);
#pragma GCC unroll 8
    for (int i = 0; i < Pixels; ++i) sums[i] += weight * simd::load<float>(first + i * row.input_step);
  }
#pragma GCC unroll 8
  for (int i = 0; i < Pixels; ++i) simd::store<float>(sums[i], row.sums + (pixel + i) * row.pitch + at);
}

// Seven divides the usual image sizes. The last block overlaps the one before.
inline void filter_row(const RowFilter& given) {
  const RowFilter row = given;  // which no store can change
  constexpr int block = 7;
  const i64 bytes = row.channels * i64{sizeof(float)};
  for (i64 pixel = 0; pixel < row.pixels; pixel += row.pixels < block ? 1 : block) {
    for (i64 at = 0; at < bytes; at += simd::vector_bytes) {
      if (row.pixels < block) {
        filter_pixels<1>(row, pixel, at);
      } else {
        filter_pixels<block>(row, pixel + block > row.pixels ? row.pixels - block : pixel, at);
      }
    }
  }
  for (i64 pixel = 0; row.gives_integers && pixel < row.pixels; ++pixel) {
    for (i64 at = pixel * row.pitch; at < pixel * row.pitch + bytes; at += simd::vector_bytes) {
      simd::load<float>(row.sums + at).copy_to(reinterpret_cast<int*>(row.sums + at), simd::stdx::element_aligned);
    }
  }
}

/// In two instructions, where the masks of `activations::clamp` take four. A NaN stays one.
[[gnu::always_inline]] inline simd::Vector<float> clamped(const simd::Vector<float>& values,
                                                          const simd::Raw<float>& low, const simd::Raw<float>& high) {
  const auto v = simd::bits_as<simd::Raw<float>>(values);
#if defined(__AVX512F__)
  return simd::bits_as<simd::Vector<float>>(_mm512_min_ps(high, _mm512_max_ps(low, v)));
#elif defined(__AVX2__)
  return simd::bits_as<simd::Vector<float>>(_mm256_min_ps(high, _mm256_max_ps(low, v)));
#else
  const auto raised = v < low ? low : v;
  return simd::bits_as<simd::Vector<float>>(high < raised ? high : raised);
#endif
}

template <class Row, bool GivesInt8>
[[gnu::flatten]] void finish_sums(const LayerFinish plan) {
  using Floats = simd::Vector<float>;
  constexpr int lanes = simd::lanes_of<float>, result_bytes = GivesInt8 ? 1 : sizeof(float);
  const auto activated = [](const Floats& v) { return Row::template at<simd::VectorMath<float>>(v).value; };
  const auto raw = [](const Floats& v) { return simd::bits_as<simd::Raw<float>>(v); };
  const auto low = raw(activated(-__builtin_inff())), high = raw(activated(__builtin_inff()));  // if it is a clamp
  for (i64 pixel = 0; pixel < plan.pixels; ++pixel) {
    std::byte* const sums = plan.sums + pixel * plan.pitch;
    std::byte* const results = plan.destinations != nullptr ? plan.destinations[pixel] : sums;
    for (i64 channel = 0; channel < plan.channels; channel += lanes) {
      const i64 at = channel * i64{sizeof(float)};
      const auto map = [&](const Floats& v, i64 index) {
        const std::byte* const factors = plan.affines + 2 * index * plan.pitch + at;
        return v * simd::load<float>(factors) + simd::load<float>(factors + plan.pitch);
      };
      Floats v = map(plan.has_integers ? simd::load_integers<int, float>(sums + at) : simd::load<float>(sums + at), 0);
      if (plan.rounds) {
        constexpr float rounder = 0x1.8p23F;  // A sum with it is a whole number.
        v = map(clamped(v, raw(-128), raw(127)) + rounder - rounder, 1);
      }
      if (plan.addends != nullptr) v += simd::load<float>(plan.addends + pixel * plan.pitch + at);
      v = Row::traits.is_clamp ? clamped(v, low, high) : activated(v);
      v = map(v, 2);
      alignas(simd::vector_bytes) std::byte last[simd::vector_bytes];
      const bool is_whole = channel + lanes <= plan.channels;
      std::byte* const to = results + channel * result_bytes;
      GivesInt8 ? simd::store_integers<i8, float>(v, is_whole ? to : last)
                : simd::store<float>(v, is_whole ? to : last);
      if (is_whole) continue;
      // Without a call, which would save every vector register.
      for (i64 done = 0, left = (plan.channels - channel) * result_bytes; done < left;) {
        const i64 step = left - done >= 8 ? 8 : 1;
        step == 8 ? __builtin_memcpy(to + done, last + done, 8) : __builtin_memcpy(to + done, last + done, 1);
        done += step;
      }
    }
  }
}

inline void finish_layer(const LayerFinish& plan) {
  activations::All::visit(plan.activation, [&]<class Row>(Row) {
    plan.gives_int8 ? finish_sums<Row, true>(plan) : finish_sums<Row, false>(plan);
  });
}

}  // namespace
}  // namespace chanwise::dense_conv
