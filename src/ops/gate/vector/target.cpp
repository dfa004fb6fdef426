// The table of one instruction set, under the rules in simd/simd.h. Kernels take a copy of their block, which no store
// can change.
#include "device/activation.h"
#include "ops/gate/vector/kernels.h"
#include "simd/math.h"
#include "simd/tail.h"

namespace chanwise::gate {
namespace {

using simd::Vector;

/// A vector of a block, in any of its operands.
template <class T, class Lanes>
struct Place {
  i64 line;
  i64 at;
  Lanes lanes;

  [[nodiscard]] Vector<T> load(const matrix::Lines<T>& from) const {
    return lanes.load(from.data + line * from.pitch + at);
  }
  void store(const Vector<T>& values, const matrix::Lines<T>& to) const {
    lanes.store(values, to.data + line * to.pitch + at);
  }
};

template <class T>
void for_places(i64 line, i64 length, const auto& body) {
  simd::for_vectors<T>(0, length,
                       [&]<class Lanes>(i64 at, const Lanes& lanes) { body(Place<T, Lanes>{line, at, lanes}); });
}

/// Stores the output or the input's gradient. Backward, it returns the gradient of the factor.
template <class T, bool Backward>
Vector<T> apply(const Block<T>& block, const auto& place, const Vector<T>& factor) {
  const Vector<T> x = place.load(block.input);
  if constexpr (Backward) {
    const Vector<T> dy = place.load(block.output);
    place.store(factor * dy, block.input_gradient);
    return x * dy;
  } else {
    place.store(block.residual.data != nullptr ? factor * x + place.load(block.residual) : factor * x, block.output);
    return 0;
  }
}

template <class T, class Row, bool Backward>
[[gnu::flatten]] void elementwise_with(const Block<T> block) {
  for (i64 line = 0; line < block.size.lines; ++line) {
    for_places<T>(line, block.size.length, [&](const auto& place) {
      const auto curve = Row::template at<simd::VectorMath<T>>(place.load(block.gate));
      Vector<T> change = apply<T, Backward>(block, place, curve.value) * curve.slope;
      if constexpr (Row::traits.is_clamp) where(curve.slope == 0, change) = 0;
      if constexpr (Backward) place.store(change, block.gate_gradient);
    });
  }
}

template <class T>
void elementwise(const Block<T>& block, int activation) {
  activations::All::visit(activation, [&]<class Row>(Row) {
    (block.input_gradient.data != nullptr ? elementwise_with<T, Row, true> : elementwise_with<T, Row, false>)(block);
  });
}

template <class T, bool PerLine, bool Backward>
[[gnu::flatten]] void broadcast_with(const Block<T> block) {
  for (i64 line = 0; line < block.size.lines; ++line) {
    if constexpr (PerLine) {
      const Vector<T> factor = block.gate.data[line];
      Vector<T> sum = 0;
      for_places<T>(line, block.size.length,
                    [&](const auto& place) { sum += apply<T, Backward>(block, place, factor); });
      if constexpr (Backward) block.gate_gradient.data[line] += reduce(sum);
    } else {
      for_places<T>(line, block.size.length, [&](const auto& place) {
        const Vector<T> term = apply<T, Backward>(block, place, place.load(block.gate));
        if constexpr (Backward) place.store(place.load(block.gate_gradient) + term, block.gate_gradient);
      });
    }
  }
}

template <class T>
void broadcast(const Block<T>& block, bool per_line) {
  if (block.input_gradient.data != nullptr) {
    (per_line ? broadcast_with<T, true, true> : broadcast_with<T, false, true>)(block);
  } else {
    (per_line ? broadcast_with<T, true, false> : broadcast_with<T, false, false>)(block);
  }
}

template <class T>
constexpr Kernels<T> kernels_for{elementwise<T>, broadcast<T>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .rows = simd::CHANWISE_TARGET, .narrow = kernels_for<float>, .wide = kernels_for<double>};

}  // namespace chanwise::gate
