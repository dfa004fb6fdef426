// The formula of banded/filter.cu, for small filters with the channels last. Rows stay in that layout in shared
// memory, so they are copied while others are multiplied. A lane reads its channels of two pixels, which make a word
// of a matrix for each channel. One product takes a piece's first 16 inputs through a row of the filter. With over 9
// taps, another takes the next 4 inputs of four rows.
//
// Tiles:  block = 32 or 16 channels of two strips, marching down a band of the sheet.
//         warp  = 4 or 2 channels, with their filters and the open rows in registers.
// Limits: 16-bit elements, up to 13 by 13 taps, and no stride, dilation, multiplier or bias of the output's shape.
#pragma once

#include "ops/depthwise/banded_last/march.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise::last {

using Sums = float[warp_channels][4];

// A lane's two columns of a piece, of the inputs and of the outputs. Neighbouring lanes have neighbouring ones.
__device__ inline int column_of(int lane, int second) { return lane % 4 + 4 * second; }

inline constexpr int far_products = REACH == 2 ? ceil_div(ROW_TAPS, 4) : 0;

// A warp's filters as the right factors of its products.
struct Taps {
  u32 near[warp_channels][ROW_TAPS][2];
  u32 far[warp_channels][greater(far_products, 1)][2];  // the rows from the last one up

  // Each lane loads one column of one channel's filter.
  __device__ void load(const Geometry& geometry, const Element* weight, int first_channel) {
    constexpr int columns = 32 / warp_channels;
    const Position<int> top{0, first_channel + lane_index() / columns, {0, 0, lane_index() % columns}};
    const bool present = top.channel < geometry.channels && top.spatial[2] < geometry.axes[2].taps;
    weight += geometry.first_tap + offset_of(geometry.weight, top);
    u32 own[ROW_TAPS];
#pragma unroll
    for (int row = 0; row < ROW_TAPS; ++row)
      own[row] = load_global_if<1>(present, weight + row * geometry.weight.spatial[1]).words[0];
    const int distance = column_of(lane_index(), 0) - column_of(lane_index() / 8, lane_index() / 4 % 2);
    const auto mask_of = [](int low, int high) {
      return (static_cast<u32>(low) < columns ? 0xffff : 0) | (static_cast<u32>(high) < columns ? 0xffff0000 : 0);
    };
    const auto fetch = [](u32 word, int channel, int tap) {
      return read_lane(word, channel * columns + (tap & (columns - 1)));
    };
#pragma unroll
    for (int row = 0; row < ROW_TAPS; ++row) {
      const u32 pair = join_halves(own[row], fetch(own[row], lane_index() / columns, lane_index() + 4), 0);
#pragma unroll
      for (int channel = 0; channel < warp_channels; ++channel) {
        const u32 word = fetch(pair, channel, distance);
        near[channel][row][0] = word & mask_of(distance, distance + 4);
        near[channel][row][1] = (columns == piece_columns ? word : fetch(pair, channel, distance + 8)) &
                                mask_of(distance + 8, distance + 12);
      }
    }
#pragma unroll
    for (int word = 0; word < 2 * far_products; ++word) {
      const int row = ROW_TAPS - 1 - 2 * word;
      const u32 pair = join_halves(row >= 0 ? own[greater(row, 0)] : 0, row >= 1 ? own[greater(row - 1, 0)] : 0, 0);
#pragma unroll
      for (int channel = 0; channel < warp_channels; ++channel)
        far[channel][word / 2][word % 2] = fetch(pair, channel, distance + 16) & mask_of(distance + 16, distance + 16);
    }
  }
};

// The far inputs of the latest four rows, as left factors: two rows in each word.
class FarInputs {
 public:
  /// By the lane's pixel in each of its two pieces.
  __device__ void advance(const Pixel (&latest)[2]) {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      Pixel(&rows)[4] = pixels_[piece];
#pragma unroll
      for (int age = 3; age > 0; --age) rows[age] = rows[age - 1];
      rows[0] = latest[piece];
#pragma unroll
      for (int i = 0; i < 2 * warp_channels; ++i) {
        const int channel = i / 2, age = i % 2 * 2;
        matrices[channel][age + piece] =
            pick_halves(rows[age].words[channel / 2], channel % 2, rows[age + 1].words[channel / 2], channel % 2, age);
      }
    }
  }

  u32 matrices[warp_channels][4];

 private:
  Pixel pixels_[2][4] = {};
};

// Puts a finished row in place of its residual. `places` are those in the lane's first piece.
__device__ inline void keep(const Sums& sums, const March& p, const Finisher (&finishers)[warp_channels], int stage,
                            const int (&places)[2]) {
#pragma unroll
  for (int cell = 0; cell < 4; ++cell) {
    const int place = stage + places[cell % 2] + output_offset(cell / 2 * 8);
    const Pixel residual =
        RESIDUAL ? load_shared_if<warp_channels>(is_used(p, lane_index() / 4 + cell / 2 * 8), place) : Pixel{};
    float results[warp_channels];
#pragma unroll
    for (int channel = 0; channel < warp_channels; ++channel) {
      results[channel] = finishers[channel](p.sums.geometry.scales, sums[channel][cell], 0,
                                            widen_field<Element>(residual.words[channel / 2], channel % 2));
    }
    Pixel pixel;
#pragma unroll
    for (int word = 0; word < warp_channels / 2; ++word)
      pixel.words[word] = narrow_pair<Element>(results[2 * word], results[2 * word + 1]);
    store_shared(place, pixel);
  }
}

// Whether a packet of results has a NaN. One in the middle of its window makes that right, which settles most of a
// tensor that is all NaN.
__device__ inline bool is_spoilt(const Geometry& geometry, const Element* input, const Element* output,
                                 const Span& span) {
  Position<int> middle = span.at;
  bool has_middle = span.columns > 0;
#pragma unroll
  for (int axis = 1; axis < 3; ++axis) {
    middle.spatial[axis] += static_cast<int>(geometry.axes[axis].taps) / 2 - static_cast<int>(geometry.axes[axis].pad);
    has_middle = has_middle && static_cast<u32>(middle.spatial[axis]) < geometry.axes[axis].input;
  }
  const auto results = load_global_if<packet_channels>(span.columns > 0, output + offset_of(geometry.output, span.at));
  const auto middles = load_global_if<packet_channels>(has_middle, input + offset_of(geometry.input, middle));
  u32 spoilt = 0;
#pragma unroll
  for (int word = 0; word < packet_channels / 2; ++word)
    spoilt |= nans<Element>(results.words[word]) & ~nans<Element>(middles.words[word]);
  return spoilt != 0;
}

// Makes again those results of a patch that are NaN.
__device__ inline void mend(const Geometry& geometry, const Element* input, const Element* weight, Element* output,
                            const Bias* bias, const Element* residual, Span span) {
  constexpr int height = warp_channels == 4 ? ROW_TAPS : lesser(ROW_TAPS, 4);
  auto& [at, columns] = span;
  if (columns <= 0) return;
  Element* results = output + offset_of(geometry.output, at);
  u32 spoilt = 0;
#pragma unroll
  for (int i = 0; i < patch_columns; ++i)
    spoilt |= u32{is_nan(element_if(i < columns, results + i * geometry.output.spatial[2]))} << i;
  weight += geometry.first_tap + at.channel * geometry.weight.channel;
  float sums[patch_columns] = {};
#pragma unroll 1
  for (int first = 0; first < ROW_TAPS; first += height) {
    const Window<height> window(geometry, input, at, first);
#pragma unroll
    for (int i = 0; i < height * most_column_taps; ++i) {
      const int row = i / most_column_taps, column = i % most_column_taps;
      const bool present = first + row < ROW_TAPS && column < geometry.axes[2].taps;
      // Each lane's taps lie in a line of their own, and few lanes need them.
      const float tap = element_if(present && spoilt != 0, weight + (first + row) * geometry.weight.spatial[1] +
                                                               column * geometry.weight.spatial[2]);
#pragma unroll
      for (int own = 0; own < patch_columns; ++own) {
        if (present) sums[own] += window.values[row][own + column] * tap;
      }
    }
  }
#pragma unroll
  for (int i = 0; i < patch_columns; ++i, ++at.spatial[2]) {
    if ((spoilt >> i & 1) == 0) continue;
    store_global(results + i * geometry.output.spatial[2],
                 narrow<Element>(finish_at(geometry, sums[i], bias, residual, nullptr, at)));
  }
}

// A warp looks through a row's pieces, with a packet in each lane, and then mends as many patches at a time as it has
// lanes for.
__device__ __noinline__ void repair_results(const March& p, u32 block, const Element* input, const Element* weight,
                                            Element* output, const Bias* bias, const Element* residual) {
  constexpr int pixel_packets = block_channels / packet_channels, columns = 32 / pixel_packets;
  constexpr int looks = 8, patches = 32 / block_channels;  // at a time
  const Geometry& geometry = p.sums.geometry;
  const WorkRange share(p, block);
  const auto span_at = [&](int place, int channel) {
    return share.span(p, place / piece_columns, place % piece_columns, channel);
  };
#pragma unroll 1
  for (int first = warp_index() * looks * columns; first < share.rows * pieces * piece_columns;
       first += warps * looks * columns) {
    u32 found = 0;
#pragma unroll
    for (int look = 0; look < looks; ++look) {
      const Span span = span_at(first + look * columns + lane_index() / pixel_packets,
                                lane_index() % pixel_packets * packet_channels);
      found |= u32{is_spoilt(geometry, input, output, span)} << look;
    }
#pragma unroll 1
    for (int half = 0; half < 2 * looks; ++half) {
      if (lanes_where(lane_index() / 16 == half % 2 && (found >> half / 2 & 1) != 0) == 0) continue;
      const int patch = half * patches + lane_index() / block_channels;
      mend(geometry, input, weight, output, bias, residual,
           span_at(first + patch * patch_columns, lane_index() % block_channels));
    }
  }
}

__device__ __forceinline__ void march_filter(const March& p, const TensorMap* maps, u32 block, const Element* input,
                                             const Element* weight, Element* output, const Bias* bias,
                                             const Element* residual) {
  const Geometry& geometry = p.sums.geometry;
  const WorkRange share(p, block);
  constexpr int early = ROW_TAPS - 1;  // steps that finish no row
  const int first_channel = share.first_channel + warp_index() * warp_channels;
  if (!p.has_bias) bias = nullptr;
  const Rows<input_map, const Element> inputs(p, maps, share, input, geometry.input);
  const Rows<residual_map, const Element> residuals(p, maps, share, residual, geometry.residual);
  const Rows<output_map, Element> outputs(p, maps, share, output, geometry.output);
  int sources[2][2], targets[2];
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const int piece = lane_index() / 4, column = column_of(lane_index(), second);
    sources[0][second] = opaque(place_of(input_offset(p, piece), column));
    sources[1][second] = opaque(place_of(input_offset(p, piece + 8), column));
    targets[second] = opaque(place_of(output_offset(piece), column));
  }

  Taps taps;
  Pixel fetched[4][2], far_fetched[2];
  FarInputs far;
  Finisher finishers[warp_channels];
  Sums sums[ROW_TAPS] = {};
  float probe = 0;
  march<RESIDUAL ? 2 : 1, true>(
      p, share.rows + early,
      [&](int step, int stage, int barrier) {
        inputs.load(step, stage, barrier);
        if constexpr (RESIDUAL) residuals.load(greater(step - early, 0), stage, barrier, step >= early);
      },
      [&] {
#pragma unroll
        for (int channel = 0; channel < warp_channels; ++channel)
          finishers[channel] = Finisher::of(geometry, first_channel < geometry.channels ? bias : nullptr, nullptr,
                                            first_channel + channel);
        taps.load(geometry, weight, first_channel);
      },
      [&](int stage) {
#pragma unroll
        for (int i = 0; i < 8; ++i)
          fetched[i / 2][i % 2] = load_shared<Pixel>(stage + i / 4 * piece_bytes + sources[i / 2 % 2][i % 2]);
#pragma unroll
        for (int i = 0; REACH == 2 && i < 2; ++i)
          far_fetched[i] = load_shared<Pixel>(stage + 2 * piece_bytes + sources[i][0]);
      },
      [&](int turn, int stage, const auto& fetch_next) {
        u32 matrices[warp_channels][4];
#pragma unroll
        for (int word = 0; word < 4; ++word) make_word(matrices, word, fetched[word]);
        if constexpr (REACH == 2) far.advance(far_fetched);
        fetch_next();
#pragma unroll
        for (int i = 0; i < 4 * warp_channels; ++i) sums[turn][i / 4][i % 4] = 0;
#pragma unroll
        for (int i = warp_channels * ROW_TAPS - 1; i >= 0; --i) {
          const int row = i / warp_channels, channel = i % warp_channels;
          auto& own = sums[(turn + ROW_TAPS - row) % ROW_TAPS][channel];
          multiply_words<Element>(own, matrices[channel], taps.near[channel][row]);
        }
#pragma unroll
        for (int i = 0; i < warp_channels * far_products; ++i) {
          const int product = i / warp_channels, channel = i % warp_channels;
          auto& own = sums[(turn + 1 + 4 * product) % ROW_TAPS][channel];
          multiply_words<Element>(own, far.matrices[channel], taps.far[channel][product]);
        }
        // An input that is not finite spoils all of a piece's row, so one sum of each is enough.
        const Sums& finished = sums[(turn + 1) % ROW_TAPS];
#pragma unroll
        for (const auto& channel : finished) probe += channel[0] * channel[2];
        keep(finished, p, finishers, stage, targets);
      },
      [&](int step, int stage) {
        if (step >= early) outputs.store(step - early, stage);
      });
  if (!sync_block_any(probe * 0 != 0)) return;
  if constexpr (has_boxes) finish_stores();
  sync_block();
  repair_results(p, block, input, weight, output, bias, residual);
}

}  // namespace chanwise::depthwise::last
