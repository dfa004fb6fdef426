// The correlation of correlate.h on two axes, with only the products whose two pixels have the same label.
//
// Registers: a few results below each other. They share the loads of those rows of the taps that they all meet.
// Order:     by row of the taps, then by column, whatever the size of the block.
#pragma once

#include "ops/depthwise/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::depthwise::vector {
namespace {

using namespace simd;

// Enough sums to hide the latency of a product and its selection. With their labels they fit in 16 registers.
constexpr int most_labelled_rows = 6;

/// `Size` rows of the result, from `first_row` on.
template <class T, bool LabelledTaps, int Size>
void correlate_labelled(const Correlation& all, i64 first_row) {
  using Labels = Raw<typename Bits<T>::value_type>;
  const auto labels_of = [distance = all.label_distance](const std::byte* values) {
    return bits_as<Labels>(load<T>(values + distance));
  };
  const Grid taps = all.taps;
  const Meeting* const downs = all.sweeps[1].meetings + first_row;
  const i64 row_step = all.sweeps[1].signal_step * all.signal.steps[1];
  const i64 column_step = all.sweeps[2].signal_step * all.signal.steps[2];

  i64 origins[Size];  // where in the signal the first row of the taps would be
  i64 shared_begin = 0, shared_end = downs[0].tap + downs[0].count;
  for (int i = 0; i < Size; ++i) {
    origins[i] = downs[i].signal * all.signal.steps[1] - downs[i].tap * row_step;
    if (downs[i].tap > shared_begin) shared_begin = downs[i].tap;
    if (downs[i].tap + downs[i].count < shared_end) shared_end = downs[i].tap + downs[i].count;
  }
  if (shared_end < shared_begin) shared_end = shared_begin;
  bool ragged = false;
  for (int i = 0; i < Size; ++i) ragged = ragged || downs[i].count != shared_end - shared_begin;

  for (i64 column = 0; column < all.sweeps[2].count; ++column) {
    const Meeting across = all.sweeps[2].meetings[column];
    const std::byte* const signal = all.signal.data + across.signal * all.signal.steps[2];
    std::byte* to = all.result.data + first_row * all.result.steps[1] + column * all.result.steps[2];
    Vector<T> sums[Size];
    Labels own[Size];
#pragma GCC unroll 8
    for (int i = 0; i < Size; ++i) {
      sums[i] = all.start != nullptr ? load<T>(all.start) : 0;
      own[i] = LabelledTaps ? Labels{} : labels_of(to + i * all.result.steps[1]);
    }

    const auto add_rows = [&](int first, int count, i64 begin, i64 end) __attribute__((always_inline)) {
      for (i64 row = begin; row < end; ++row) {
        const std::byte* tap = taps.data + row * taps.steps[1] + across.tap * taps.steps[2];
        i64 at = row * row_step;
        for (i64 left = across.count; left > 0; --left, tap += taps.steps[2], at += column_step) {
          const Vector<T> factor = load<T>(tap);
#pragma GCC unroll 8
          for (int i = first; i < first + count; ++i) {
            const std::byte* const met = signal + (origins[i] + at);
            const auto agree = labels_of(met) == (LabelledTaps ? labels_of(tap) : own[i]);
            const auto sum = bits_as<Raw<T>>(sums[i] + factor * load<T>(met));
            sums[i] = bits_as<Vector<T>>(agree ? sum : bits_as<Raw<T>>(sums[i]));
          }
        }
      }
    };
    if (ragged) {
#pragma GCC unroll 8
      for (int i = 0; i < Size; ++i) {
        const i64 end = downs[i].tap + downs[i].count;
        add_rows(i, 1, downs[i].tap, end < shared_begin ? end : shared_begin);
      }
    }
    add_rows(0, Size, shared_begin, shared_end);
    if (ragged) {
#pragma GCC unroll 8
      for (int i = 0; i < Size; ++i) add_rows(i, 1, shared_end, downs[i].tap + downs[i].count);
    }
    simd::write<T, Size>(sums, to, all.result.steps[1], all.add);
  }
}

template <class T, int... Less>
void correlate_labelled_rows(const Correlation& all, std::integer_sequence<int, Less...> /*sizes less one*/) {
  using Kernel = void (*)(const Correlation&, i64);
  static constexpr Kernel kernels[2][sizeof...(Less)] = {{correlate_labelled<T, false, Less + 1>...},
                                                         {correlate_labelled<T, true, Less + 1>...}};
  const i64 rows = all.sweeps[1].count;
  for (i64 row = 0, blocks = (rows + most_labelled_rows - 1) / most_labelled_rows; blocks > 0; --blocks) {
    const i64 size = (rows - row) / blocks;
    kernels[all.labelled_taps][size - 1](all, row);
    row += size;
  }
}

template <class T>
void correlate_regions(const Correlation& all) {
  correlate_labelled_rows<T>(all, std::make_integer_sequence<int, most_labelled_rows>{});
}

}  // namespace
}  // namespace chanwise::depthwise::vector
