// The stages of device/load.cuh and device/store.cuh, for a thread's channels. ../stages.h describes them.
//
// Constants: BACKWARD           whether the kernel filters dy rather than x
//            SUMS_BIAS          whether a weight gradient's kernel sums dy too
//            PROLOGUE, NORM_GRADIENT, NORMALIZES, SUMS, CORRECTED, MEAN_GRADIENT, ACTIVATION_BEFORE, ACTIVATION_AFTER
//                               the fields of `Stages`
//            GATED, GATE_HALF, GATE_ACTIVATION
//                               whether there is a gate, which half it activates, and how
#pragma once

#include "device/load.cuh"
#include "device/store.cuh"
#include "ops/depthwise/direct/row.cuh"

namespace chanwise::depthwise::direct {

/// What the stages read.
struct StageOperands {
  const Element* saved_output;
  const Element* mean_gradient;
  const Sum* before;
  const Sum* after;
  const Sum* correction;
};

/// What happens to x between its load and its products.
struct InputLoads {
  static constexpr bool active = PROLOGUE;
  static constexpr bool reads_saved = false;

  Load<Sum, ACTIVATION_BEFORE, true> of[CHANNELS];

  __device__ Sum operator()(int channel, Sum x, Sum /*saved*/, bool present) const {
    return of[channel].padded(x, present);
  }
};

/// The same for dy. The saved output lies like it, a fixed distance away, so the two share their addresses.
struct GradientLoads {
  static constexpr bool active = NORM_GRADIENT;
  static constexpr bool reads_saved = active;

  NormGradientLoad<Sum, ACTIVATION_AFTER, CORRECTED> of[CHANNELS];
  Sum through_mean[CHANNELS] = {};  // of the current image
  i64 saved_distance = 0;

  __device__ Sum operator()(int channel, Sum dy, Sum saved, bool present) const {
    if constexpr (MEAN_GRADIENT) multiply_add_if(present, dy, through_mean[channel], Sum{1}, dy);
    return of[channel](dy, saved, present);
  }
};

using Gate = Halves<Sum, GATE_ACTIVATION, GATE_HALF>;

/// Prefetches a row of x or dy, with all that `loads` reads beside it.
template <class Loads, class Ahead>
__device__ __forceinline__ void prefetch(const Ahead& ahead, const Loads& loads, const Element* row, bool exists) {
  ahead.ask(row, exists);
  if constexpr (Loads::reads_saved) ahead.ask(row + loads.saved_distance, exists);
}

/// Columns `First` to before `End` of x or dy, on their way through `Loads`.
template <class Loads, int Grain, int First, int End>
struct Staged {
  using Columns = Presence<End, Grain>;

  Fetched<Elements, Grain, First, End> values;
  Fetched<Elements, Grain, First, End, !Loads::reads_saved> saved;

  /// `start` is the row's address, and `offset_of` gives each column's distance from that.
  template <class Offset>
  __device__ __forceinline__ void fetch(const Loads& loads, const Columns& columns, const Element* start,
                                        const Offset& offset_of) {
    values.fetch(columns, [&](int column) { return start + offset_of(column); });
    if constexpr (Loads::reads_saved) {
      const Element* other = opaque(start + loads.saved_distance);
      saved.fetch(columns, [&](int column) { return other + offset_of(column); });
    }
  }

  /// `columns_of()` gives those that were fetched. The others are zero.
  template <class ColumnsOf>
  __device__ __forceinline__ void widen_into(Sum* to, const Loads& loads, const ColumnsOf& columns_of) const {
    values.widen_into(to);
    if constexpr (Loads::active) {
      Sum others[End * CHANNELS] = {};
      saved.widen_into(others);
      const Columns columns = columns_of();
#pragma unroll
      for (int i = First * CHANNELS; i < End * CHANNELS; ++i)
        to[i] = opaque(loads(i % CHANNELS, to[i], others[i], columns.has(i / CHANNELS)));
    }
  }
};

using FetchedRow = Fetched<Elements, OUTPUT_GRAIN, 0, COLUMNS>;
template <class Loads>
using StagedRow = Staged<Loads, OUTPUT_GRAIN, 0, COLUMNS>;
using OutputColumns = Presence<COLUMNS, OUTPUT_GRAIN>;

/// All the stages of one thread. Without any, it is empty once compiled.
class ThreadStages {
 public:
  InputLoads inputs;
  GradientLoads gradients;

  /// `gradient` is dy, if the kernel has that.
  __device__ ThreadStages(const StageOperands& operands, const Element* gradient) : from_(operands) {
    if constexpr (NORM_GRADIENT) gradients.saved_distance = operands.saved_output - gradient;
  }

  template <bool Backward = BACKWARD>
  [[nodiscard]] __device__ const auto& of_windows() const {
    if constexpr (Backward) {
      return gradients;
    } else {
      return inputs;
    }
  }

  /// Reads the numbers of the thread's channels.
  __device__ __forceinline__ void read(const StageParameters& p, int first_channel) {
    unrolled<CHANNELS>([&](auto i) {
      const auto at = [&](const Sum* table, int row) {
        return load_global(table + (row * p.channels + first_channel + i));
      };
      if constexpr (PROLOGUE || (BACKWARD && SUMS))
        inputs.of[i] = {at(from_.before, scale_row), at(from_.before, shift_row)};
      if constexpr (BACKWARD && SUMS) means_[i] = at(from_.before, mean_row);
      if constexpr (NORM_GRADIENT || NORMALIZES)
        gradients.of[i].norm = {at(from_.after, scale_row), at(from_.after, shift_row)};
      if constexpr (NORM_GRADIENT && CORRECTED) {
        gradients.of[i].slope = at(from_.correction, slope_row);
        gradients.of[i].offset = at(from_.correction, offset_row);
      }
    });
  }

  __device__ __forceinline__ void enter_image(const StageParameters& p, int image, int first_channel) {
    if constexpr (MEAN_GRADIENT) {
      const Element* first = from_.mean_gradient + image * p.mean_image_stride + first_channel * p.mean_channel_stride;
      unrolled<CHANNELS>([&](auto i) {
        gradients.through_mean[i] =
            widen(load_global(first + i * p.mean_channel_stride)) * static_cast<Sum>(p.pixel_share);
      });
    }
  }

  [[nodiscard]] __device__ Sum normalized(int channel, Sum result) const { return gradients.of[channel].norm(result); }

  /// Adds a row of results as they are stored. Backward, `x` is the same row of the input. Forward, row 0 comes first.
  template <class Finished>
  __device__ __forceinline__ void add(int row, const OutputColumns& columns, const Finished* results,
                                      const FetchedRow& x) {
    Sum saved[COLUMNS * CHANNELS];
    if constexpr (BACKWARD) x.widen_into(saved);
#pragma unroll
    for (int i = 0; i < COLUMNS * CHANNELS; ++i) {
      const int channel = i % CHANNELS;
      if constexpr (BACKWARD) {
        const auto flow = flow_through<ACTIVATION_BEFORE, Sum>(columns.has(i / CHANNELS) ? results[i] : 0,
                                                               inputs.of[channel].argument(saved[i]));
        gradient_sums_[channel].add(flow, saved[i] - means_[channel]);
      } else {
        constexpr int access = OUTPUT_GRAIN * CHANNELS;
        const Sum rounded = Elements<OUTPUT_GRAIN>::rounded(results + i / access * access).widened(i % access);
        if (i < CHANNELS && row == 0) shifted_sums_[channel].pivot = rounded;
        if (columns.has(i / CHANNELS)) shifted_sums_[channel].add(rounded);
      }
    }
  }

  /// Of so many results in each channel.
  template <bool Backward = BACKWARD>
  [[nodiscard]] __device__ auto part(int channel, int count) const {
    if constexpr (Backward) {
      return gradient_sums_[channel];
    } else {
      return shifted_sums_[channel].moments(count);
    }
  }

 private:
  StageOperands from_;
  Sum means_[CHANNELS] = {};
  GradientSums<Sum> gradient_sums_[CHANNELS];
  ShiftedSums<Sum> shifted_sums_[CHANNELS];
};

}  // namespace chanwise::depthwise::direct
