// What follows the sums: the epilogue, and the total of a weight gradient's parts.
#pragma once

#include "device/activation.h"
#include "ops/shared/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::packing {
namespace {

using namespace simd;

/// To a few units in the last place, and 0 or infinity near the ends of the range. The standard's exp works lane by
/// lane.
template <class T>
[[gnu::always_inline]] inline Vector<T> exponential(const Vector<T>& x) {
  constexpr bool wide = sizeof(T) == 8;
  constexpr int fraction_bits = wide ? 52 : 23;
  constexpr T limit = wide ? 708 : 87;                        // of the exponents whose powers are normal numbers
  constexpr T rounder = T{3} * (1LL << (fraction_bits - 1));  // A sum with it holds a whole number in its last bits.
  constexpr T ln2_high = 0.693145751953125;                   // so short that its multiples are exact
  constexpr T ln2_low = 1.42860682030941723212e-6;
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
  Vector<T> result = series * bits_as<Vector<T>>(scale);
  where(x < -limit, result) = 0;
  where(x > limit, result) = static_cast<T>(__builtin_inf());
  return result;
}

/// The arithmetic of device/activation.h, for a vector.
template <class T>
struct VectorMath {
  using Real = T;
  using Value = Vector<T>;

  [[gnu::always_inline]] static Value where(const typename Value::mask_type& condition, const Value& yes, Value no) {
    stdx::where(condition, no) = yes;
    return no;
  }
  [[gnu::always_inline]] static Value sigmoid(const Value& v) { return 1 / (1 + exponential(-v)); }
  [[gnu::always_inline]] static Value exponential(const Value& v) { return packing::exponential<T>(v); }
  [[gnu::always_inline]] static Value reciprocal(const Value& v) { return 1 / v; }
  [[gnu::always_inline]] static Value erfc(const Value& v) {
    auto lanes = bits_as<Raw<T>>(v);
    for (int lane = 0; lane < lanes_of<T>; ++lane) lanes[lane] = __builtin_erfc(lanes[lane]);
    return bits_as<Value>(lanes);
  }
};

template <class T, class Row>
[[gnu::flatten]] void finish_quantized(const Finish plan) {
  const Vector<T> bias = plan.bias != nullptr ? load<T>(plan.bias) : 0, scale = load<T>(plan.scales);
  const auto gamma = static_cast<T>(plan.epilogue.gamma), step = static_cast<T>(plan.step);
  for (i64 at = 0; at < plan.count * vector_bytes; at += vector_bytes) {
    Vector<T> v = (load<T>(plan.sums + at) + bias) * scale;
    if (plan.residual != nullptr) v += gamma * load<T>(plan.residual + at);
    store<T>(Row::template quantized<VectorMath<T>>(v, step), plan.sums + at);
  }
}

template <class T, class Row>
[[gnu::flatten]] void finish_floating(const Finish plan) {
  const Epilogue& epilogue = plan.epilogue;
  for (i64 at = 0; at < plan.count * vector_bytes; at += vector_bytes) {
    Vector<T> v = static_cast<T>(epilogue.alpha) * load<T>(plan.sums + at);
    if (plan.bias != nullptr) v += static_cast<T>(epilogue.beta) * load<T>(plan.bias + (plan.full_bias ? at : 0));
    if (plan.residual != nullptr) v += static_cast<T>(epilogue.gamma) * load<T>(plan.residual + at);
    const auto curve = Row::template at<VectorMath<T>>(v);
    store<T>(epilogue.derivative ? curve.slope : curve.value, plan.sums + at);
  }
}

/// The two above take a copy of the plan, which no store can change.
template <class T>
void finish(const Finish& plan) {
  activations::All::visit(static_cast<int>(plan.epilogue.activation), [&]<class Row>(Row) {
    if constexpr (activations::takes_int8<Row, VectorMath<T>>) {
      if (plan.scales != nullptr) return finish_quantized<T, Row>(plan);
    }
    finish_floating<T, Row>(plan);
  });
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
}  // namespace chanwise::packing
