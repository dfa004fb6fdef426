// The table of one instruction set, under the rules in simd/simd.h.
#include "device/activation.h"
#include "ops/norm/vector/kernels.h"
#include "simd/math.h"

namespace chanwise::norm {
namespace {

using simd::lanes_of;
using simd::Vector;

template <class T>
[[gnu::always_inline]] inline Vector<T> get(const T* data) {
  return simd::load<T>(reinterpret_cast<const std::byte*>(data));
}
// For an image. The CPU's own prefetcher stops at each page's end, and while a segment's later kernels run.
template <class T>
[[gnu::always_inline]] inline Vector<T> stream(const T* data) {
  constexpr std::uintptr_t ahead = 4096;
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(data) + ahead), 0, 2);
  return get(data);
}
template <class T>
[[gnu::always_inline]] inline void put(T* data, const Vector<T>& values) {
  simd::store<T>(values, reinterpret_cast<std::byte*>(data));
}

template <class T>
void add_deviations(const T* input, const T* pivots, T* sums, T* squares, i64 count) {
  for (i64 at = 0; at < count; at += lanes_of<T>) {
    const Vector<T> distance = stream(input + at) - get(pivots + at);
    put(sums + at, get(sums + at) + distance);
    put(squares + at, get(squares + at) + distance * distance);
  }
}

template <class T>
[[gnu::always_inline]] inline Vector<T> argument_at(const Terms<T>& terms, i64 at) {
  Vector<T> v = stream(terms.inputs[0] + at) * get(terms.scales[0] + at) + get(terms.shift + at);
  if (terms.inputs[1] != nullptr) v += stream(terms.inputs[1] + at) * get(terms.scales[1] + at);
  return terms.residual != nullptr ? v + stream(terms.residual + at) : v;
}

// These two take a copy of the terms, which no store can change.
template <class T, class Row>
[[gnu::flatten]] void activate_by(const Terms<T> terms, T* output, i64 count) {
  for (i64 at = 0; at < count; at += lanes_of<T>) {
    put(output + at, Row::template at<simd::VectorMath<T>>(argument_at(terms, at)).value);
  }
}

template <class T, class Row>
[[gnu::flatten]] void differentiate_by(const Terms<T> terms, const T* change, const T* from_mean, T* gradient,
                                       i64 count) {
  using Math = simd::VectorMath<T>;
  for (i64 at = 0; at < count; at += lanes_of<T>) {
    const Vector<T> slope = Row::template at<Math>(argument_at(terms, at)).slope;
    const Vector<T> whole = from_mean != nullptr ? stream(change + at) + get(from_mean + at) : stream(change + at);
    put(gradient + at, Row::traits.is_clamp ? Math::where(slope > 0, whole, 0) : whole * slope);
  }
}

template <class T>
void activate(const Terms<T>& terms, T* output, i64 count) {
  activations::All::visit(terms.activation, [&]<class Row>(Row) { activate_by<T, Row>(terms, output, count); });
}

template <class T>
void differentiate(const Terms<T>& terms, const T* change, const T* from_mean, T* gradient, i64 count) {
  activations::All::visit(terms.activation,
                          [&]<class Row>(Row) { differentiate_by<T, Row>(terms, change, from_mean, gradient, count); });
}

template <class T>
void add_gradient(const T* gradient, const T* input, const T* means, T* sums, T* centered, i64 count) {
  for (i64 at = 0; at < count; at += lanes_of<T>) {
    const Vector<T> term = get(gradient + at);
    put(sums + at, get(sums + at) + term);
    put(centered + at, get(centered + at) + term * (get(input + at) - get(means + at)));
  }
}

template <class T>
void correct(const T* gradient, const T* scales, const T* input, const T* slopes, const T* offsets, T* result,
             i64 count) {
  for (i64 at = 0; at < count; at += lanes_of<T>) {
    const Vector<T> share = input != nullptr ? get(input + at) * get(slopes + at) + get(offsets + at) : 0;
    put(result + at, get(gradient + at) * get(scales + at) + share);
  }
}

template <class T>
constexpr Kernels<T> kernels{add_deviations<T>, activate<T>, differentiate<T>, add_gradient<T>, correct<T>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .rows = simd::CHANWISE_TARGET, .narrow = kernels<float>, .wide = kernels<double>};

}  // namespace chanwise::norm
