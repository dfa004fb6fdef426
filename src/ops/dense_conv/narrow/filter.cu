// The forward pass or the input gradient of a local-share convolution whose groups have few channels.
// Tiles:  thread = a block of channels at one pixel of IMAGES images. Its neighbours read the same taps, and bring its
//         next pixels into the L1 cache.
// Limits: a result's terms are added one after another, so they must be few.
#include "ops/dense_conv/narrow/unit.cuh"

namespace chanwise::dense_conv::few_channels {

inline constexpr int result_channels = GRAD_INPUT ? INPUTS : OUTPUTS;
inline constexpr int source_channels = GRAD_INPUT ? OUTPUTS : INPUTS;
inline constexpr int result_grain = GRAD_INPUT ? INPUT_GRAIN : OUTPUT_GRAIN;
inline constexpr int source_grain = GRAD_INPUT ? OUTPUT_GRAIN : INPUT_GRAIN;

/// Whether a result meets the source at this tap, and if so where, and how far into the weight those taps lie.
__device__ inline bool meets(const Division& division, int axis, int own, int tap, int& source, i64& offset) {
  const Geometry& geometry = division.geometry;
  if constexpr (GRAD_INPUT) {
    source = own + static_cast<int>(geometry.axes[axis].pad) - tap;
    if (source < 0 || division.strides[axis].take_from(source) != 0 || source >= geometry.axes[axis].output)
      return false;
  } else if (!finds_input(geometry.axes[axis], own, tap, source)) {
    return false;
  }
  const int tile = division.tile_lengths[axis].quotient(GRAD_INPUT ? source : own);
  offset = tile * geometry.weight.tile[axis] + tap * geometry.weight.tap[axis];
  return true;
}

__device__ __forceinline__ void add_block(float (&sums)[IMAGES][result_channels], const Geometry& geometry,
                                          const Element* source, int images, const Element* weight) {
  const ImageStrides& strides = GRAD_INPUT ? geometry.output : geometry.input;
  float values[IMAGES][source_channels];
#pragma unroll
  for (int image = 0; image < IMAGES; ++image) {
    load_channels<source_grain>(values[image], source + image * strides.image, strides.channel, image < images);
  }
#pragma unroll
  for (int input = 0; input < INPUTS; ++input) {
    float taps[OUTPUTS];
    load_channels<WEIGHT_GRAIN>(taps, weight + input * geometry.weight.input, geometry.weight.output);
#pragma unroll
    for (int index = 0; index < IMAGES * OUTPUTS; ++index) {
      const int image = index / OUTPUTS, output = index % OUTPUTS;
      sums[image][GRAD_INPUT ? input : output] += values[image][GRAD_INPUT ? output : input] * taps[output];
    }
  }
}

extern "C" __global__ void __launch_bounds__(block_threads)
    narrow_filter(const __grid_constant__ Division division, const Element* source, const Element* weight,
                  Element* results) {
  follow_earlier_kernels();
  const Geometry& geometry = division.geometry;
  const ImageStrides& from = GRAD_INPUT ? geometry.output : geometry.input;
  const ImageStrides& to = GRAD_INPUT ? geometry.input : geometry.output;
  int warp = warp_number();
  const Unit unit(division, warp);
  const int number = warp * near_places + place_in_warp();
  if (!unit.exists || number >= division.places) return;
  const Place place(division, number);
  const int images = static_cast<int>(geometry.images) - place.first_image;
  const auto summed = static_cast<int>(GRAD_INPUT ? geometry.outputs : geometry.inputs);
  weight += geometry.weight.first_tap + unit.group * geometry.weight.group + unit.first_input * geometry.weight.input +
            unit.first_output * geometry.weight.output;

  float sums[IMAGES][result_channels] = {};
  int at[2];
  i64 offsets[2];
#pragma unroll 1
  for (int row = 0; row < geometry.axes[0].taps; ++row) {
    if (!meets(division, 0, place.at[0], row, at[0], offsets[0])) continue;
#pragma unroll 1
    for (int column = 0; column < geometry.axes[1].taps; ++column) {
      if (!meets(division, 1, place.at[1], column, at[1], offsets[1])) continue;
#pragma unroll 1
      for (int channel = 0; channel < summed; channel += source_channels) {
        add_block(
            sums, geometry, source + offset_of(from, place.first_image, unit.group, channel, at), images,
            weight + offsets[0] + offsets[1] + channel * (GRAD_INPUT ? geometry.weight.output : geometry.weight.input));
      }
    }
  }

  results += offset_of(to, place.first_image, unit.group, GRAD_INPUT ? unit.first_input : unit.first_output, place.at);
#pragma unroll
  for (int image = 0; image < IMAGES; ++image) {
#pragma unroll
    for (int channel = 0; channel < result_channels && image < images; channel += result_grain) {
      Vector<Element, result_grain>::rounded(sums[image] + channel)
          .store(results + image * to.image + channel * to.channel);
    }
  }
}

}  // namespace chanwise::dense_conv::few_channels
