// What follows the sums: the epilogue, and the total of a weight gradient's parts.
#pragma once

#include "ops/depthwise/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::depthwise::vector {
namespace {

using namespace simd;

/// 1 / (1 + exp(-v)), to a few units in the last place. The standard's exp works lane by lane.
template <class T>
[[gnu::always_inline]] inline Vector<T> sigmoid(const Vector<T>& v) {
  constexpr bool wide = sizeof(T) == 8;
  constexpr int fraction_bits = wide ? 52 : 23;
  constexpr T limit = wide ? 708 : 87;                        // of the exponents whose powers are normal numbers
  constexpr T rounder = T{3} * (1LL << (fraction_bits - 1));  // A sum with it holds a whole number in its last bits.
  constexpr T ln2_high = 0.693145751953125;                   // so short that its multiples are exact
  constexpr T ln2_low = 1.42860682030941723212e-6;
  Vector<T> x = -v;
  where(x < -limit, x) = -limit;
  const Vector<T> shifted = x * T(1.44269504088896340736) + rounder;
  const Vector<T> twos = shifted - rounder;
  const Vector<T> rest = x - twos * ln2_high - twos * ln2_low;

  constexpr int degree = wide ? 13 : 7;  // of Taylor's series, for |rest| <= ln(2) / 2
  double coefficient = 1;
#pragma GCC unroll 16
  for (int power = 2; power <= degree; ++power) coefficient /= power;
  Vector<T> series = static_cast<T>(coefficient);
#pragma GCC unroll 16
  for (int power = degree; power > 0; --power) series = series * rest + static_cast<T>(coefficient *= power);

  const auto scale = (bits_as<Bits<T>>(shifted) << fraction_bits) + bits_as<Bits<T>>(Vector<T>(1));
  Vector<T> result = 1 / (1 + series * bits_as<Vector<T>>(scale));
  where(x > limit, result) = 0;
  return result;
}

/// A NaN stays one.
template <class T>
[[gnu::always_inline]] inline Vector<T> activate(Activation activation, Vector<T> v) {
  if (activation == Activation::relu) {
    where(v < 0, v) = 0;
  } else if (activation == Activation::hswish) {
    Vector<T> gate = (v + 3) * (T{1} / 6);
    where(v < -3, gate) = 0;
    where(v >= 3, gate) = 1;
    v *= gate;
  } else if (activation != Activation::identity) {
    v = (activation == Activation::silu ? v : 1) * sigmoid<T>(v);
  }
  return v;
}

template <class T>
[[gnu::always_inline]] inline Vector<T> derivative_of(Activation activation, const Vector<T>& v) {
  Vector<T> slope = 1;
  if (activation == Activation::relu) {
    where(!(v > 0), slope) = 0;
  } else if (activation == Activation::hswish) {
    where(!(v > 3), slope) = (2 * v + 3) * (T{1} / 6);
    where(v < -3, slope) = 0;
  } else if (activation != Activation::identity) {
    const Vector<T> rest = sigmoid<T>(-v);
    slope = sigmoid<T>(v) * (activation == Activation::silu ? 1 + v * rest : rest);
  }
  return slope;
}

template <class T>
void finish_quantized(const Finish job) {
  const Activation activation = job.epilogue.activation;
  const Vector<T> bias = job.bias != nullptr ? load<T>(job.bias) : 0, scale = load<T>(job.scales);
  const auto gamma = static_cast<T>(job.epilogue.gamma), slope = static_cast<T>(job.step / 6);
  for (i64 at = 0; at < job.count * vector_bytes; at += vector_bytes) {
    Vector<T> v = (load<T>(job.sums + at) + bias) * scale;
    if (job.residual != nullptr) v += gamma * load<T>(job.residual + at);
    if (activation == Activation::relu) v = max(v, Vector<T>(0));
    if (activation == Activation::hswish) v *= min(max(v * slope + T{0.5}, Vector<T>(0)), Vector<T>(1));
    store<T>(v, job.sums + at);
  }
}

template <class T>
void finish(const Finish& given) {
  if (given.scales != nullptr) return finish_quantized<T>(given);
  const Finish job = given;  // which no store can change
  const Epilogue& epilogue = job.epilogue;
  for (i64 at = 0; at < job.count * vector_bytes; at += vector_bytes) {
    Vector<T> v = static_cast<T>(epilogue.alpha) * load<T>(job.sums + at);
    if (job.bias != nullptr) v += static_cast<T>(epilogue.beta) * load<T>(job.bias + (job.full_bias ? at : 0));
    if (job.residual != nullptr) v += static_cast<T>(epilogue.gamma) * load<T>(job.residual + at);
    v = epilogue.derivative ? derivative_of<T>(epilogue.activation, v) : activate<T>(epilogue.activation, v);
    store<T>(v, job.sums + at);
  }
}

template <class T>
void total(std::byte* sums, i64 count, i64 parts, int width) {
  const i64 bytes = count * vector_bytes;
  for (const std::byte* part = sums + bytes; part < sums + parts * bytes; part += bytes) {
    for (i64 at = 0; at < bytes; at += vector_bytes) store<T>(load<T>(sums + at) + load<T>(part + at), sums + at);
  }
  for (int lane = width; lane < lanes_of<T>; ++lane) {
    T* const values = reinterpret_cast<T*>(sums);
    for (i64 at = 0; at < count * lanes_of<T>; at += lanes_of<T>) values[at + lane % width] += values[at + lane];
  }
}

}  // namespace
}  // namespace chanwise::depthwise::vector
