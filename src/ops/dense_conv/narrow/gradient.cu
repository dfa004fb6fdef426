// The weight gradient of a local-share convolution whose groups have few channels.
// Tiles:  warp = one part of the pixels of one tile, for one tap; thread = a block of INPUTS by OUTPUTS sums.
// Limits: the weight is dense.
#include "ops/dense_conv/narrow/unit.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::dense_conv::few_channels {

extern "C" __global__ void __launch_bounds__(block_threads)
    narrow_gradient(const __grid_constant__ Division division, const Element* input, Element* weight,
                    const Element* output, float* partial) {
  follow_earlier_kernels();
  const Geometry& geometry = division.geometry;
  int part = warp_number();
  if (part >= division.warps) return;
  const Unit unit(division, part);
  int taps[2], tiles[2];
  for (int axis = 1; axis >= 0; --axis) taps[axis] = take_from(part, geometry.axes[axis].taps);
  for (int axis = 1; axis >= 0; --axis) tiles[axis] = take_from(part, geometry.tiles[axis]);

  float sums[INPUTS * OUTPUTS] = {};
#pragma unroll 1
  for (int number = part * near_places + place_in_warp(); number < division.places;
       number += division.sums.parts * near_places) {
    Place place(division, number);
    int at[2];
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      place.at[axis] += tiles[axis] * division.pixels[axis].value;
      inside = finds_input(geometry.axes[axis], place.at[axis], taps[axis], at[axis]) && inside;
    }
    const Element* inputs = input + offset_of(geometry.input, place.first_image, unit.group, unit.first_input, at);
    const Element* changes =
        output + offset_of(geometry.output, place.first_image, unit.group, unit.first_output, place.at);
#pragma unroll
    for (int image = 0; image < IMAGES; ++image) {
      const bool present = inside && place.first_image + image < geometry.images;
      float x[INPUTS], dy[OUTPUTS];
      load_channels<INPUT_GRAIN>(x, inputs + image * geometry.input.image, geometry.input.channel, present);
      load_channels<OUTPUT_GRAIN>(dy, changes + image * geometry.output.image, geometry.output.channel, present);
#pragma unroll
      for (int index = 0; index < INPUTS * OUTPUTS; ++index) sums[index] += x[index / OUTPUTS] * dy[index % OUTPUTS];
    }
  }

  const FilterStrides& strides = geometry.weight;
  const i64 first = strides.first_tap + unit.group * strides.group + tiles[0] * strides.tile[0] +
                    tiles[1] * strides.tile[1] + unit.first_input * strides.input + taps[0] * strides.tap[0] +
                    taps[1] * strides.tap[1] + unit.first_output;
#pragma unroll 1
  for (int distance = 16; distance >= NEAR_UNITS; distance /= 2) {
#pragma unroll
    for (float& sum : sums) sum += exchange_lanes(sum, distance);
  }
  if (!unit.exists || place_in_warp() > 0) return;
#pragma unroll
  for (int index = 0; index < INPUTS * OUTPUTS; ++index) {
    const i64 offset = first + index / OUTPUTS * strides.input + index % OUTPUTS;
    if (division.sums.parts == 1) {
      store_global(weight + offset, narrow<Element>(sums[index]));
    } else {
      store_global(partial + part * division.sums.results + offset, sums[index]);
    }
  }
}

}  // namespace chanwise::dense_conv::few_channels
