// What follows the sums: the epilogue, and the total of a weight gradient's parts.
#pragma once

#include "device/activation.h"
#include "ops/shared/vector/kernels.h"
#include "simd/math.h"

namespace chanwise::packing {
namespace {

using namespace simd;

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
