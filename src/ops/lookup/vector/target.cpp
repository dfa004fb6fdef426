// The table of one instruction set, under the rules in simd/simd.h.
#include "ops/lookup/vector/kernels.h"
#include "simd/tail.h"

namespace chanwise::lookup {
namespace {

using simd::lanes_of;
using simd::Vector;

constexpr int accumulators = 8;  // enough to cover a multiply-add's latency

template <class T>
[[gnu::flatten]] void multiply(const T* group, T* const* rows, i64 count, i64 channels, T* products) {
  constexpr int across = group_size<T> / lanes_of<T>, down = accumulators / across;
  constexpr i64 stretch = 256;  // Sums of sums keep the rounding error of many channels small.
  const simd::AllLanes<T> lanes;
  for (i64 k = 0; k < count; k += down, products += down * group_size<T>) {
    for (i64 first = 0; first == 0 || first < channels; first += stretch) {
      Vector<T> sums[accumulators] = {};
      for (i64 c = first, end = first + stretch < channels ? first + stretch : channels; c < end; ++c) {
#pragma GCC unroll 8
        for (int i = 0; i < accumulators; ++i) {
          sums[i] += lanes.load(group + c * group_size<T> + i % across * lanes_of<T>) * rows[k + i / across][c];
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < accumulators; ++i) {
        T* const to = products + i * lanes_of<T>;
        lanes.store(first == 0 ? sums[i] : sums[i] + lanes.load(to), to);
      }
    }
  }
}

/// Calls `body(count, channel, lanes)` for runs of `count` vectors.
template <class T>
void for_runs(i64 channels, const auto& body) {
  constexpr i64 run = i64{accumulators} * lanes_of<T>;
  i64 first = 0;
  for (; first + run <= channels; first += run) {
    body(std::integral_constant<int, accumulators>{}, first, simd::AllLanes<T>{});
  }
  simd::for_vectors<T>(first, channels,
                       [&](i64 channel, const auto& lanes) { body(std::integral_constant<int, 1>{}, channel, lanes); });
}

template <class T>
[[gnu::flatten]] void gather(WeightedRows<T> list, i64 channels, T* sums) {
  for_runs<T>(channels, [&]<int Count>(std::integral_constant<int, Count>, i64 channel, const auto& lanes) {
    Vector<T> run[Count] = {};
    for (i64 k = 0; k < list.count; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i) run[i] += lanes.load(list.rows[k] + channel + i * lanes_of<T>) * list.weights[k];
    }
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      T* const to = sums + channel + i * lanes_of<T>;
      lanes.store(lanes.load(to) + run[i], to);
    }
  });
}

template <class T>
[[gnu::flatten]] void scatter(WeightedRows<T> list, i64 channels, const T* values) {
  for_runs<T>(channels, [&]<int Count>(std::integral_constant<int, Count>, i64 channel, const auto& lanes) {
    Vector<T> run[Count];
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) run[i] = lanes.load(values + channel + i * lanes_of<T>);
    for (i64 k = 0; k < list.count; ++k) {
      const Vector<T> weight = list.weights[k];
      T* const row = list.rows[k] + channel;
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i)
        lanes.store(lanes.load(row + i * lanes_of<T>) + run[i] * weight, row + i * lanes_of<T>);
    }
  });
}

template <class T>
constexpr Kernels<T> kernels_for{multiply<T>, gather<T>, scatter<T>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .rows = simd::CHANWISE_TARGET, .narrow = kernels_for<float>, .wide = kernels_for<double>};

}  // namespace chanwise::lookup
