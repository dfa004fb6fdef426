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

/// How many elements of padding a run meets at each end, and how many taps it has.
struct Overhang {
  int before, after;
  i64 taps;

  Overhang(const Run& run, int size)
      : before(run.head_last > 0 ? size - run.head_first : 0),
        after(run.tail_first > 0 ? size - run.tail_last : 0),
        taps(run.body + (before > 0 ? run.head_last - run.head_first + 1 : 0) +
             (after > 0 ? run.tail_first - run.tail_last + 1 : 0)) {}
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

  /// All of a run's `Count` taps at once, so that each element of the signal is loaded only once.
  template <int Count>
  [[gnu::always_inline]] void add_whole(const Overhang& overhang, Cursor<T> taps, Cursor<T> signal) {
    constexpr int length = Size + Count - 1;
    Vector<T> held[Count];
#pragma GCC unroll 8
    for (int tap = 0; tap < Count; ++tap) held[tap] = taps.next();
#pragma GCC unroll 32
    for (int i = 0; i < length; ++i) {
      if (i < Count / 2 && i < overhang.before) continue;
      if (length - i <= Count / 2 && length - i <= overhang.after) break;
      const Vector<T> value = signal.next();
#pragma GCC unroll 8
      for (int tap = 0; tap < Count; ++tap) {
        if (i >= tap && i - tap < Size) multiply_add<T>(sums_[i - tap], held[tap], value);
      }
    }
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

/// One block of the inner axis, for all results on the outer two. With `Taps`, it has one run of that many.
template <class T, int Size, int Sets, int Taps = 0>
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
  const Run* const end = runs + (Taps > 0 ? 1 : block.runs);
  const Overhang overhang(Taps > 0 ? *runs : Run{}, Size);
  for (i64 shift = 0; shift < block.repeats * Size; shift += Size) {
    for (i64 plane = 0; plane < planes.count; ++plane) {
      const Meeting deep = planes.meetings[plane];
      const std::byte* const plane_taps = taps.data + deep.tap * taps.steps[0];
      const std::byte* const plane_signal = signal.data + deep.signal * signal.steps[0] + shift * signal_steps[2];
      std::byte* to = result.data + plane * result.steps[0] + block.result * result.steps[2] + shift * result_step;
      for (i64 row = 0; row < rows.count; ++row, to += result.steps[1]) {
        const Meeting& high = rows.meetings[row];
        Sums<T, Size, Sets> sums(all.start != nullptr ? load<T>(all.start) : 0);
        for (const Run* run = runs; run < end; ++run) {
          const std::byte* first_tap = plane_taps + high.tap * taps.steps[1] + run->tap * taps.steps[2];
          const std::byte* first = plane_signal + high.signal * signal.steps[1] + run->signal * signal.steps[2];
          for (i64 layer = deep.count; layer > 0; --layer, first_tap += tap_steps[0], first += signal_steps[0]) {
            const std::byte* tap = first_tap;
            const std::byte* from = first;
            for (i64 line = high.count; line > 0; --line, tap += tap_steps[1], from += signal_steps[1]) {
              fetch(*all.ahead);
              if constexpr (Taps > 0) {
                sums.template add_whole<Taps>(overhang, {tap, tap_steps[2]}, {from, signal_steps[2]});
              } else {
                sums.add(*run, {tap, tap_steps[2]}, {from, signal_steps[2]});
              }
            }
          }
        }
        sums.write(to, result_step, all.add);
      }
    }
  }
}

using BlockKernel = void (*)(const Correlation&, const Block&, const Run*);

// The common filters get kernels of their own, where the registers hold a block with all their taps.
template <class T, int Size, int Taps>
BlockKernel whole_kernel(const Overhang& overhang) {
  if constexpr (sizeof(T) == 4 && vector_bytes > 16 && Size >= Taps && Size + Taps < registers) {
    if (overhang.taps == Taps && overhang.before <= Taps / 2 && overhang.after <= Taps / 2) {
      return correlate_block<T, Size, 1, Taps>;
    }
  }
  return nullptr;
}

template <class T, int Size>
BlockKernel kernel_for(const Block& block, const Run* runs, bool any_order) {
  if (block.runs == 1) {
    const Overhang overhang(*runs, Size);
    for (const BlockKernel kernel : {whole_kernel<T, Size, 5>(overhang), whole_kernel<T, Size, 7>(overhang)}) {
      if (kernel != nullptr) return kernel;
    }
  }
  return any_order ? correlate_block<T, Size, sets_for(Size)> : correlate_block<T, Size, 1>;
}

template <class T, int... Less>
void correlate_blocks(const Correlation& all, std::integer_sequence<int, Less...> /*sizes less one*/) {
  static constexpr decltype(&kernel_for<T, 1>) choosers[] = {kernel_for<T, Less + 1>...};
  const Sweep& columns = all.sweeps[2];
  const Run* runs = columns.runs;
  for (const Block* block = columns.blocks; block < columns.blocks + columns.count; runs += block++->runs) {
    choosers[block->size - 1](*block, runs, all.any_order)(all, *block, runs);
  }
}

template <class T>
void correlate(const Correlation& all) {
  correlate_blocks<T>(all, std::make_integer_sequence<int, largest_block<T>>{});
}

}  // namespace
}  // namespace chanwise::depthwise::vector
