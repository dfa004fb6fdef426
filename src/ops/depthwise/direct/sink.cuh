// A finished row's way out, through the epilogue.
#pragma once

#include "device/epilogue.cuh"
#include "ops/depthwise/direct/operands.cuh"

namespace chanwise::depthwise::direct {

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

  /// What a row's sums start from. A bias alone costs nothing here.
  [[nodiscard]] __device__ Values<COLUMNS> fresh() const {
    Values<COLUMNS> sums{};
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
