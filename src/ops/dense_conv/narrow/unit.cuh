// A thread's channels and pixel, and their loads.
//
// Constants: INPUTS, OUTPUTS  the channels of a block
//            IMAGES           that a thread takes at once, with the same taps
//            NEAR_UNITS       in a warp
//            *_GRAIN          how many channels are one access
#pragma once

#include "device/vector.cuh"
#include "ops/dense_conv/narrow/narrow_parameters.h"

namespace chanwise::dense_conv::few_channels {

inline constexpr int near_places = 32 / NEAR_UNITS;

__device__ inline int warp_number() {
  return static_cast<int>(block_index()) * (block_threads / 32) + thread_index() / 32;
}
__device__ inline int place_in_warp() { return thread_index() % 32 / NEAR_UNITS; }

struct Unit {
  bool exists;
  int first_input;
  int first_output;
  int group;

  /// Takes the set of units out of `warp`. One that does not exist repeats the last.
  __device__ Unit(const Division& division, int& warp) {
    group = division.unit_sets.take_from(warp) * NEAR_UNITS + thread_index() % NEAR_UNITS;
    exists = group < division.units;
    group = lesser(group, division.units - 1);
    first_output = division.output_blocks.take_from(group) * OUTPUTS;
    first_input = division.input_blocks.take_from(group) * INPUTS;
  }
};

struct Place {
  int at[2];
  int first_image;

  __device__ Place(const Division& division, int number) {
    at[1] = division.pixels[1].take_from(number);
    at[0] = division.pixels[0].take_from(number);
    first_image = number * IMAGES;
  }
};

__device__ inline i64 offset_of(const ImageStrides& strides, int image, int group, int channel, const int (&at)[2]) {
  return image * strides.image + group * strides.group + channel * strides.channel + at[0] * strides.spatial[0] +
         at[1] * strides.spatial[1];
}

/// Whether an output's tap meets the input, and if so where.
__device__ inline bool finds_input(const Axis& axis, int output, int tap, int& input) {
  input = output * static_cast<int>(axis.stride) - static_cast<int>(axis.pad) + tap;
  return input >= 0 && input < static_cast<int>(axis.input);
}

/// Zeros, unless they are `present`.
template <int Grain, int Count>
__device__ __forceinline__ void load_channels(float (&to)[Count], const Element* first, i64 stride,
                                              bool present = true) {
#pragma unroll
  for (int channel = 0; channel < Count; channel += Grain) {
    const auto vector = Vector<Element, Grain>::load(first + (Grain > 1 ? channel : channel * stride), present);
#pragma unroll
    for (int index = 0; index < Grain; ++index) to[channel + index] = vector.widened(index);
  }
}

}  // namespace chanwise::dense_conv::few_channels
