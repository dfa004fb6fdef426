// Where a piece's rows lie in the tensors that it reads and writes.
#pragma once

#include "ops/depthwise/direct/stages.cuh"

namespace chanwise::depthwise::direct {

constexpr int window_columns = column_pace.end_input(COLUMNS);
using Window = Values<window_columns>;
using FetchedLabels = Fetched<Labels, OUTPUT_GRAIN, 0, COLUMNS, !MASKED>;
using WindowLoads = Choose<BACKWARD, GradientLoads, InputLoads>;

struct FetchedWindow {
  Staged<WindowLoads, INPUT_GRAIN, column_pace.first_input(), window_columns> values;
  Fetched<Labels, INPUT_GRAIN, column_pace.first_input(), window_columns, !MASKED> labels;
};

/// The column of the window that an output column meets at a tap, or -1 if that falls between two spread inputs.
constexpr int window_column(int column, int tap) {
  const int place = column * column_pace.stride + column_pace.lead + tap * column_pace.dilation;
  return place % column_pace.spread == 0 ? place / column_pace.spread : -1;
}

/// The inputs that a piece reads. A layer is one depth of one input channel.
class Source {
  static constexpr auto outside = static_cast<Outside>(OUTSIDE);
  static constexpr bool zero_padded = outside == Outside::zeros;
  static constexpr int rows_ahead = PREFETCH * ROW_STRIDE;
  static_assert(zero_padded || (INPUT_GRAIN == 1 && PREFETCH == 0));

 public:
  using Columns = Presence<window_columns, INPUT_GRAIN>;

  struct Layer {
    const Element* origin;  // of the piece, or with a padding mode of the plane
    bool exists;
  };

  // The piece's input rows that hold data.
  int first_row = 0;
  int end_row;

  __device__ Source(const Geometry& geometry, const Division& division, const Piece& piece, const ThreadStages& stages,
                    const Label* labels = nullptr)
      : end_row(row_pace.end_input(piece.rows.outputs)),
        geometry_(geometry),
        division_(division),
        piece_(piece),
        loads_(stages.of_windows()),
        ahead_(piece.columns.inputs_before(piece.columns.first_output * COLUMN_STRIDE / COLUMN_SPREAD),
               piece.columns.inputs_before(division.columns.input),
               rows_ahead * ROW_PHASES * geometry.input.spatial[1]) {
    if constexpr (MASKED) {
      labels_ = opaque(labels + offset_at<INPUT_LABEL_PITCH>(geometry.input_labels, piece.image, 0, 0,
                                                             piece.rows.first_input, piece.columns.first_input));
    }
    if constexpr (zero_padded) {
      first_row = piece.rows.inputs_before(0);
      end_row = lesser(end_row, piece.rows.inputs_before(division.rows.input));
      columns_ = Columns::between(piece.columns.inputs_before(0), piece.columns.inputs_before(division.columns.input));
    } else {
      columns_ = Columns::between(0, window_columns);
    }
  }

  /// One of the layers that an output channel sums, each of its input channels having DEPTH_TAPS of them.
  template <int Summands>
  [[nodiscard]] __device__ Layer layer(const Element* input, int output_channel, int index) const {
    return layer(input, summand_channel<Summands>(division_, output_channel / MULTIPLIER, index / DEPTH_TAPS),
                 index % DEPTH_TAPS);
  }

  [[nodiscard]] __device__ Layer layer(const Element* input, int channel, int depth_tap) const {
    const int row = zero_padded ? piece_.rows.first_input : 0;
    const int column = zero_padded ? piece_.columns.first_input : 0;
    int depth = 0;
    const bool exists = !VOLUME || meets(geometry_.axes[0], piece_.depth, depth_tap, depth);
    return {opaque(input + offset_at<INPUT_PITCH>(geometry_.input, piece_.image, channel, depth, row, column)), exists};
  }

  [[nodiscard]] __device__ bool has(const Layer& layer, int row) const {
    return layer.exists && row >= first_row && row < end_row;
  }

  [[nodiscard]] __device__ const Columns& columns() const { return columns_; }

  __device__ __forceinline__ void fetch(FetchedWindow& window, const Layer& layer, int row) const {
    const auto row_stride = static_cast<int>(geometry_.input.spatial[1]);
    const Element* start =
        opaque(zero_padded ? layer.origin + i64{row} * (row_stride * ROW_PHASES)
                           : layer.origin + i64{mapped(division_.rows, piece_.rows.input(row))} * row_stride);
    const Columns columns = columns_.in_row(has(layer, row));
    window.values.fetch(loads_, columns, start, [&](int column) {
      const int place = zero_padded ? column * COLUMN_PHASES : mapped(division_.columns, piece_.columns.input(column));
      return i64{place} * INPUT_PITCH;
    });
    prefetch(ahead_, loads_, start, has(layer, row + rows_ahead));
    if constexpr (MASKED) {
      const Label* labels =
          opaque(labels_ + i64{row} * (static_cast<int>(geometry_.input_labels.spatial[1]) * ROW_PHASES));
      window.labels.fetch(columns,
                          [&](int column) { return labels + i64{column} * COLUMN_PHASES * INPUT_LABEL_PITCH; });
    }
  }

  __device__ __forceinline__ void widen(const FetchedWindow& fetched, Window& window, const Layer& layer,
                                        int row) const {
    fetched.values.widen_into(window.at, loads_, [&] { return columns_.in_row(has(layer, row)); });
    fetched.labels.widen_into(window.labels);
  }

 private:
  // What lies beyond the padding meets only outputs that do not exist, so any element will do for it.
  static __device__ int mapped(const Cut& cut, int place) {
    return greater(lesser(source_of(outside, place, cut.input), cut.input - 1), 0);
  }

  const Geometry& geometry_;
  const Division& division_;
  const Piece& piece_;
  const WindowLoads& loads_;
  Prefetcher<COLUMNS * COLUMN_STRIDE / COLUMN_SPREAD, i64{COLUMN_PHASES} * INPUT_PITCH> ahead_;
  Columns columns_;
  const Label* labels_ = nullptr;
};

/// Hands a march its input rows in order: by step, then by row of the step, then by layer. The loads of a row start
/// `Ahead` steps before its use. A row is widened as its predecessor is done with, which frees its place for the next
/// loads; were those started first, each value would need a move.
template <int Ahead, int Layers>
class Feed {
 public:
  /// `layer_of` gives each of the layers.
  template <class LayerOf>
  __device__ __forceinline__ Feed(const Source& source, int first_step, const LayerOf& layer_of) : source_(source) {
    unrolled<Layers>([&](auto layer) { layers_[layer] = layer_of(layer); });
    unrolled<places>([&](auto place) { fetch(place, first_step + place / step_windows); });
  }

  /// Waits for the first row.
  __device__ __forceinline__ void begin(int first_step) { widen(0, first_step); }

  /// Calls `use(window, row, layer, exists)` for each row of a step. `turn` counts the steps taken, modulo `Ahead`.
  template <class Use>
  __device__ __forceinline__ void take_step(int turn, int step, const Use& use) {
    unrolled<step_windows>([&](auto index) {
      constexpr Index<decltype(index)::value / Layers> row;
      constexpr Index<decltype(index)::value % Layers> layer;
      const int place = turn * step_windows + index;
      fetch(place, step + Ahead);
      use(window_, row, layer, source_.has(layers_[layer], step * ROW_STRIDE + row));
      widen((place + 1) % places, step + (index + 1) / step_windows);
    });
  }

 private:
  static constexpr int step_windows = ROW_STRIDE * Layers;
  static constexpr int places = Ahead * step_windows;

  __device__ __forceinline__ void fetch(int place, int step) {
    source_.fetch(fetched_[place], layers_[place % Layers], step * ROW_STRIDE + place % step_windows / Layers);
  }

  __device__ __forceinline__ void widen(int place, int step) {
    source_.widen(fetched_[place], window_, layers_[place % Layers], step * ROW_STRIDE + place % step_windows / Layers);
  }

  const Source& source_;
  Source::Layer layers_[Layers];
  FetchedWindow fetched_[places];
  Window window_;
};

/// A piece's part of a tensor of the output's shape, whose columns are `Pitch` elements apart.
template <class T, int Pitch>
class OutputRows {
 public:
  __device__ OutputRows(T* tensor, const Strides& strides, const Piece& piece, int channel)
      : origin_(opaque(tensor + piece.offset_in<Pitch>(strides, channel))),
        row_pitch_(static_cast<int>(strides.spatial[1]) * ROW_PHASES),
        rows_(piece.rows.outputs),
        columns_(OutputColumns::between(0, piece.columns.outputs)),
        ahead_(0, piece.columns.outputs, i64{rows_ahead} * row_pitch_) {}

  [[nodiscard]] __device__ bool has(int row) const { return static_cast<u32>(row) < rows_; }
  [[nodiscard]] __device__ OutputColumns columns_in(int row) const { return columns_.in_row(has(row)); }

  template <class Row>
  __device__ __forceinline__ void fetch(Row& fetched, int row) const {
    T* const start = start_of(row);
    fetched.fetch(columns_in(row), [&](int column) { return start + column * column_pitch; });
    ahead_.ask(start, has(row + rows_ahead));
  }

  /// For a row that passes through a stage.
  template <class Loads>
  __device__ __forceinline__ void fetch(StagedRow<Loads>& fetched, const Loads& loads, int row) const {
    T* const start = start_of(row);
    fetched.fetch(loads, columns_in(row), start, [](int column) { return column * column_pitch; });
    prefetch(ahead_, loads, start, has(row + rows_ahead));
  }
  template <class Loads>
  __device__ __forceinline__ void widen(const StagedRow<Loads>& fetched, Sum* to, const Loads& loads, int row) const {
    fetched.widen_into(to, loads, [&] { return columns_in(row); });
  }

  template <class Value>
  __device__ __forceinline__ void store(int row, const Value* values) const {
    T* const start = start_of(row);
    const OutputColumns columns = columns_in(row);
#pragma unroll
    for (int column = 0; column < COLUMNS; column += OUTPUT_GRAIN) {
      using Access = Vector<T, OUTPUT_GRAIN * CHANNELS>;
      const Access rounded = Access::rounded(values + column * CHANNELS);
      if (columns.has(column)) rounded.store(start + column * column_pitch);
    }
  }

 private:
  static constexpr i64 column_pitch = i64{COLUMN_PHASES} * Pitch;
  static constexpr int rows_ahead = PREFETCH * ROW_SPREAD;

  [[nodiscard]] __device__ T* start_of(int row) const { return opaque(origin_ + i64{row} * row_pitch_); }

  T* origin_;
  int row_pitch_;
  u32 rows_;
  OutputColumns columns_;
  Prefetcher<COLUMNS, column_pitch> ahead_;
};

/// The labels of a piece's outputs. Without regions it does nothing.
class OutputLabels {
 public:
  __device__ OutputLabels(const Label* labels, const Geometry& geometry, const Piece& piece)
      : rows_(labels, geometry.output_labels, piece, 0) {}

  __device__ __forceinline__ void fetch(FetchedLabels& fetched, int row) const {
    if constexpr (MASKED) rows_.fetch(fetched, row);
  }
  __device__ __forceinline__ void load(Values<COLUMNS>& values, int row) const {
    FetchedLabels fetched;
    fetch(fetched, row);
    fetched.widen_into(values.labels);
  }

 private:
  OutputRows<const Label, OUTPUT_LABEL_PITCH> rows_;
};

}  // namespace chanwise::depthwise::direct
