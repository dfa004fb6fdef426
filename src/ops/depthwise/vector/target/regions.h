// The correlation of correlate.h on two axes, with only the products whose two pixels have the same label.
//
// Registers: one result, as a few sums that take turns, to hide their latency.
// Order:     by row of the filter, then by column.
#pragma once

#include "ops/depthwise/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::depthwise::vector {
namespace {

using namespace simd;

template <class T, bool LabelledTaps>
void correlate_labelled(const Correlation& all) {
  constexpr int turns = 4;
  const Sweep& rows = all.sweeps[1];
  const Sweep& columns = all.sweeps[2];
  const i64 tap_step = all.taps.steps[2];
  const i64 signal_step = columns.signal_step * all.signal.steps[2];
  const auto labels_of = [distance = all.label_distance](const std::byte* values) {
    return bits_as<Bits<T>>(load<T>(values + distance));
  };
  for (i64 row = 0; row < rows.count; ++row) {
    for (i64 column = 0; column < columns.count; ++column) {
      const Meeting& down = rows.meetings[row];
      const Meeting& across = columns.meetings[column];
      std::byte* to = all.result.data + row * all.result.steps[1] + column * all.result.steps[2];
      const Bits<T> own = LabelledTaps ? 0 : labels_of(to);
      Vector<T> sums[turns] = {all.start != nullptr ? load<T>(all.start) : 0};
      for (i64 met = 0; met < down.count; ++met) {
        const std::byte* tap = all.taps.data + (down.tap + met) * all.taps.steps[1] + across.tap * tap_step;
        const std::byte* signal = all.signal.data + (down.signal + met * rows.signal_step) * all.signal.steps[1] +
                                  across.signal * all.signal.steps[2];
        const auto add_to = [&](Vector<T>& sum) __attribute__((always_inline)) {
          const auto agree = bits_as<Raw<typename Bits<T>::value_type>>(labels_of(signal)) ==
                             bits_as<Raw<typename Bits<T>::value_type>>(LabelledTaps ? labels_of(tap) : own);
          sum =
              bits_as<Vector<T>>(agree ? bits_as<Raw<T>>(sum + load<T>(tap) * load<T>(signal)) : bits_as<Raw<T>>(sum));
          tap += tap_step;
          signal += signal_step;
        };
        for (i64 left = across.count; left > 0; left -= turns) {
#pragma GCC unroll 4
          for (int turn = 0; turn < turns; ++turn) {
            if (turn < left) add_to(sums[turn]);
          }
        }
      }
      const Vector<T> total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
      simd::write<T, 1>(&total, to, 0, all.add);
    }
  }
}

template <class T>
void correlate_regions(const Correlation& all) {
  (all.labelled_taps ? correlate_labelled<T, true> : correlate_labelled<T, false>)(all);
}

}  // namespace
}  // namespace chanwise::depthwise::vector
