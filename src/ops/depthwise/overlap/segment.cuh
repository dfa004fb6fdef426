// A warp's segment of one channel: 32 runs of RUN steps, whose ends overlap the neighbouring segments.
//
// A segment is seen in two orders. Towards global memory, successive lanes take successive grains, and the stages act
// there, once on each element. For the products, a lane takes one run and the steps around it from shared memory.
//
// Constants: TAPS, PAD   of the filter, and the zeros before each signal
//            RUN, GRAIN  the steps of a lane, and of one access
//            and those of ../stages.cpp
#pragma once

#include "device/load.cuh"
#include "device/vector.cuh"
#include "ops/depthwise/overlap/overlap_parameters.h"

namespace chanwise::depthwise::overlap {

inline constexpr int halo = halo_of(TAPS, PAD, RUN);
inline constexpr int own_steps = 32 * RUN - 2 * halo;
inline constexpr int accesses = RUN / GRAIN;  // of a lane, to one tensor
inline constexpr int input_halves = GATED_INPUT ? 2 : 1;
static_assert(RUN % 4 == 0 && RUN % GRAIN == 0 && 32 * GRAIN % RUN == 0);

using Grain = Vector<Element, GRAIN>;
using Gate = Halves<float, INPUT_GATE_ACTIVATION, INPUT_GATE_HALF>;

/// What a warp works on.
struct Share {
  int lane = thread_index();
  int part = static_cast<int>(block_index());
  int channel;
  int first;
  int end;

  __device__ explicit Share(const Parameters& p)
      : channel(p.channels.take_from(part)),
        first(part * p.part_segments),
        end(lesser(first + p.part_segments, p.segments)) {}

  /// In a segment, the first step of one of the lane's accesses.
  [[nodiscard]] __device__ int step_of(int access) const { return (access * 32 + lane) * GRAIN; }
  [[nodiscard]] __device__ bool owns(int access) const {
    return static_cast<u32>(step_of(access) - halo) < u32{own_steps};
  }

  /// The lane's run, or for a lane in the halo the nearest that is not.
  [[nodiscard]] __device__ int run() const { return lesser(greater(lane, halo / RUN), 31 - halo / RUN); }
};

/// Where a step of a segment lies in the batch.
struct Place {
  int image;
  int step;

  /// It counts from one signal before the first, where the first halo lies.
  __device__ Place(const Parameters& p, int segment, int index)
      : image(p.pitch.value + segment * own_steps - halo + index), step(p.pitch.take_from(image)) {
    --image;
  }

  [[nodiscard]] __device__ bool is_in(const Parameters& p, const Signals& signals) const {
    return static_cast<u32>(image) < static_cast<u32>(p.images) && step < signals.steps;
  }
  /// Negative in a gap.
  [[nodiscard]] __device__ int offset_in(const Parameters& p, const Signals& signals) const {
    return is_in(p, signals) ? image * signals.image_stride + step : -1;
  }
};

/// A lane's grains of a segment, from `Count` tensors that lie alike. Those in a gap are zero.
template <int Count>
struct Fetched {
  Grain grains[accesses][Count];
  int offsets[accesses];

  /// `origins` are those of the channel. Beyond the warp's share, it loads nothing.
  __device__ __forceinline__ Fetched(const Parameters& p, const Signals& signals, const Share& share, int segment,
                                     const Element* const* origins) {
#pragma unroll
    for (int access = 0; access < accesses; ++access) {
      const int offset = opaque(Place(p, segment, share.step_of(access)).offset_in(p, signals));
      offsets[access] = segment < share.end ? offset : -1;
#pragma unroll
      for (int i = 0; i < Count; ++i) grains[access][i] = Grain::load(origins[i] + offsets[access], has(access));
    }
  }

  [[nodiscard]] __device__ bool has(int access) const { return offsets[access] >= 0; }
  [[nodiscard]] __device__ float at(int access, int index, int tensor = 0) const {
    return grains[access][lesser(tensor, Count - 1)].widened(index);
  }
};

using Inputs = Fetched<input_halves>;

/// What the convolution reads.
__device__ __forceinline__ float gated(const Inputs& inputs, int access, int index) {
  return GATED_INPUT ? Gate{inputs.at(access, index), inputs.at(access, index, 1)}.gated() : inputs.at(access, index);
}

/// A lane's run with `Before` and `After` more steps.
template <int Before, int After>
struct Window {
  static constexpr int first = -round_up(Before, 4);
  float steps[round_up(RUN + After, 4) - first];

  __device__ float operator[](int step) const { return steps[step - first]; }
};

/// A segment of floats in shared memory.
class Buffer {
 public:
  __device__ Buffer(const Share& share, int index) : share_(share), start_(index * buffer_bytes(RUN)) {}

  /// Sets each element of the lane's accesses to `value(access, index)`.
  template <class Value>
  __device__ __forceinline__ void put_grains(const Value& value) const {
#pragma unroll
    for (int i = 0; i < RUN; i += grain_width) {
      Floats<grain_width> floats;
#pragma unroll
      for (int j = 0; j < grain_width; ++j) floats.at[j] = value(i / GRAIN, i % GRAIN + j);
      store_shared(place_of_grain(i / GRAIN, i % GRAIN), floats);
    }
  }

  __device__ __forceinline__ void get_grain(int access, float (&values)[GRAIN]) const {
#pragma unroll
    for (int i = 0; i < GRAIN; ++i)
      values[i] = load_shared<Floats<grain_width>>(place_of_grain(access, i - i % grain_width)).at[i % grain_width];
  }

  __device__ __forceinline__ void put_run(const float (&values)[RUN]) const {
#pragma unroll
    for (int i = 0; i < RUN; i += 4) {
      store_shared(start_ + share_.lane * offset_of(RUN) + offset_of(i),
                   Floats<4>{values[i], values[i + 1], values[i + 2], values[i + 3]});
    }
  }

  template <int Before, int After>
  [[nodiscard]] __device__ __forceinline__ Window<Before, After> window() const {
    Window<Before, After> window;
#pragma unroll
    for (int step = window.first; step < RUN + After; step += 4) {
      const auto floats = load_shared<Floats<4>>(start_ + share_.run() * offset_of(RUN) + offset_of(step));
#pragma unroll
      for (int i = 0; i < 4; ++i) window.steps[step - window.first + i] = floats.at[i];
    }
    return window;
  }

 private:
  template <int Count>
  struct alignas(4 * Count) Floats {
    float at[Count];
  };
  static constexpr int grain_width = lesser(GRAIN, 4);

  static constexpr int offset_of(int step) { return (step + floor_div(step, RUN) * 4) * 4; }

  [[nodiscard]] __device__ int place_of_grain(int access, int index) const {
    return start_ + offset_of(share_.lane * GRAIN) + offset_of(access * 32 * GRAIN + index);
  }

  const Share& share_;
  int start_;
};

struct Filter {
  float taps[TAPS];

  __device__ __forceinline__ Filter(const FilterSums& where, const Element* weight, int channel) {
    const Element* first = weight + where.first_tap + channel * where.filter_stride;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) taps[tap] = widen(load_global(first + tap * where.tap_strides[2]));
  }

  /// Adds the filtered segment to a run. The input's gradient takes the filter `Mirrored`.
  template <bool Mirrored>
  __device__ __forceinline__ void add_to(float (&sums)[RUN], const Buffer& buffer) const {
    constexpr int before = Mirrored ? TAPS - 1 - PAD : PAD;
    const auto window = buffer.window<before, TAPS - 1 - before>();
#pragma unroll
    for (int step = 0; step < RUN + TAPS - 1; ++step) {
#pragma unroll
      for (int i = greater(step - TAPS + 1, 0); i <= lesser(step, RUN - 1); ++i)
        sums[i] += window[step - before] * taps[Mirrored ? TAPS - 1 - step + i : step - i];
    }
  }
};

/// The start of a channel.
template <class T>
__device__ __forceinline__ T* origin_of(T* tensor, const Signals& signals, int channel) {
  return opaque(tensor + channel * signals.channel_stride);
}

/// One of the numbers that a norm has for each channel.
__device__ inline float number_of(const Parameters& p, const float* table, int row, int channel) {
  return load_global(table + (row * p.stages.channels + channel));
}

}  // namespace chanwise::depthwise::overlap
