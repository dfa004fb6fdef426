// gradient[n,c,i,j] = sum over p,q of volume[n,p,q,i,j] * other[n,c,i+p,j+q], for either kind of sums and either side.
// For the absolute difference, the sign of own - other takes the place of other.
// Tiles:  block = a tile of pixels by a chunk of channels of one gradient. It takes the patch a section at a time.
#pragma once

#include "ops/correlation/tiled/results.cuh"
#include "ops/correlation/tiled/volume.cuh"

namespace chanwise::correlation::tiled {

struct GradientTarget {
  const Formula& formula;
  Element* gradient;  // the image's
  int image;
  int first_channel;

  [[nodiscard]] __device__ bool has(u32 layer) const {
    return first_channel + layer < static_cast<u32>(formula.geometry.channels);
  }
  [[nodiscard]] __device__ Element* address(u32 layer, int row, int column) const {
    const ImageStrides& strides = formula.side.gradient;
    return gradient + (static_cast<int>(first_channel + layer) * static_cast<int>(strides.channel) +
                       row * static_cast<int>(strides.spatial[0]) + column * static_cast<int>(strides.spatial[1]));
  }
  [[nodiscard]] __device__ Sum exact(u32 layer, int row, int column) const {
    return formula.gradient(image, first_channel + layer, {row, column});
  }
};

/// `Sums` is made from a function that reads the own image. It can `add` a section, and `stage` its results.
template <class Sums>
__device__ __forceinline__ void differentiate(const Parameters& p, const Element* first, const Element* second,
                                              const Element* volume, Element* first_gradient,
                                              Element* second_gradient) {
  // Blocks that read the same part of the volume run at about the same time, and so find it in the L2 cache.
  int block = static_cast<int>(block_index());
  const int index = p.sides.count > 1 ? take_from(block, 2) : 0;
  const int chunk = p.chunks.take_from(block);
  const Stretch columns(p.columns, width, block);
  const Stretch rows(p.rows, ROWS, block);
  const int image = block;
  const Formula formula = formula_of(p.sides, index, first, second, volume);
  const Side& side = formula.side;

  Sums sums([&](int channel, int pixel) {
    const Pixel at{rows.result(p.rows, pixel / width), columns.result(p.columns, pixel % width)};
    channel += chunk * CHANNELS;
    return channel < formula.geometry.channels ? formula.value(formula.own, side.own, image, channel, at) : 0;
  });
#pragma unroll 1
  for (int section = 0; section < p.rows.sections.value * p.columns.sections.value; ++section) {
    int section_row = section;
    const int section_column = p.columns.sections.take_from(section_row);
    const int entry[2] = {section_row * SECTION_ROWS, section_column * SECTION_COLUMNS};
    OtherTile other;
    other.fetch(p, other_box(p, side, formula.other.data, image, {rows.first, columns.first}, entry, chunk));
    const Skew skew = stage_volume(
        p, side, opaque(volume + side.volume.first_entry + side.volume.image.offset_of(image)), rows, columns, entry);
    other.store();
    finish_fetching();
    sums.add(skew);
    sync_block();
  }
  sums.stage();
  sync_block();
  Element* const gradient = side.is_second ? second_gradient : first_gradient;
  store_results(p, rows, columns,
                GradientTarget{formula, gradient + side.gradient.image.offset_of(image), image, chunk * CHANNELS});
}

}  // namespace chanwise::correlation::tiled
