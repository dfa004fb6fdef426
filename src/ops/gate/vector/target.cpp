// The table of one instruction set, under the rules in simd/simd.h.
#include "device/activation.h"
#include "ops/gate/vector/kernels.h"
#include "simd/math.h"
#include "simd/tail.h"

namespace chanwise::gate {
namespace {

using simd::for_vectors;
using simd::Vector;

template <class T, class Row, bool Backward>
[[gnu::flatten]] void activate_with(T* gates, T* changes, i64 count) {
  const simd::AllLanes<T> lanes;
  for (i64 at = 0; at < count; at += simd::lanes_of<T>) {
    const auto curve = Row::template at<simd::VectorMath<T>>(lanes.load(gates + at));
    lanes.store(curve.value, gates + at);
    if constexpr (Backward) {
      Vector<T> change = lanes.load(changes + at) * curve.slope;
      if constexpr (Row::traits.is_clamp) where(curve.slope == 0, change) = 0;
      lanes.store(change, changes + at);
    }
  }
}

template <class T>
void activate(int activation, T* gates, T* changes, i64 count) {
  activations::All::visit(activation, [&]<class Row>(Row) {
    if constexpr (!is_same<Row, activations::Identity>) {
      (changes != nullptr ? activate_with<T, Row, true> : activate_with<T, Row, false>)(gates, changes, count);
    }
  });
}

template <class T>
T* line_of(const matrix::Lines<T>& lines, i64 line) {
  return lines.data + line * lines.pitch;
}

template <class T, bool PerLine, bool Adds>
[[gnu::flatten]] void multiply_with(const Product<T> product) {
  for (i64 line = 0; line < product.size.lines; ++line) {
    T* const results = line_of(product.results, line);
    const T *const factors = line_of(product.factors, line), *const values = line_of(product.values, line);
    const T* const addends = line_of(product.addends, line);
    const Vector<T> shared = PerLine ? product.factors.data[line] : 0;
    for_vectors<T>(0, product.size.length, [&](i64 at, const auto& lanes) {
      const Vector<T> result = (PerLine ? shared : lanes.load(factors + at)) * lanes.load(values + at);
      lanes.store(Adds ? result + lanes.load(addends + at) : result, results + at);
    });
  }
}

template <class T>
void multiply(const Product<T>& product) {
  if (product.addends.data != nullptr) {
    (product.per_line ? multiply_with<T, true, true> : multiply_with<T, false, true>)(product);
  } else {
    (product.per_line ? multiply_with<T, true, false> : multiply_with<T, false, false>)(product);
  }
}

template <class T>
[[gnu::flatten]] void sum_products(const Product<T>& product) {
  const auto term = [&](i64 line, i64 at, const auto& lanes) {
    return lanes.load(line_of(product.factors, line) + at) * lanes.load(line_of(product.values, line) + at);
  };
  if (product.per_line) {
    for (i64 line = 0; line < product.size.lines; ++line) {
      Vector<T> sum = 0;
      for_vectors<T>(0, product.size.length, [&](i64 at, const auto& lanes) { sum += term(line, at, lanes); });
      product.results.data[line] = reduce(sum);
    }
  } else {
    for_vectors<T>(0, product.size.length, [&](i64 at, const auto& lanes) {
      Vector<T> sum = 0;
      for (i64 line = 0; line < product.size.lines; ++line) sum += term(line, at, lanes);
      lanes.store(sum, product.results.data + at);
    });
  }
}

template <class T>
constexpr Kernels<T> kernels_for{activate<T>, multiply<T>, sum_products<T>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .rows = simd::CHANWISE_TARGET, .narrow = kernels_for<float>, .wide = kernels_for<double>};

}  // namespace chanwise::gate
