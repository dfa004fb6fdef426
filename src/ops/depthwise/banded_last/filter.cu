// The formula of banded/filter.cu, for small filters with the channels last. Rows stay in that layout in shared
// memory, so they are copied while others are multiplied. A lane reads four channels of two pixels, which make a word
// of a matrix for each channel. One product takes a piece's 16 inputs through a row of the filter.
//
// Tiles:  block = 32 channels of 16 pieces, marching down a band of the sheet.
//         warp  = 4 channels, with their filters and the open rows in registers.
// Limits: 16-bit elements, up to 7 by 8 taps, and no stride, dilation, multiplier or bias of the output's shape.
#include "ops/depthwise/banded_last/march.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise::last {

using Taps = u32[warp_channels][ROW_TAPS][2];
using Sums = float[warp_channels][4];

// Of two inputs that lie 8 apart, only one can be in an output's window.
__device__ inline void load_taps(Taps& taps, const Geometry& geometry, const Element* weight, int first_channel) {
  const int distance = lane_index() % 4 * 2 - lane_index() / 4;
  const u32 near = (distance >= 0 ? 0xffff : 0) | (distance + 1 >= 0 ? 0xffff0000 : 0);
  const int columns[2] = {distance & 7, (distance + 1) & 7};
#pragma unroll
  for (int i = 0; i < warp_channels * ROW_TAPS; ++i) {
    const int channel = i / ROW_TAPS, row = i % ROW_TAPS;
    u32 word = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Position<int> tap{0, first_channel + channel, {0, row, columns[half]}};
      const bool present = first_channel < geometry.channels && columns[half] < geometry.axes[2].taps;
      word |= u32{load_global_if<1>(present, weight + geometry.first_tap + offset_of(geometry.weight, tap)).words[0]}
              << 16 * half;
    }
    taps[channel][row][0] = word & near;
    taps[channel][row][1] = word & ~near;
  }
}

// Puts a finished row at `offset`, and clears its sums. Returns a number that is finite if they all were.
__device__ inline float keep(Sums& sums, const Scales& scales, const Finisher (&finishers)[warp_channels], int offset,
                             int residual_offset) {
  float probe = 0;
#pragma unroll
  for (int cell = 0; cell < 4; ++cell) {
    const int place = (lane_index() / 4 + cell / 2 * 8) * piece_bytes + pixel_offset(lane_index() % 4 * 2) +
                      pixel_offset(cell % 2) + warp_index() * int{sizeof(Pixel)};
    const Pixel residual = RESIDUAL ? load_shared<Pixel>(residual_offset + place) : Pixel{};
    float results[warp_channels];
#pragma unroll
    for (int channel = 0; channel < warp_channels; ++channel) {
      // An input that is not finite spoils all of a piece's row, so one sum in two is enough.
      if (cell % 2 == 0) probe += sums[channel][cell];
      results[channel] = finishers[channel](scales, sums[channel][cell], 0,
                                            widen_field<Element>(residual.words[channel / 2], channel % 2));
      sums[channel][cell] = 0;
    }
    store_shared(offset + place,
                 Pixel{{narrow_pair<Element>(results[0], results[1]), narrow_pair<Element>(results[2], results[3])}});
  }
  return probe;
}

// Makes again the results that are NaN.
__device__ __noinline__ void repair(const March& p, const Element* input, const Element* weight, Element* output,
                                    const Bias* bias, const Element* residual) {
  const Geometry& geometry = p.sums.geometry;
  const WorkRange share(p);
  const int channel = share.first_channel + lane_index(), tap_columns = static_cast<int>(geometry.axes[2].taps);
  float taps[ROW_TAPS][piece_columns];
#pragma unroll
  for (int i = 0; i < ROW_TAPS * piece_columns; ++i) {
    const int row = i / piece_columns, column = i % piece_columns;
    const Element* tap =
        weight + geometry.first_tap + offset_of(geometry.weight, Position<int>{0, channel, {0, row, column}});
    taps[row][column] = element_if(channel < geometry.channels && column < tap_columns, tap);
  }
  share.for_patches(p, [&](Position<int> at, int columns) {
    Element* results = output + offset_of(geometry.output, at);
    // A NaN in the middle of its window makes a result right. That settles most of a tensor that is all NaN.
    Position<int> middle = at;
    middle.spatial[1] += ROW_TAPS / 2 - static_cast<int>(geometry.axes[1].pad);
    middle.spatial[2] += tap_columns / 2 - static_cast<int>(geometry.axes[2].pad);
    const Element* middles = input + offset_of(geometry.input, middle);
    u32 spoilt = 0;
#pragma unroll
    for (int i = 0; i < patch_columns; ++i) {
      const bool has_middle = static_cast<u32>(middle.spatial[1]) < geometry.axes[1].input &&
                              static_cast<u32>(middle.spatial[2] + i) < geometry.axes[2].input;
      const float result = element_if(i < columns, results + i * geometry.output.spatial[2]);
      const float source = element_if(has_middle, middles + i * geometry.input.spatial[2]);
      spoilt |= u32{is_nan(result) && !is_nan(source)} << i;
    }
    if (spoilt == 0) return true;
    const Window window(geometry, input, at);
    float sums[patch_columns] = {};
#pragma unroll
    for (int column = 0; column < piece_columns; ++column) {
      if (column >= tap_columns) break;
#pragma unroll
      for (int i = 0; i < ROW_TAPS * patch_columns; ++i) {
        const int row = i / patch_columns, own = i % patch_columns;
        sums[own] += window.values[row][own + column] * taps[row][column];
      }
    }
#pragma unroll
    for (int i = 0; i < patch_columns; ++i, ++at.spatial[2]) {
      if ((spoilt >> i & 1) == 0) continue;
      store_global(results + i * geometry.output.spatial[2],
                   narrow<Element>(finish_at(geometry, sums[i], bias, residual, nullptr, at)));
    }
    return true;
  });
}

extern "C" __global__ void __launch_bounds__(32 * warps, 1)
    banded_last_filter(const __grid_constant__ March p, const Element* input, const Element* weight, Element* output,
                       const Bias* bias, const Element* residual) {
  const Geometry& geometry = p.sums.geometry;
  const WorkRange share(p);
  const int steps = share.rows + ROW_TAPS - 1;
  const int first_channel = share.first_channel + warp_index() * warp_channels;
  if (!p.has_bias) bias = nullptr;
  Rows<true, const Element> inputs(p, share, input, geometry.input);
  Rows<false, const Element> residuals(p, share, residual, geometry.residual);
  Rows<false, Element> outputs(p, share, output, geometry.output);
  const int column = pixel_offset(lane_index() % 4 * 2);
  const int own_pieces[2] = {share.input_offset(p, lane_index() / 4) + column,
                             share.input_offset(p, lane_index() / 4 + 8) + column};
  const int input_row_bytes = p.input_row_pieces * piece_bytes;
  const auto results_of = [](int step) { return step % 2 * output_row_bytes; };

  Taps taps;
  Finisher finishers[warp_channels];
  Sums sums[ROW_TAPS] = {};
  float probe = 0;
  march(
      steps, Stages(2 * output_row_bytes, input_row_bytes + (RESIDUAL ? output_row_bytes : 0)),
      [&](int step, int offset) {
        inputs.load(offset, step < steps);
        if (RESIDUAL && step >= ROW_TAPS - 1) residuals.load(offset + input_row_bytes, step < steps);
      },
      [&] {
        load_taps(taps, geometry, weight, first_channel);
#pragma unroll
        for (int channel = 0; channel < warp_channels; ++channel)
          finishers[channel] = Finisher::of(geometry, first_channel < geometry.channels ? bias : nullptr, nullptr,
                                            first_channel + channel);
      },
      [&](int turn, int step, int offset) {
        u32 matrices[warp_channels][4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int place = offset + own_pieces[word % 2] + word / 2 * piece_bytes;
          load_word(matrices, word, place, place + pixel_offset(1));
        }
        if (step >= ROW_TAPS) outputs.store(results_of(step - 1));
#pragma unroll
        for (int i = warp_channels * ROW_TAPS - 1; i >= 0; --i) {
          const int row = i / warp_channels, channel = i % warp_channels;
          multiply_16<Element>(sums[(turn + ROW_TAPS - row) % ROW_TAPS][channel], matrices[channel],
                               taps[channel][row][0], taps[channel][row][1]);
        }
        probe +=
            keep(sums[(turn + 1) % ROW_TAPS], geometry.scales, finishers, results_of(step), offset + input_row_bytes);
      });
  sync_block();
  outputs.store(results_of(steps - 1));
  if (sync_block_any(probe * 0 != 0)) repair(p, input, weight, output, bias, residual);
}

}  // namespace chanwise::depthwise::last
