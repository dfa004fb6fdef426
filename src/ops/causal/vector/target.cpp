// Causal convolution of packed steps: outputs[t] = activation(bias + sum over k of filter[k] * signal[t + k * d]),
// for a dilation d.
//
// Lanes:   channels. They share the id of a step, so a tap that does not count is skipped for the whole vector.
// Order:   by tap, from the bias.
#include "ops/causal/vector/kernels.h"
#include "ops/shared/vector/target/lane_kernels.h"
#include "simd/simd.h"

namespace chanwise::causal::vector {
namespace {

using namespace simd;

template <class T>
[[gnu::always_inline]] inline Vector<T> vector_at(const std::byte* vectors, i64 index) {
  return load<T>(vectors + index * vector_bytes);
}

/// Calls `take(t, sum)` for the windows from `begin` to `end`. In the window of t, tap k meets `signal[t + k * d]` and
/// has the id at that place, which must be that of the last tap. `Mirrored` reverses the filter, and so compares with
/// the first.
template <class T, bool Mirrored>
[[gnu::always_inline]] inline void for_each_window(const Steps& plan, const std::byte* signal, const Vector<T>& start,
                                                   i64 begin, i64 end, auto take) {
  constexpr int together = 4;
  const auto tap_at = [&](i64 tap) __attribute__((always_inline)) {
    return vector_at<T>(plan.filter, Mirrored ? plan.taps - 1 - tap : tap);
  };
  i64 step = begin;
  for (; plan.ids == nullptr && step + together <= end; step += together) {
    Vector<T> sums[together] = {start, start, start, start};
    for (i64 tap = 0; tap < plan.taps; ++tap) {
      const Vector<T> weight = tap_at(tap);
#pragma GCC unroll 4
      for (int i = 0; i < together; ++i) sums[i] += weight * vector_at<T>(signal, step + tap * plan.dilation + i);
    }
#pragma GCC unroll 4
    for (int i = 0; i < together; ++i) take(step + i, sums[i]);
  }
  for (; step < end; ++step) {
    Vector<T> sum = start;
    for (i64 tap = 0; tap < plan.taps; ++tap) {
      if (plan.ids != nullptr && plan.ids[step + tap * plan.dilation] != plan.ids[step + (Mirrored ? 0 : plan.history)])
        continue;
      sum += tap_at(tap) * vector_at<T>(signal, step + tap * plan.dilation);
    }
    take(step, sum);
  }
}

template <class T>
void clear_outputs_of_negative_ids(const Steps& plan, i64 count) {
  for (i64 step = 0; plan.ids != nullptr && step < count; ++step) {
    if (plan.ids[step + plan.history] < 0) store<T>(0, plan.outputs + step * vector_bytes);
  }
}

template <class T>
void filter_steps(const Steps& given) {
  const Steps plan = given;  // which no store can change
  const auto take = [&](i64 step, const Vector<T>& sum)
                        __attribute__((always_inline)) { store<T>(sum, plan.outputs + step * vector_bytes); };
  for_each_window<T, false>(plan, plan.signal, vector_at<T>(plan.filter, plan.taps), 0, plan.count, take);
  if (plan.activation != Activation::identity) {
    finish<T>({.epilogue = {.activation = plan.activation}, .sums = plan.outputs, .count = plan.count});
  }
  clear_outputs_of_negative_ids<T>(plan, plan.count);
}

/// Adds `term(t)` for t from `begin` to `end` to the vector at `to`, in four sums that hide each other's latency.
template <class T>
[[gnu::always_inline]] inline void add_terms(std::byte* to, i64 begin, i64 end, auto term) {
  Vector<T> sums[4] = {0, 0, 0, 0};
  for (; begin + 4 <= end; begin += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) sums[i] += term(begin + i);
  }
  for (; begin < end; ++begin) sums[0] += term(begin);
  store<T>(load<T>(to) + ((sums[0] + sums[1]) + (sums[2] + sums[3])), to);
}

/// Turns the gradient of the outputs into that of their sums.
template <class T>
[[gnu::always_inline]] inline void multiply_by_slopes(const Steps& plan) {
  constexpr i64 most = 64;
  alignas(vector_bytes) std::byte slopes[most * vector_bytes];
  for (i64 first = 0, end = plan.count + plan.ahead; first < end; first += most) {
    const i64 count = end - first < most ? end - first : most;
    const auto take = [&](i64 step, const Vector<T>& sum)
                          __attribute__((always_inline)) { store<T>(sum, slopes + (step - first) * vector_bytes); };
    for_each_window<T, false>(plan, plan.signal, vector_at<T>(plan.filter, plan.taps), first, first + count, take);
    finish<T>({.epilogue = {.activation = plan.activation, .derivative = true}, .sums = slopes, .count = count});
    for (i64 step = 0; step < count; ++step) {
      std::byte* const gradient = plan.outputs + (first + step) * vector_bytes;
      store<T>(load<T>(gradient) * vector_at<T>(slopes, step), gradient);
    }
  }
}

template <class T>
void differentiate_steps(const Steps& given) {
  const Steps plan = given;
  const i64 history = plan.history;
  const auto gradient = [&](i64 step) __attribute__((always_inline)) { return vector_at<T>(plan.outputs, step); };
  if (plan.activation != Activation::identity) multiply_by_slopes<T>(plan);
  clear_outputs_of_negative_ids<T>(plan, plan.count + plan.ahead);

  for (i64 tap = 0; tap < plan.taps; ++tap) {
    const i64 place = tap * plan.dilation;
    const auto term = [&](i64 step) __attribute__((always_inline)) {
      const bool counts =
          plan.ids == nullptr || (plan.ids[step + place] == plan.ids[step + history] && plan.ids[step + history] >= 0);
      return counts ? gradient(step) * vector_at<T>(plan.signal, step + place) : 0;
    };
    add_terms<T>(plan.sums + tap * vector_bytes, plan.padding > place ? plan.padding - place : 0, plan.count, term);
  }
  add_terms<T>(plan.sums + plan.taps * vector_bytes, 0, plan.count, gradient);

  const auto take = [&](i64 step, const Vector<T>& sum)
                        __attribute__((always_inline)) { store<T>(sum, plan.signal + step * vector_bytes); };
  for_each_window<T, true>(plan, plan.outputs - history * vector_bytes, 0, 0, history + plan.count, take);
}

template <class T, bool Multiplies>
void combine(std::byte* vectors, const std::byte* others, i64 count) {
  for (i64 index = 0; index < count; ++index) {
    const Vector<T> own = vector_at<T>(vectors, index), other = vector_at<T>(others, index);
    store<T>(Multiplies ? own * other : own + other, vectors + index * vector_bytes);
  }
}

template <class T>
constexpr Kernels kernels_for{lane_kernels_for<T>, filter_steps<T>, differentiate_steps<T>, combine<T, true>,
                              combine<T, false>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .set = InstructionSet::CHANWISE_TARGET, .float32 = kernels_for<float>, .float64 = kernels_for<double>};

}  // namespace chanwise::causal::vector
