// A thread's run of steps, and its products with a filter. With w by lag, the latest tap first:
//
//   v[t] = bias + sum over j of w[j] * x[t - j]                    g[t] = dy[t] * activation'(v[t])
//   dx[t] = sum over j of w[j] * g[t + j]                          dw[j] = sum over t of g[t] * x[t - j]
//
// A chunk of lags meets two neighbouring runs. Only where sequences end are its products tested one by one: a tap that
// does not count is skipped, not multiplied by zero, so that a NaN stays in its sequence.
#pragma once

#include "ops/causal/tiled/tile.cuh"

namespace chanwise::causal::tiled {

inline constexpr u32 whole_run = (1U << run) - 1;

/// The bits below `count`, which may be any number.
__device__ inline u32 bits_below(int count) { return (1U << lesser(greater(count, 0), run)) - 1; }

/// For each output of a run, the lags of a chunk that count.
struct Masks {
  using Half = Vector<u16, run / 2>;
  Half halves[2] = {{{~0U, ~0U, ~0U, ~0U}}, {{~0U, ~0U, ~0U, ~0U}}};

  [[nodiscard]] __device__ u32& word(int step) { return halves[step / Half::count].words[step % Half::count / 2]; }
  [[nodiscard]] __device__ bool has(int step, int lag) const {
    return (halves[step / Half::count].words[step % Half::count / 2] & 1U << (step % 2 * run + lag)) != 0;
  }
  [[nodiscard]] __device__ bool has_all() const {
    u32 all = ~0U;
#pragma unroll
    for (int index = 0; index < Half::word_count; ++index) all &= halves[0].words[index] & halves[1].words[index];
    return all == ~0U;
  }
};

/// Run `number` of one line of a row.
struct Run {
  const Segment& segment;
  const Masks::Half* all_masks;
  int line;
  int offset;  // among the interleaved runs
  int number;

  /// The thread's own in a tile.
  __device__ static Run of(const Segment& segment, const Masks::Half* masks, int tile_number) {
    const int place = thread_index() / LINES;
    return {segment, masks, thread_index() % LINES, place % SPACING, tile_number * RUNS + place / SPACING};
  }

  [[nodiscard]] __device__ Run later(int runs) const { return {segment, all_masks, line, offset, number + runs}; }
  [[nodiscard]] __device__ int first_step() const { return number * run * SPACING + offset; }
  [[nodiscard]] __device__ int channel() const { return segment.first_channel + channel_of(line); }

  template <class From>
  __device__ void read(float* to) const {
    From::template read<run, SPACING>(to, line, first_step());
  }
  template <class To>
  __device__ void write(const float* from) const {
    To::template write<run, SPACING>(from, line, first_step());
  }

  [[nodiscard]] __device__ Masks masks(int chunk) const {
    if constexpr (!MASKED) return {};
    const March& march = segment.march;
    const i64 row = segment.image * march.shape.dilation + segment.phase + offset;
    const auto* first =
        reinterpret_cast<const u16*>(all_masks + ((row * chunks + chunk) * march.mask_runs + number) * 2);
    const bool present = static_cast<u32>(number) < static_cast<u32>(march.mask_runs);
    return {{Masks::Half::load(first, present), Masks::Half::load(first + run / 2, present)}};
  }

  /// A bit for each of its steps that is an output, rather than padding. It must not lie before the row.
  [[nodiscard]] __device__ u32 outputs() const {
    if constexpr (!MASKED) return bits_below(ceil_div(segment.steps - first_step(), SPACING));
    const Masks own = masks(0);
    if (own.has_all()) return whole_run;
    u32 bits = 0;
#pragma unroll
    for (int step = 0; step < run; ++step) bits |= u32{own.has(step, 0)} << step;
    return bits;
  }
};

__device__ inline void keep_only(u32 bits, float (&values)[run]) {
  if (bits == whole_run) return;
#pragma unroll
  for (int step = 0; step < run; ++step) values[step] = (bits >> step & 1) != 0 ? values[step] : 0;
}

/// Adds the products of a chunk's first `Lags` with the steps before a run, or if `Ahead` with those after it. The
/// window has two runs, and comes with the nearer one.
template <class From, bool Ahead, int Lags>
__device__ __forceinline__ void add_chunk(float (&sums)[run], float (&window)[2 * run], const Run& own, int chunk) {
  float* const farther = Ahead ? window + run : window;
  own.later(Ahead ? chunk + 1 : -chunk - 1).read<From>(farther);
  float taps[run];
  Taps::read<run>(taps, own.line, chunk * run);
  const Masks first = own.later(Ahead ? chunk : 0).masks(chunk);
  const Masks second = Ahead ? own.later(chunk + 1).masks(chunk) : Masks{};
  if (first.has_all() && second.has_all()) {
#pragma unroll
    for (int index = 0; index < Lags * run; ++index) {
      const int lag = index / run, step = index % run;
      sums[step] += taps[lag] * window[Ahead ? step + lag : run + step - lag];
    }
  } else {
#pragma unroll
    for (int index = 0; index < Lags * run; ++index) {
      const int lag = index % Lags, step = index / Lags, output = Ahead ? step + lag : step;
      multiply_add_if((output < run ? first : second).has(output % run, lag), sums[step], taps[lag],
                      window[Ahead ? step + lag : run + step - lag], sums[step]);
    }
  }
#pragma unroll
  for (int step = 0; step < run; ++step) window[Ahead ? step : run + step] = farther[step];
}

/// v from x and the bias, or if `Ahead` dx from g and 0.
template <class From, bool Ahead>
__device__ __forceinline__ void filter(float (&sums)[run], float start, const Run& own) {
#pragma unroll
  for (float& sum : sums) sum = start;
  float window[2 * run];
  own.read<From>(Ahead ? window : window + run);
  // Two turns leave the window's halves where they were, and so need no moves.
#pragma unroll 2
  for (int chunk = 0; chunk < TAPS / run; ++chunk) add_chunk<From, Ahead, run>(sums, window, own, chunk);
  if constexpr (TAPS % run > 0) add_chunk<From, Ahead, TAPS % run>(sums, window, own, TAPS / run);
}

/// The bias of the thread's channel.
__device__ inline float own_bias(const Convolution& shape, int group, const Weight* bias) {
  const int channel = group * LINES + channel_of(thread_index() % LINES);
  return channel < shape.channels ? bias_of(shape.filters, bias, channel) : 0;
}

}  // namespace chanwise::causal::tiled
