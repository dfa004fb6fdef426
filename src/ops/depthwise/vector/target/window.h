// The same correlation for a filter of up to 3x3, where a block's few products would not pay for its bookkeeping.
//
// Registers: the filter, or the sums of its gradient. The outputs stream past it.
// Padding:   the outputs are cut into rectangles that each meet the signal with the same part of the filter.
// Order:     by layer, then by column, then by row of the filter.
#pragma once

#include "ops/depthwise/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::depthwise::vector {
namespace {

using namespace simd;

/// Outputs, and the part of the filter that they use. Steps are in bytes: from row to row, then from column to column.
struct Rectangle {
  std::byte* filter;
  const std::byte* signal;
  std::byte* outputs;
  i64 counts[2];
  i64 filter_steps[2];
  i64 signal_steps[2];  // from tap to tap
  i64 window_steps[2];  // in the signal, from output to output
  i64 output_steps[2];
  const std::byte* start;
  bool add;
  i64 groups;
  i64 group_step;
};

/// If the window `Slides`, it moves by one tap from output to output, so that neighbours share their loads.
template <class T, int Rows, int Columns, bool Slides, bool Gradient>
class Window {
 public:
  static void run(const Rectangle& area) {
    if (area.groups == 1) return run_part(area, 0, 0, area.counts[0], 0, area.counts[1]);
    // Groups take turns on a few pixels at a time, so that memory is read in the order in which it lies. Pixels
    // that are a multiple of 1 KiB apart share few sets of the cache, so there a turn is as short as can be.
    const i64 turn = area.output_steps[1] % 1024 == 0 ? registers / 4 : longest_turn;
    for (i64 row = 0; row < area.counts[0]; ++row) {
      for (i64 column = 0; column < area.counts[1]; column += turn) {
        const i64 columns = area.counts[1] - column < turn ? area.counts[1] - column : turn;
        for (i64 group = 0; group < area.groups; ++group) run_part(area, group, row, 1, column, columns);
      }
    }
  }

 private:
  // The hardware fetches ahead only while accesses ascend, which those of turns do not. So each output asks for the
  // memory that is new to the one this much further on.
  static constexpr int longest_turn = 16;
  static constexpr int together = Rows * Columns < 3 ? 1 : registers / 4;

  [[gnu::always_inline]] static void run_part(const Rectangle& area, i64 group, i64 row, i64 rows, i64 column,
                                              i64 columns) {
    Window window(area, group);
    const std::byte* signal_row =
        area.signal + group * vector_bytes + row * area.window_steps[0] + column * area.window_steps[1];
    std::byte* output_row =
        area.outputs + group * vector_bytes + row * area.output_steps[0] + column * area.output_steps[1];
    for (; rows > 0; --rows, signal_row += area.window_steps[0], output_row += area.output_steps[0]) {
      const std::byte* signal = signal_row;
      std::byte* outputs = output_row;
      i64 left = columns;
      for (; left >= together; left -= together) window.template advance<together>(signal, outputs);
      for (; left > 0; --left) window.template advance<1>(signal, outputs);
    }
    if constexpr (Gradient) {
      window.for_each_tap(area, group, [](const Vector<T>& sum, std::byte* to) { store<T>(load<T>(to) + sum, to); });
    }
  }

  [[gnu::always_inline]] Window(const Rectangle& area, i64 group)
      : start_(area.start != nullptr ? load<T>(area.start + group * area.group_step) : 0),
        row_step_(area.signal_steps[0]),
        column_step_(area.signal_steps[1]),
        window_step_(area.window_steps[1]),
        output_step_(area.output_steps[1]),
        add_(area.add) {
    for_each_tap(area, group, [](Vector<T>& tap, const std::byte* from) { tap = Gradient ? 0 : load<T>(from); });
  }

  [[gnu::always_inline]] void for_each_tap(const Rectangle& area, i64 group, auto visit) {
    std::byte* column = area.filter + group * area.group_step;
    const i64 row_step = area.filter_steps[0];
    const i64 column_step = area.filter_steps[1];
#pragma GCC unroll 3
    for (int across = 0; across < Columns; ++across, column = opaque(column + column_step)) {
#pragma GCC unroll 3
      for (int row = 0; row < Rows; ++row) visit(filter_[across * Rows + row], column + row * row_step);
    }
  }

  template <int Count>
  [[gnu::always_inline]] void advance(const std::byte*& signal, std::byte*& outputs) {
    Vector<T> held[Count];
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) {
      held[i] = Gradient ? load<T>(outputs) : start_;
      __builtin_prefetch(outputs + (Gradient ? 0 : i * output_step_) + longest_turn * output_step_);
      if (Gradient) outputs = opaque(outputs + output_step_);
    }
    // The column of the signal at `from` meets column `column` of the filter for output `first`, and in a sliding
    // window the columns before it for the outputs after it.
    const auto meet = [&](const std::byte* from, int first, int column) __attribute__((always_inline)) {
#pragma GCC unroll 3
      for (int row = 0; row < Rows; ++row) {
        const Vector<T> value = load<T>(from + row * row_step_);
        if (row >= Rows - (Slides ? 1 : 2)) __builtin_prefetch(from + row * row_step_ + longest_turn * window_step_);
#pragma GCC unroll 3
        for (int i = 0; i < (Slides ? Columns : 1); ++i) {
          if (first + i < 0 || first + i >= Count) continue;
          Vector<T>& tap = filter_[(column - i) * Rows + row];
          multiply_add<T>(Gradient ? tap : held[first + i], Gradient ? held[first + i] : tap, value);
        }
      }
    };
    if constexpr (Slides) {
      const std::byte* from = signal;
#pragma GCC unroll 16
      for (int i = 0; i < Count + Columns - 1; ++i) {
        meet(from, i - (Columns - 1), Columns - 1);
        from = opaque(from + column_step_);
        if (i == Count - 1) signal = opaque(from);
      }
    } else {
#pragma GCC unroll 8
      for (int i = 0; i < Count; ++i, signal = opaque(signal + window_step_)) {
#pragma GCC unroll 3
        for (int column = 0; column < Columns; ++column) meet(opaque(signal + column * column_step_), i, column);
      }
    }
    if constexpr (!Gradient) write<T, Count>(held, outputs, output_step_, add_);
  }

  Vector<T> filter_[Rows * Columns > 0 ? Rows * Columns : 1];  // by column, then by row
  Vector<T> start_;
  i64 row_step_, column_step_, window_step_, output_step_;
  bool add_;
};

template <class T, bool Gradient, int... Shape>
void slide_shapes(const Correlation& all, std::integer_sequence<int, Shape...> /*rows and columns*/) {
  using Kernel = void (*)(const Rectangle&);
  static constexpr Kernel kernels[] = {Window<T, Shape / 3 + 1, Shape % 3 + 1, false, Gradient>::run...};
  static constexpr Kernel sliding[] = {Window<T, Shape % 3 + 1, 3, true, Gradient>::run...};
  const auto& [planes, rows, columns] = all.sweeps;
  const Grid& filter = Gradient ? all.result : all.taps;
  const Grid& outputs = Gradient ? all.taps : all.result;
  const Grid& signal = all.signal;
  Rectangle area;
  area.groups = all.groups;
  area.group_step = all.group_step;
  for (int side = 0; side < 2; ++side) {
    const Sweep& sweep = all.sweeps[side + 1];
    area.filter_steps[side] = sweep.tap_step * filter.steps[side + 1];
    area.signal_steps[side] = sweep.signal_step * signal.steps[side + 1];
    area.window_steps[side] = sweep.window_step * signal.steps[side + 1];
    area.output_steps[side] = sweep.result_step * outputs.steps[side + 1];
  }
  const bool slides = columns.signal_step == columns.window_step;

  for (i64 plane = 0; plane < planes.count; ++plane) {
    const Meeting& deep = planes.meetings[plane];
    for (i64 layer = 0; layer == 0 || layer < deep.count; ++layer) {
      area.start = layer == 0 ? all.start : nullptr;
      area.add = all.add || layer > 0;
      const i64 tap = deep.tap + layer * planes.tap_step;
      const i64 source = deep.signal + layer * planes.signal_step;
      for (const Span* high = rows.spans; high < rows.spans + rows.count; ++high) {
        for (const Span* wide = columns.spans; wide < columns.spans + columns.count; ++wide) {
          const Meeting& down = high->meeting;
          const Meeting& across = wide->meeting;
          area.filter = filter.data + tap * filter.steps[0] + down.tap * filter.steps[1] + across.tap * filter.steps[2];
          area.signal =
              signal.data + source * signal.steps[0] + down.signal * signal.steps[1] + across.signal * signal.steps[2];
          area.outputs = outputs.data + plane * outputs.steps[0] + high->result * outputs.steps[1] +
                         wide->result * outputs.steps[2];
          area.counts[0] = high->size;
          area.counts[1] = wide->size;
          if (deep.count * down.count * across.count > 0) {
            (slides && across.count == 3 ? sliding[down.count - 1] : kernels[3 * down.count + across.count - 4])(area);
          } else if constexpr (!Gradient) {
            Window<T, 0, 0, false, false>::run(area);
          }
        }
      }
    }
  }
}

template <class T, bool Gradient>
void slide(const Correlation& all) {
  slide_shapes<T, Gradient>(all, std::make_integer_sequence<int, 9>{});
}

}  // namespace
}  // namespace chanwise::depthwise::vector
