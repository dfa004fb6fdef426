// What the two filtering kernels share: filters staged in shared memory, a row's products, and a row's way out.
#pragma once

#include "device/epilogue.cuh"
#include "ops/depthwise/direct/operands.cuh"

namespace chanwise::depthwise::direct {

constexpr int layers = SUMMANDS * DEPTH_TAPS;

// A lane's filters lie in shared memory as sums, FILTER_LAYER of them from one layer to the next.
constexpr int filter_sums = layers * FILTER_LAYER;
constexpr int lane_bytes = filter_pitch(filter_sums * sizeof(Sum));

constexpr int staged_place(int row, int column, int channel) {
  return row * FILTER_ROW + (column * CHANNELS + channel) * FILTER_COLUMN;
}

/// Copies the block's filters to shared memory. Neighbouring threads read neighbouring taps, whereas each thread
/// reading its own filter would touch a cache line per lane and tap.
__device__ inline void stage_filters(const FilterParameters& p, const Element* weight, const Seat& seat) {
  constexpr int taps = CHANNELS * layers * ROW_TAPS * COLUMN_TAPS;
  const Geometry& geometry = p.geometry;
  const int lanes = lesser(p.division.lanes.value, p.division.groups - seat.first_group);
  const int teams = greater(thread_count() / taps, 1);
  const i64 lane_stride = CHANNELS * SUMMANDS * geometry.weight.channel;
#pragma unroll 1
  for (int job = thread_index(); job < teams * taps; job += thread_count()) {
    u32 rest = job;
    const int column = take_from(rest, COLUMN_TAPS);
    const int row = take_from(rest, ROW_TAPS);
    const int layer = take_from(rest, layers);
    const int channel = take_from(rest, CHANNELS);
    const int team = rest;
    const Position<int> tap{.channel = ((seat.first_group + team) * CHANNELS + channel) * SUMMANDS + layer / DEPTH_TAPS,
                            .spatial = {layer % DEPTH_TAPS, row, column}};
    const Element* from = weight + geometry.first_tap + offset_of(geometry.weight, tap);
    const int to = (layer * FILTER_LAYER + staged_place(row, column, channel)) * sizeof(Sum);
    constexpr int batch = 8;  // loads in flight
#pragma unroll 1
    for (int lane = team; lane < lanes; lane += batch * teams) {
      Element values[batch] = {};
#pragma unroll
      for (int i = 0; i < batch; ++i, from += teams * lane_stride) {
        if (lane + i * teams < lanes) values[i] = load_global(from);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (lane + i * teams < lanes) store_shared(to + (lane + i * teams) * lane_bytes, widen(values[i]));
      }
    }
  }
  sync_block();
}

/// `Count` staged sums from `first` on, which must lie on a 16-byte boundary.
template <int Count>
struct Taps {
  static constexpr int per_read = 16 / sizeof(Sum);
  struct alignas(16) Read {
    Sum at[per_read];
  };

  Sum at[round_up(Count, per_read)];

  __device__ __forceinline__ Taps(const Seat& seat, int first) {
#pragma unroll
    for (int tap = 0; tap < Count; tap += per_read) {
      const auto read = load_shared<Read>(seat.lane * lane_bytes + (first + tap) * sizeof(Sum));
#pragma unroll
      for (int i = 0; i < per_read; ++i) at[tap + i] = read.at[i];
    }
  }
};

__device__ inline Source::Layer layer_of(const FilterParameters& p, const Source& source, const Element* input,
                                         const Seat& seat, int layer) {
  return source.layer(input, seat.channel() / MULTIPLIER * SUMMANDS + layer / DEPTH_TAPS, layer % DEPTH_TAPS);
}

/// The operands of the epilogue that have the output's shape, for one row.
struct Addends {
  FetchedRow bias;
  FetchedRow residual;
};

/// Turns finished sums into outputs.
class Sink {
 public:
  __device__ Sink(const FilterParameters& p, const Piece& piece, int channel, Element* output, const Element* bias,
                  const Element* residual)
      : scales_(p.geometry.scales),
        output_(output, p.geometry.output, piece, channel),
        full_bias_(bias, p.geometry.full_bias, piece, channel),
        residual_(residual, p.geometry.residual, piece, channel) {
#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      bias_[i] = p.has_bias && !FULL_BIAS ? widen(load_global(bias + (channel + i) * p.geometry.bias_stride)) : 0;
    }
  }

  [[nodiscard]] __device__ bool has(int row) const { return output_.has(row); }

  /// What a row's sums start from. A bias alone costs nothing here.
  [[nodiscard]] __device__ Values<COLUMNS> fresh() const {
    Values<COLUMNS> sums;
#pragma unroll
    for (int i = 0; i < COLUMNS * CHANNELS; ++i) sums.at[i] = FUSED ? 0 : bias_[i % CHANNELS];
    return sums;
  }

  __device__ __forceinline__ void fetch(Addends& addends, int row) const {
    if constexpr (FULL_BIAS) full_bias_.fetch(addends.bias, row);
    if constexpr (RESIDUAL) residual_.fetch(addends.residual, row);
  }

  __device__ __forceinline__ void store(int row, Values<COLUMNS> sums, const Addends& addends) const {
    if constexpr (FUSED) {
      Values<COLUMNS> bias;
      Values<COLUMNS> residual{};
      if constexpr (FULL_BIAS) addends.bias.widen_into(bias.at);
      if constexpr (RESIDUAL) addends.residual.widen_into(residual.at);
#pragma unroll
      for (int i = 0; i < COLUMNS * CHANNELS; ++i) {
        sums.at[i] = finish(scales_, sums.at[i], FULL_BIAS ? bias.at[i] : bias_[i % CHANNELS], residual.at[i]);
      }
    }
    output_.store(row, sums);
  }

  __device__ __forceinline__ void store(int row, const Values<COLUMNS>& sums) const {
    Addends addends;
    fetch(addends, row);
    store(row, sums, addends);
  }

 private:
  const Scales& scales_;
  OutputRows<Element, OUTPUT_PITCH> output_;
  OutputRows<const Element, BIAS_PITCH> full_bias_;
  OutputRows<const Element, RESIDUAL_PITCH> residual_;
  Sum bias_[CHANNELS];
};

}  // namespace chanwise::depthwise::direct
