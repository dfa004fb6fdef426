// What both passes do with a tile of pixels. A team of ACROSS threads shares the channels of a run of pixels.
//
// Constants: Element, Output, Parameter  the operands' types
//            ACROSS, DOWN              the block's threads along the channels and the pixels: powers of two
//            RUNS                      how many a thread holds
//            WHOLE                     whether a team holds all the channels. Otherwise it takes them in rounds, and
//                                      each sweep over them loads them again, as a rule from the L2 cache.
//            RESIDENT_BLOCKS           how many a multiprocessor should hold
//            WEIGHT, BIAS              whether there is one
//            CROSSED                   whether the output's gradient has its channels innermost, unlike the input. A
//                                      thread's channels are then neighbours, which it loads as a vector for each
//                                      pixel.
#pragma once

#include "ops/layer_norm/layer_norm_parameters.h"
#include "ops/shared/matrix/matrix.cuh"

namespace chanwise::layer_norm {

using matrix::column_in_run;
using matrix::row_in_run;
using matrix::run_columns;
using matrix::run_rows;
using matrix::Sum;

inline constexpr int threads = ACROSS * DOWN;
inline constexpr int round_columns = RUNS * ACROSS * run_columns;
inline constexpr bool team_spans_warps = ACROSS > 1 && (ROW_MAJOR ? ACROSS : threads) > 32;

template <int Operand>
using ParameterRun = matrix::Run<Operand, Parameter, run_columns>;

/// A thread's pixels in a tile.
struct Pixels {
  const Parameters& parameters;
  matrix::Thread thread;
  matrix::Row row;

  __device__ Pixels(const Parameters& parameters, Index tile)
      : parameters(parameters),
        thread{ACROSS, DOWN},
        row(parameters.matrix.rows, (tile * DOWN + thread.y) * run_rows) {}

  /// The first channel of a run, in the round that starts at `first`.
  [[nodiscard]] __device__ Index channel(Index first, int run) const {
    return first + (CROSSED ? thread.x * RUNS + run : (run * ACROSS + thread.x) * run_columns);
  }
  [[nodiscard]] __device__ bool has(Index first, int run) const {
    return channel(first, run) < static_cast<Index>(parameters.matrix.columns.count);
  }
  /// With whole runs of channels, their stride is 1.
  template <int Operand>
  [[nodiscard]] __device__ Index channel_offset(Index first, int run) const {
    constexpr bool contiguous = run_columns > 1 && (SCATTERED >> Operand & 1) == 0;
    return channel(first, run) * (contiguous ? 1 : static_cast<Index>(parameters.matrix.columns.strides[Operand][0]));
  }

  template <class Visit>
  __device__ void for_rounds(const Visit& visit) const {
    if constexpr (WHOLE) {
      visit(Index{0});
    } else {
      for (Index first = 0; first < parameters.matrix.columns.count; first += round_columns) visit(first);
    }
  }

  template <int Operand, class T>
  __device__ void load(matrix::Run<Operand, T> (&runs)[RUNS], const T* data, Index first) const {
    data += row.offset(Operand);
#pragma unroll
    for (int run = 0; run < RUNS; ++run) {
      runs[run].load(parameters.matrix, data + channel_offset<Operand>(first, run), row.present && has(first, run));
    }
  }

  template <int Operand, bool Given>
  __device__ ParameterRun<Operand> parameter(const Parameter* data, Index first, int run) const {
    ParameterRun<Operand> values;
    values.load(parameters.matrix, data + channel_offset<Operand>(first, run), Given && has(first, run));
    return values;
  }

  template <int Operand, class T>
  __device__ void store(T* data, Index first, int run, const Sum (&values)[WIDTH]) const {
    data += row.offset(Operand);
    if (row.present && has(first, run)) {
      matrix::Run<Operand, T>::store(parameters.matrix, data + channel_offset<Operand>(first, run), values);
    }
  }

  /// Turns each thread's sums into the means over its team's channels. Every member gets the same bits.
  template <int Count>
  __device__ void average(Sum (&sums)[Count][run_rows]) const {
    constexpr int step = ROW_MAJOR ? 1 : DOWN;                    // from member to member
    constexpr int lanes = lesser(ACROSS, greater(32 / step, 1));  // of a team in one warp
    const auto each = [&](const auto& change) {
#pragma unroll
      for (int i = 0; i < Count * run_rows; ++i) change(sums[i / run_rows][i % run_rows], i * threads);
    };
    const auto add_lanes = [](Sum& sum, int /*place*/) {
#pragma unroll
      for (int apart = 1; apart < lanes; apart *= 2) sum += exchange_lanes(sum, apart * step);
    };
    each(add_lanes);
    if constexpr (team_spans_warps) {
      each([](Sum& sum, int place) { store_shared((place + thread_index()) * sizeof(Sum), sum); });
      sync_block();
      // Each lane takes some of the warps, at its own place in them.
      const int own = thread_index() + (thread.x % lanes - thread.x) * step;
      each([&](Sum& sum, int place) {
        sum = 0;
#pragma unroll
        for (int warp = 0; warp < ACROSS / lanes; warp += lanes) {
          const int member = (warp + thread.x % lanes) * lanes;
          if (member < ACROSS) sum += load_shared<Sum>((place + own + member * step) * sizeof(Sum));
        }
      });
      sync_block();
      each(add_lanes);
    }
    each([&](Sum& sum, int /*place*/) { sum *= static_cast<Sum>(parameters.share); });
  }
};

/// The moments are taken about a pivot, which is the mean but for its rounding error. The mean distance from the pivot
/// then corrects that error, so a large mean costs no accuracy.
struct Normalizer {
  Sum pivots[1][run_rows] = {};
  Sum scales[run_rows];
  Sum shifts[run_rows];

  /// The first sweep. If the team holds all channels, `x` has them already.
  __device__ Normalizer(const Pixels& pixels, matrix::Run<input_slot, Element> (&x)[RUNS], const Element* input) {
    pixels.for_rounds([&](Index first) {
      if constexpr (!WHOLE) pixels.load(x, input, first);
#pragma unroll
      for (int i = 0; i < RUNS * WIDTH; ++i) pivots[0][row_in_run(i % WIDTH)] += x[i / WIDTH][i % WIDTH];
    });
    pixels.average(pivots);
  }

  /// It is zero beyond the last channel.
  [[nodiscard]] __device__ Sum distance(Sum x, int i, bool present) const {
    return x - (present ? pivots[0][row_in_run(i)] : 0);
  }

  /// From the means of the distances and of their squares. Absent pixels normalize to zero, even if epsilon is.
  __device__ void finish(const Pixels& pixels, const Sum (&distances)[run_rows], const Sum (&squares)[run_rows]) {
#pragma unroll
    for (int row = 0; row < run_rows; ++row) {
      const Sum variance = greater<Sum>(squares[row] - distances[row] * distances[row], 0);
      scales[row] = pixels.row.present ? reciprocal_root(variance + static_cast<Sum>(pixels.parameters.epsilon)) : 0;
      shifts[row] = -distances[row] * scales[row];
    }
  }

  __device__ Sum operator()(Sum x, int i, bool present) const {
    return distance(x, i, present) * scales[row_in_run(i)] + shifts[row_in_run(i)];
  }
};

}  // namespace chanwise::layer_norm
