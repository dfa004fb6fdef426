// The arithmetic of the streaming kernels, one channel and one step at a time, on windows in registers.
//
// Steps are counted along the input, and an output belongs to the step that its last tap meets. That makes every filter
// a causal one, whose output o is at step o + lag:
//
//   v[t] = bias + sum over k of w[k] * x[t - history + k]          g[t] = dy[t] * activation'(v[t])
//   dx[t - history] = sum over k of w[k] * g[t - k]                dw[k] = sum over t of g[t] * x[t - history + k]
//
// A tap that does not count is skipped, not multiplied by zero, so that a NaN stays in its sequence.
//
// A causal filter may have more. With a dilation, neighbouring taps lie SPACING places apart in a window. With
// INPUT_GATE, x is the input times that gate. With OUTPUT_GATE, the activation's result is multiplied by that gate, and
// so is dy. After that, LATE_RESIDUAL adds the residual and ADDS_INPUT the input.
#pragma once

#include "device/epilogue.cuh"
#include "device/load.cuh"
#include "device/store.cuh"
#include "device/vector.cuh"
#include "ops/shared/partial_sums.cuh"
#include "ops/shared/streaming/stream_parameters.h"

namespace chanwise::streaming {

inline constexpr int history = TAPS - 1;
inline constexpr int lag = history - PAD;
inline constexpr int reach = history * SPACING;  // in a window, from the first tap to the last
inline constexpr u32 all_taps = (1U << TAPS) - 1;
static_assert(TAPS <= most_taps && lag >= 0 && lag <= history);

using InputStage = Load<float, 0, false, INPUT_GATE>;
using OutputStage = Store<float, OUTPUT_GATE>;

/// The output, from the epilogue's result. Operands that the kernel does not take are ignored.
__device__ inline float gated_output(float result, float gate, float residual, float input) {
  float y = OutputStage{}(result, gate);
  if (LATE_RESIDUAL) y += residual;
  return ADDS_INPUT ? y + input : y;
}

/// The input's gradient, from dx.
__device__ inline float gated_gradient(float dx, float input, float gate, float dy) {
  const float through = InputStage{}.argument_gradient(dx, input, gate);
  return ADDS_INPUT ? through + dy : through;
}

__device__ inline bool is_within(int step, int steps) { return static_cast<u32>(step) < static_cast<u32>(steps); }

/// Bit j, below 31, tells whether step `first + j` is in [begin, end).
__device__ inline u32 steps_between(int first, int begin, int end) {
  const auto before = [&](int step) { return (1U << lesser(greater(step - first, 0), 31)) - 1; };
  return before(end) & ~before(begin);
}

__device__ inline bool has_bit(u32 bits, int index) { return (bits & 1U << index) != 0; }

__device__ inline const TapMask* masks_in(const Stream& stream, const void* workspace) {
  return reinterpret_cast<const TapMask*>(static_cast<const char*>(workspace) + stream.masks_offset);
}

struct Filter {
  float taps[TAPS];
  float bias;

  __device__ static Filter load(const Filters& filters, const Weight* weight, const Weight* bias, int channel) {
    // A branch around the bias's load would keep the taps' loads waiting for it.
    const float loaded = widen(load_global(filters.has_bias ? bias + channel * filters.bias : weight));
    Filter filter{.bias = filters.has_bias ? loaded : 0};
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) filter.taps[tap] = widen(load_global(weight + filters.offset(channel, tap)));
    return filter;
  }

  /// `total` plus the products of the taps with x[t - history] on.
  [[nodiscard]] __device__ float sum(float total, const float* x, u32 mask) const {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (has_bit(mask, tap)) total += taps[tap] * x[tap * SPACING];
    }
    return total;
  }

  /// y[t], from x[t - history] on. `full_bias` and `residual` are ignored unless the epilogue has them.
  [[nodiscard]] __device__ float output(const Scales& scales, const float* x, u32 mask, float full_bias,
                                        float residual) const {
    const float y = finish(scales, sum(0, x, mask), FULL_BIAS ? full_bias : bias, residual);
    return mask != 0 ? y : 0;
  }

  /// g[t], from x[t - history] on.
  [[nodiscard]] __device__ float gradient(float dy, const float* x, u32 mask) const {
    return dy * activation_derivative(sum(bias, x, mask));
  }

  /// The gradient of the output's gate at t, from x[t - history] on.
  [[nodiscard]] __device__ float gate_gradient(float dy, const float* x, u32 mask) const {
    return OutputStage{}.gate_gradient(dy, mask != 0 ? activate(sum(bias, x, mask)) : 0);
  }

  /// dx[t - history], from g and the masks of t - history on.
  [[nodiscard]] __device__ float input_gradient(const float* g, const u32* masks) const {
    float total = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (!MASKED || has_bit(masks[reach - tap * SPACING], tap)) total += taps[tap] * g[reach - tap * SPACING];
    }
    return total;
  }
};

/// A thread's share of the gradients of one channel's taps and, last, its bias.
struct FilterGradient {
  float sums[TAPS + 1] = {};

  __device__ void add_taps(float g, const float* x, u32 mask) {
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      if (has_bit(mask, tap)) sums[tap] += g * x[tap * SPACING];
    }
  }
  __device__ void add_bias(float g) { sums[TAPS] += g; }
};

/// A thread's place in the work. It takes the segments first, first + stride, ... below end.
struct WorkRange {
  int part;
  int group;
  int first;
  int stride;
  int end;

  __device__ static WorkRange of(const Stream& stream, int lane_bits) {
    auto part = static_cast<int>(block_index());
    const int group = stream.groups.take_from(part);
    const int begin = part * stream.segments_per_part;
    return {.part = part,
            .group = group,
            .first = begin + (thread_index() >> lane_bits),
            .stride = thread_count() >> lane_bits,
            .end = lesser(begin + stream.segments_per_part, stream.segments)};
  }

  /// The range if the last lanes of each warp repeat the first of the next.
  [[nodiscard]] __device__ WorkRange overlapped_by(int lanes) const {
    return {part, group, first - thread_index() / 32 * lanes, stride - thread_count() / 32 * lanes, end};
  }
};

/// Adds up the block's shares in a fixed order, and stores them as its part. All threads call it.
template <int Channels>
__device__ inline void store_gradients(const Backward& stream, const WorkRange& share, int lane_bits,
                                       FilterGradient (&gradients)[Channels], const GradientsOf<Weight>& to) {
  constexpr int results = TAPS + 1;
  constexpr int per_lane = Channels * results;
  const int lanes = 1 << lane_bits;  // at most a warp
  const int per_warp = lanes * per_lane;
#pragma unroll 1
  for (int distance = 16; distance >= lanes; distance /= 2) {
#pragma unroll
    for (int index = 0; index < per_lane; ++index) {
      float& sum = gradients[index / results].sums[index % results];
      sum += exchange_lanes(sum, distance);
    }
  }
  if (const int lane = thread_index() % 32; lane < lanes) {
    const int first = thread_index() / 32 * per_warp + lane * per_lane;
#pragma unroll
    for (int index = 0; index < per_lane; ++index) {
      store_shared((first + index) * sizeof(float), gradients[index / results].sums[index % results]);
    }
  }
  sync_block();
#pragma unroll 1
  for (int index = thread_index(); index < per_warp; index += thread_count()) {
    const int channel = share.group * lanes * Channels + index / results;
    if (channel >= stream.channels || index % results >= stream.sums.results) continue;
    float total = 0;
#pragma unroll 1
    for (int warp = 0; warp < thread_count() / 32; ++warp) {
      total += load_shared<float>((warp * per_warp + index) * sizeof(float));
    }
    store_part(stream.sums, to, share.part, channel, index % results, total);
  }
}

}  // namespace chanwise::streaming
