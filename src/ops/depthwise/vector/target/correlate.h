// result[o] = sum over k of taps[k] * signal[o + k], on three axes, for vectors of independent lanes.
//
// Registers: a block of results on the inner axis and a few taps. The signal streams past them, so that each load of it
//            serves all those taps.
// Padding:   no product is made with it. Where a block overhangs the signal, its products form a triangle.
// Order:     by run, then by tap, whatever the size of the block, unless the caller allows any order.
#pragma once

#include "ops/depthwise/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::depthwise::vector {
namespace {

using namespace simd;

// Larger blocks gain little and cost code by the square of their size, so only the targets that matter most get them.
template <class T>
constexpr int largest_block = sizeof(T) == 8 || vector_bytes == 16 ? 8
                              : registers == 32                    ? 16
                                                                   : 12;

// Two pipes with a latency of four cycles need eight independent sums, so a small block keeps several per result.
constexpr int sets_for(int size) {
  if (size >= 8 || 2 * size + 5 > registers) return 1;
  return size > 3 ? 2 : size == 3 ? 3 : 4;
}

/// Steps through vectors.
template <class T>
struct Cursor {
  const std::byte* at;
  i64 step;

  [[gnu::always_inline]] Vector<T> next() {
    const Vector<T> value = load<T>(at);
    at = opaque(at + step);
    return value;
  }
};

template <class T, int Size, int Sets>
class Sums {
 public:
  [[gnu::always_inline]] explicit Sums(const Vector<T>& start) {
#pragma GCC unroll 32
    for (int i = 0; i < Sets * Size; ++i) sums_[i] = i < Size ? start : 0;
  }

  [[gnu::always_inline]] void add(const Run& run, Cursor<T> taps, Cursor<T> signal) {
    if (run.head_last > 0) add_head<Size - 1>(run, taps, signal);
    i64 left = run.body;
    for (; left >= held_taps; left -= held_taps) add_body<held_taps>(taps, signal);
    if (left > 0) add_rest<held_taps - 1>(left, taps, signal);
    if (run.tail_first > 0) add_tail<Size - 1>(run, taps, signal);
  }

  [[gnu::always_inline]] void write(std::byte* to, i64 step, bool add) {
#pragma GCC unroll 32
    for (int i = Size; i < Sets * Size; ++i) sums_[i % Size] += sums_[i];
    simd::write<T, Size>(sums_, to, step, add);
  }

 private:
  static constexpr int held_taps = Sets == 3 || Sets * Size + 5 > registers ? 3 : 4;

  template <int Count>
  [[gnu::always_inline]] void add_body(Cursor<T>& taps, Cursor<T>& signal) {
    Vector<T> held[Count];
    Cursor<T> ahead = signal;
#pragma GCC unroll 32
    for (int i = 0; i < Size + Count - 1; ++i) {
      if (i < Count) held[i] = taps.next();
      const Vector<T> value = ahead.next();
      if (i == Count - 1) signal.at = opaque(ahead.at);
#pragma GCC unroll 4
      for (int tap = 0; tap < Count; ++tap) {
        if (i >= tap && i - tap < Size) multiply_add<T>(sums_[tap % Sets * Size + i - tap], held[tap], value);
      }
    }
  }

  template <int Most>
  [[gnu::always_inline]] void add_rest(i64 count, Cursor<T>& taps, Cursor<T>& signal) {
    if constexpr (Most > 1) {
      if (count < Most) return add_rest<Most - 1>(count, taps, signal);
    }
    add_body<Most>(taps, signal);
  }

  template <int First, int Count>
  [[gnu::always_inline]] void add_part(const Vector<T>& tap, Cursor<T> signal) {
#pragma GCC unroll 32
    for (int i = First; i < First + Count; ++i) sums_[Count % Sets * Size + i] += tap * signal.next();
  }

  // The taps that reach `Count` results or fewer. A small filter has only the longest, and so makes few tests.
  template <int Count>
  [[gnu::always_inline]] void add_head(const Run& run, Cursor<T>& taps, const Cursor<T>& signal) {
    if constexpr (Count > 0) {
      if (run.head_first < Count) add_head<Count - 1>(run, taps, signal);
      if (run.head_last >= Count) add_part<Size - Count, Count>(taps.next(), signal);
    }
  }

  template <int Count>
  [[gnu::always_inline]] void add_tail(const Run& run, Cursor<T>& taps, Cursor<T>& signal) {
    if constexpr (Count > 0) {
      if (run.tail_first >= Count) {
        add_part<0, Count>(taps.next(), signal);
        signal.at += signal.step;
      }
      if (run.tail_last < Count) add_tail<Count - 1>(run, taps, signal);
    }
  }

  Vector<T> sums_[Sets * Size];
};

[[gnu::always_inline]] inline void fetch(Lookahead& ahead) {
  if (ahead.next == ahead.end) return;
  CacheLines& lines = *ahead.next;
  const i64 count = lines.count < ahead.rate ? lines.count : ahead.rate;
#pragma GCC unroll 1
  for (i64 i = 0; i < count; ++i) __builtin_prefetch(lines.first + i * lines.step, 0, 2);
  lines.first += count * lines.step;
  lines.count -= count;
  if (lines.count == 0) ++ahead.next;
}

/// One block of the inner axis, for all results on the outer two.
template <class T, int Size, int Sets>
void correlate_block(const Correlation& all, const Block& block, const Run* runs) {
  const auto& [planes, rows, columns] = all.sweeps;
  const Grid taps = all.taps;
  const Grid signal = all.signal;
  const Grid result = all.result;
  i64 tap_steps[3];
  i64 signal_steps[3];
  for (int axis = 0; axis < 3; ++axis) {
    tap_steps[axis] = all.sweeps[axis].tap_step * taps.steps[axis];
    signal_steps[axis] = all.sweeps[axis].signal_step * signal.steps[axis];
  }
  const i64 result_step = columns.result_step * result.steps[2];
  for (i64 shift = 0; shift < block.repeats * Size; shift += Size) {
    for (i64 plane = 0; plane < planes.count; ++plane) {
      const Meeting deep = planes.meetings[plane];
      const std::byte* const plane_taps = taps.data + deep.tap * taps.steps[0];
      const std::byte* const plane_signal = signal.data + deep.signal * signal.steps[0] + shift * signal_steps[2];
      std::byte* to = result.data + plane * result.steps[0] + block.result * result.steps[2] + shift * result_step;
      for (i64 row = 0; row < rows.count; ++row, to += result.steps[1]) {
        const Meeting& high = rows.meetings[row];
        Sums<T, Size, Sets> sums(all.start != nullptr ? load<T>(all.start) : 0);
        for (const Run* run = runs; run < runs + block.runs; ++run) {
          const std::byte* first_tap = plane_taps + high.tap * taps.steps[1] + run->tap * taps.steps[2];
          const std::byte* first = plane_signal + high.signal * signal.steps[1] + run->signal * signal.steps[2];
          for (i64 layer = deep.count; layer > 0; --layer, first_tap += tap_steps[0], first += signal_steps[0]) {
            const std::byte* tap = first_tap;
            const std::byte* from = first;
            for (i64 line = high.count; line > 0; --line, tap += tap_steps[1], from += signal_steps[1]) {
              fetch(*all.ahead);
              sums.add(*run, {tap, tap_steps[2]}, {from, signal_steps[2]});
            }
          }
        }
        sums.write(to, result_step, all.add);
      }
    }
  }
}

template <class T, int... Less>
void correlate_blocks(const Correlation& all, std::integer_sequence<int, Less...> /*sizes less one*/) {
  using Kernel = void (*)(const Correlation&, const Block&, const Run*);
  static constexpr Kernel kernels[2][sizeof...(Less)] = {{correlate_block<T, Less + 1, 1>...},
                                                         {correlate_block<T, Less + 1, sets_for(Less + 1)>...}};
  const Sweep& columns = all.sweeps[2];
  const Run* runs = columns.runs;
  for (const Block* block = columns.blocks; block < columns.blocks + columns.count; runs += block++->runs) {
    kernels[all.any_order][block->size - 1](all, *block, runs);
  }
}

template <class T>
void correlate(const Correlation& all) {
  correlate_blocks<T>(all, std::make_integer_sequence<int, largest_block<T>>{});
}

}  // namespace
}  // namespace chanwise::depthwise::vector
