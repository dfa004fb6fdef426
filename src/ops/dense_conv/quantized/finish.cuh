// From a thread's sums to its results. It has the same neighbouring channels of several pixels.
//
// Constants: AFFINE, ROUNDS, RESIDUAL, OUTPUT_AFFINE  which operands there are
//            Result, Addend                           the types of the output and the residual
//            OUTPUT_GRAIN, AFFINE_GRAIN               the channels that one access may move, of those two and of the
//            maps
#pragma once

#include "device/activation.cuh"
#include "device/index.cuh"
#include "device/vector.cuh"
#include "ops/dense_conv/quantized/geometry_parameters.h"

namespace chanwise::dense_conv::quantized {

template <class T>
constexpr int access_of(int grain, int count) {
  return lesser<int>(lesser(grain, count), 16 / sizeof(T));
}

/// Channels as they came from memory.
template <class T, int Count, int Grain>
struct Channels {
  static constexpr int each = access_of<T>(Grain, Count);
  Vector<T, each> parts[Count / each] = {};

  /// Only the first `present` are read, and the others keep their values.
  __device__ __forceinline__ void load(const T* from, i64 stride, int present = Count) {
#pragma unroll
    for (int i = 0; i < Count; i += each) {
      if (i < present) parts[i / each] = Vector<T, each>::load(from + i * static_cast<Index>(Grain > 1 ? 1 : stride));
    }
  }
  __device__ float operator[](int index) const { return parts[index / each].widened(index % each); }
};

struct Pixel {
  int image, row, column;

  __device__ static Pixel take(const Places& places, int number) {
    const int column = places.columns.take_from(number), row = places.rows.take_from(number);
    return {number, row, column};
  }
  [[nodiscard]] __device__ Index offset(const Strides& strides) const {
    return image * static_cast<Index>(strides.outer) + row * static_cast<Index>(strides.spatial[0]) +
           column * static_cast<Index>(strides.spatial[1]);
  }
};

/// Where a pixel's results go.
struct Destination {
  Index output, residual;
  bool present;

  __device__ static Destination of(const Geometry& g, const Pixel& pixel, bool present) {
    return {pixel.offset(g.output), RESIDUAL ? pixel.offset(g.residual) : 0, present};
  }
};

struct Finisher {
  const Geometry& g;
  Result* output;
  const Addend* residual;
  const float *affine, *rounded_affine, *output_affine;

  /// The sums are those of `filter` and the next, of which the first `present` exist.
  template <class Sum, int Pixels, int Count>
  __device__ __forceinline__ void operator()(const Sum (&sums)[Pixels][Count], const Destination (&to)[Pixels],
                                             int filter, int present) const {
    Choose<is_same<Result, int>, int, float> v[Pixels][Count];
    for_each(v, [&](auto& value, int pixel, int i) { value = sums[pixel][i]; });
    if constexpr (!is_same<Result, int>) {
      if constexpr (AFFINE) map(v, affine, g.affine, filter, present);
      if constexpr (ROUNDS) {
        constexpr float rounder = 0x1.8p23F;  // A sum with it is a whole number, at four times a conversion's rate.
        for_each(v, [](float& value, int, int) { value = at_most(at_least(value, -128), 127) + rounder - rounder; });
        map(v, rounded_affine, g.rounded_affine, filter, present);
      }
      if constexpr (RESIDUAL) add_residual(v, to, filter, present);
      for_each(v, [](float& value, int, int) { value = curve_at<ACTIVATION>(value).value; });
      if constexpr (OUTPUT_AFFINE) map(v, output_affine, g.output_affine, filter, present);
    }
    constexpr int each = access_of<Result>(OUTPUT_GRAIN, Count);
    const auto stride = static_cast<Index>(OUTPUT_GRAIN > 1 ? 1 : g.output.channel);
#pragma unroll
    for (int at = 0; at < Pixels * Count; at += each) {
      const int pixel = at / Count, i = at % Count;
      if (!to[pixel].present || i >= present) continue;
      Vector<Result, each>::rounded(&v[pixel][i]).store(output + (to[pixel].output + (filter + i) * stride));
    }
  }

 private:
  template <class T, int Pixels, int Count, class Visit>
  __device__ __forceinline__ static void for_each(T (&v)[Pixels][Count], const Visit& visit) {
#pragma unroll
    for (int at = 0; at < Pixels * Count; ++at) visit(v[at / Count][at % Count], at / Count, at % Count);
  }

  template <int Pixels, int Count>
  __device__ __forceinline__ static void map(float (&v)[Pixels][Count], const float* table,
                                             const AffineStrides& strides, int filter, int present) {
    Channels<float, Count, AFFINE_GRAIN> factors, shifts;
    table += filter * static_cast<Index>(AFFINE_GRAIN > 1 ? 1 : strides.filter);
    factors.load(table, strides.filter, present);
    shifts.load(table + static_cast<Index>(strides.shift), strides.filter, present);
    for_each(v, [&](float& value, int, int i) { value = value * factors[i] + shifts[i]; });
  }

  template <int Pixels, int Count>
  __device__ __forceinline__ void add_residual(float (&v)[Pixels][Count], const Destination (&to)[Pixels], int filter,
                                               int present) const {
    Channels<Addend, Count, OUTPUT_GRAIN> addends[Pixels];
#pragma unroll
    for (int pixel = 0; pixel < Pixels; ++pixel) {
      addends[pixel].load(residual + (to[pixel].residual + filter * static_cast<Index>(g.residual.channel)),
                          g.residual.channel, to[pixel].present ? present : 0);
    }
    for_each(v, [&](float& value, int pixel, int i) { value += addends[pixel][i]; });
  }
};

/// The input's coordinate that a read at `at` is served from. It is negative where the padding holds a constant.
__device__ inline int source_on(const Axis& axis, int at) {
  const int source = source_of(static_cast<Outside>(OUTSIDE), at, static_cast<int>(axis.input));
  return source < static_cast<int>(axis.input) ? source : -1;
}

}  // namespace chanwise::dense_conv::quantized
