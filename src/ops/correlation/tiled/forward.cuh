// output[n,p,q,i,j] = sum over c and the window of F(first[n,c,i,j], second[n,c,i+p,j+q]), for either kind of sums.
// Tiles:  block = a tile of pixels by a section of the patch. It takes the window's taps and the channels a chunk at a
//         time, and the next chunk's loads are in flight while it sums.
#pragma once

#include "ops/correlation/tiled/results.cuh"

namespace chanwise::correlation::tiled {

struct OutputTarget {
  const Formula& formula;
  Element* volume;  // the image's
  int image;
  int first[2];  // of the section's entries

  [[nodiscard]] __device__ int entry_row(u32 layer) const { return first[0] + layer / SECTION_COLUMNS; }
  [[nodiscard]] __device__ int entry_column(u32 layer) const { return first[1] + layer % SECTION_COLUMNS; }

  [[nodiscard]] __device__ bool has(u32 layer) const {
    const Reach* axes = formula.geometry.axes;
    return entry_row(layer) < static_cast<int>(axes[0].patch) && entry_column(layer) < static_cast<int>(axes[1].patch);
  }
  [[nodiscard]] __device__ Element* address(u32 layer, int row, int column) const {
    const VolumeStrides& strides = formula.side.volume;
    return volume + (entry_row(layer) * static_cast<int>(strides.entry[0]) +
                     entry_column(layer) * static_cast<int>(strides.entry[1]) +
                     row * static_cast<int>(strides.spatial[0]) + column * static_cast<int>(strides.spatial[1]));
  }
  [[nodiscard]] __device__ Sum exact(u32 layer, int row, int column) const {
    return formula.output(image, {entry_row(layer), entry_column(layer)}, {row, column});
  }
};

/// `Sums` can `add` what the tiles at a place hold, and `stage` its results.
template <class Sums>
__device__ __forceinline__ void correlate(const Parameters& p, const Element* first, const Element* second,
                                          Element* output) {
  const Side& side = p.sides.at[0];
  const Axis& down = p.sides.geometry.axes[0].window;
  const Axis& across = p.sides.geometry.axes[1].window;
  int block = static_cast<int>(block_index());
  const int first_entry_column = p.columns.sections.take_from(block) * SECTION_COLUMNS;
  const int first_entry_row = p.rows.sections.take_from(block) * SECTION_ROWS;
  const Stretch columns(p.columns, width, block);
  const Stretch rows(p.rows, ROWS, block);
  const int image = block;

  OwnTile own;
  OtherTile other;
  int chunk = 0;
  int row_tap = 0;
  int column_tap = 0;
  int place = 0;  // of the latest tiles
  const auto fetch = [&] {
    const auto start = [](const Axis& axis, int output, int tap) {
      return output * static_cast<int>(axis.stride) - static_cast<int>(axis.pad) +
             tap * static_cast<int>(axis.dilation);
    };
    const int row = start(down, rows.first, row_tap);
    const int column = start(across, columns.first, column_tap);
    own.fetch(p,
              {first + side.own.image.offset_of(image), side.own, row, column, p.rows.own_step, p.columns.own_step,
               chunk * CHANNELS},
              place);
    other.fetch(p, other_box(p, side, second, image, {row, column}, {first_entry_row, first_entry_column}, chunk),
                place);
  };
  const auto advance = [&] {
    if (++chunk < p.chunks.value || !WINDOWED) return chunk < p.chunks.value;
    chunk = 0;
    if (++column_tap < across.taps) return true;
    column_tap = 0;
    return ++row_tap < down.taps;
  };

  Sums sums;
  fetch();
#pragma unroll 1
  for (bool more = true; more;) {
    own.store();
    other.store();
    finish_fetching();
    constexpr int second_place = COPIES_TILES ? shape.other_bytes() + shape.own_bytes() : 0;
    const int present = place;
    place = COPIES_TILES ? second_place - place : 0;
    more = advance();
    if (more) fetch();
    sums.add(present);
    if (!COPIES_TILES || !more) sync_block();
  }
  sums.stage();
  sync_block();
  const Formula formula = formula_of(p.sides, 0, first, second, output);
  store_results(p, rows, columns,
                OutputTarget{formula,
                             output + side.volume.first_entry + side.volume.image.offset_of(image),
                             image,
                             {first_entry_row, first_entry_column}});
}

}  // namespace chanwise::correlation::tiled
