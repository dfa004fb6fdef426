// A finished row's way out, through the epilogue.
#pragma once

#include "ops/depthwise/direct/operands.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise::direct {

/// The operands of the epilogue that have the output's shape, for one row.
struct Addends {
  FetchedRow bias;
  FetchedRow residual;
  FetchedRow saved_input;  // for the sums of a backward pass
};

/// One row of the sums that a thread keeps for each half. With a gate, it is the product of both.
template <int Rows>
__device__ __forceinline__ Values<COLUMNS> finished(const Values<COLUMNS> (&sums)[halves][Rows], int row) {
  Values<COLUMNS> results = sums[0][row];
#pragma unroll
  for (int i = 0; GATED && i < COLUMNS * CHANNELS; ++i)
    results.at[i] = Gate{sums[0][row].at[i], sums[halves - 1][row].at[i]}.gated();
  return results;
}

/// Turns finished sums into outputs.
class Sink {
 public:
  __device__ Sink(const FilterParameters& p, const Piece& piece, int channel, Result* output, const Bias* bias,
                  const Element* residual, const float* weight_scales, ThreadStages& stages,
                  const Element* saved_input = nullptr)
      : scales_(p.geometry.scales),
        stages_(stages),
        output_(output, p.geometry.output, piece, channel),
        full_bias_(reinterpret_cast<const Element*>(bias), p.geometry.full_bias, piece, channel),
        residual_(residual, p.geometry.residual, piece, channel),
        saved_input_(saved_input, p.geometry.output, piece, channel) {
#pragma unroll
    for (int i = 0; i < halves * CHANNELS; ++i) {
      finishers_[i] = Finisher::of(p.geometry, p.has_bias ? bias : nullptr, weight_scales,
                                   summand_channel<1>(p.division, channel + i % CHANNELS, i / CHANNELS));
    }
  }

  /// What a row's sums start from. A bias alone costs nothing here.
  [[nodiscard]] __device__ Values<COLUMNS> fresh(int half = 0) const {
    Values<COLUMNS> sums{};
#pragma unroll
    for (int i = 0; i < COLUMNS * CHANNELS; ++i)
      sums.at[i] = FUSED ? 0 : finishers_[half * CHANNELS + i % CHANNELS].bias;
    return sums;
  }

  __device__ __forceinline__ void fetch(Addends& addends, int row) const {
    if constexpr (FULL_BIAS) full_bias_.fetch(addends.bias, row);
    if constexpr (RESIDUAL) residual_.fetch(addends.residual, row);
    if constexpr (BACKWARD && SUMS) saved_input_.fetch(addends.saved_input, row);
  }

  __device__ __forceinline__ void store(int row, const Values<COLUMNS>& sums, const Addends& addends) const {
    Values<COLUMNS> bias{};
    Values<COLUMNS> residual{};
    if constexpr (FULL_BIAS) addends.bias.widen_into(bias.at);
    if constexpr (RESIDUAL) addends.residual.widen_into(residual.at);
    Finished results[COLUMNS * CHANNELS];
#pragma unroll
    for (int i = 0; i < COLUMNS * CHANNELS; ++i) {
      results[i] = FUSED ? finishers_[i % CHANNELS](scales_, sums.at[i], bias.at[i], residual.at[i])
                         : static_cast<Finished>(sums.at[i]);
      if constexpr (NORMALIZES) results[i] = static_cast<Finished>(stages_.normalized(i % CHANNELS, results[i]));
    }
    output_.store(row, results);
    if constexpr (SUMS) stages_.add(row, output_.columns_in(row), results, addends.saved_input);
  }

  __device__ __forceinline__ void store(int row, const Values<COLUMNS>& sums) const {
    Addends addends;
    fetch(addends, row);
    store(row, sums, addends);
  }

 private:
  const Scales& scales_;
  ThreadStages& stages_;
  OutputRows<Result, OUTPUT_PITCH> output_;
  OutputRows<const Element, BIAS_PITCH> full_bias_;
  OutputRows<const Element, RESIDUAL_PITCH> residual_;
  OutputRows<const Element, OUTPUT_PITCH> saved_input_;
  Finisher finishers_[halves * CHANNELS];
};

}  // namespace chanwise::depthwise::direct
