// Any pass from the definition, for any valid problem.
// Tiles:  thread = one result, the channels varying fastest.
// Limits: none.
#include "device/arithmetic.h"
#include "device/ptx.cuh"
#include "ops/dense_conv/geometry_parameters.h"

namespace chanwise::dense_conv {

using Sum = decltype(widen(Element{}));

/// Sums short runs first, so that a long sum stays accurate.
class Total {
 public:
  __device__ void add(Sum a, Sum b) {
    run_ += a * b;
    if (++terms_ % run_length == 0) total_ += run_, run_ = 0;
  }
  [[nodiscard]] __device__ Sum value() const { return static_cast<Sum>(total_ + run_); }

 private:
  static constexpr u32 run_length = 128;
  double total_ = 0;
  Sum run_ = 0;
  u32 terms_ = 0;
};

struct Pixel {
  i64 image, group, row, column;

  [[nodiscard]] __device__ i64 offset(const ImageStrides& strides, i64 channel) const {
    return image * strides.image + group * strides.group + channel * strides.channel + row * strides.spatial[0] +
           column * strides.spatial[1];
  }
};

__device__ inline i64 filter_offset(const Geometry& g, const Pixel& output, i64 i, i64 j) {
  const FilterStrides& strides = g.weight;
  return strides.first_tap + output.group * strides.group + output.row / g.tile_length(0) * strides.tile[0] +
         output.column / g.tile_length(1) * strides.tile[1] + i * strides.tap[0] + j * strides.tap[1];
}

/// Each gives -1 if there is none.
__device__ inline i64 input_at(const Axis& axis, i64 output, i64 tap) {
  const i64 input = output * axis.stride - axis.pad + tap * axis.dilation;
  return input >= 0 && input < axis.input ? input : -1;
}
__device__ inline i64 output_at(const Axis& axis, i64 input, i64 tap) {
  const i64 start = input + axis.pad - tap * axis.dilation;
  return start >= 0 && start % axis.stride == 0 && start / axis.stride < axis.output ? start / axis.stride : -1;
}

/// A result of the forward pass or of the input gradient. False if there are fewer than `number`.
__device__ inline bool filter(const Geometry& g, i64 number, const Element* source, const Weight* weight,
                              Element* results) {
  const i64 channel = take_from(number, GRAD_INPUT ? g.inputs : g.outputs);
  Pixel own{};
  own.group = take_from(number, g.groups);
  own.column = take_from(number, GRAD_INPUT ? g.axes[1].input : g.axes[1].output);
  own.row = take_from(number, GRAD_INPUT ? g.axes[0].input : g.axes[0].output);
  own.image = number;
  if (own.image >= g.images) return false;
  Total total;
  Pixel other = own;
  for (i64 i = 0; i < g.axes[0].taps; ++i) {
    other.row = GRAD_INPUT ? output_at(g.axes[0], own.row, i) : input_at(g.axes[0], own.row, i);
    for (i64 j = 0; other.row >= 0 && j < g.axes[1].taps; ++j) {
      other.column = GRAD_INPUT ? output_at(g.axes[1], own.column, j) : input_at(g.axes[1], own.column, j);
      if (other.column < 0) continue;
      const Weight* taps = weight + filter_offset(g, GRAD_INPUT ? other : own, i, j) +
                           channel * (GRAD_INPUT ? g.weight.input : g.weight.output);
      for (i64 summed = 0; summed < (GRAD_INPUT ? g.outputs : g.inputs); ++summed) {
        total.add(widen(load_global(source + other.offset(GRAD_INPUT ? g.output : g.input, summed))),
                  widen(load_global(taps + summed * (GRAD_INPUT ? g.weight.output : g.weight.input))));
      }
    }
  }
  store_global(results + own.offset(GRAD_INPUT ? g.input : g.output, channel), narrow<Element>(total.value()));
  return true;
}

/// The same for the weight gradient.
__device__ inline bool correlate(const Geometry& g, i64 number, const Element* input, Weight* weight,
                                 const Element* output, const Factor* scales, const Factor* biases) {
  const i64 o = take_from(number, g.outputs);
  const i64 c = take_from(number, g.inputs);
  const i64 j = take_from(number, g.axes[1].taps);
  const i64 i = take_from(number, g.axes[0].taps);
  Pixel corner{};
  corner.column = take_from(number, g.tiles[1]) * g.tile_length(1);
  corner.row = take_from(number, g.tiles[0]) * g.tile_length(0);
  corner.group = number;
  if (corner.group >= g.groups) return false;
  const Sum scale = TRANSFORMS ? widen(load_global(scales + c * g.scale_stride)) : 1;
  const Sum bias = TRANSFORMS ? widen(load_global(biases + c * g.bias_stride)) : 0;
  Total total;
  for (Pixel to = corner; to.image < g.images; ++to.image) {
    for (to.row = corner.row; to.row < corner.row + g.tile_length(0); ++to.row) {
      for (to.column = corner.column; to.column < corner.column + g.tile_length(1); ++to.column) {
        const Pixel from{to.image, to.group, input_at(g.axes[0], to.row, i), input_at(g.axes[1], to.column, j)};
        if (from.row < 0 || from.column < 0) continue;
        Sum value = widen(load_global(input + from.offset(g.input, c)));
        if (TRANSFORMS) value = widen(narrow<Element>(greater<Sum>(fma(value, scale, bias), 0)));
        total.add(value, widen(load_global(output + to.offset(g.output, o))));
      }
    }
  }
  Weight* const result = weight + filter_offset(g, corner, i, j) + c * g.weight.input + o * g.weight.output;
  const Sum previous = g.beta != 0 ? static_cast<Sum>(g.beta) * widen(load_global(result)) : 0;
  store_global(result, narrow<Weight>(static_cast<Sum>(g.alpha) * total.value() + previous));
  return true;
}

extern "C" __global__ void general_dense_conv(const __grid_constant__ Geometry g, Element* input, Weight* weight,
                                              Element* output, const Factor* scales, const Factor* biases) {
  i64 number = i64{block_index()} * thread_count() + thread_index();
  while (GRAD_WEIGHT ? correlate(g, number, input, weight, output, scales, biases)
                     : filter(g, number, GRAD_INPUT ? output : input, weight, GRAD_INPUT ? input : output)) {
    number += i64{block_count()} * thread_count();
  }
}

}  // namespace chanwise::dense_conv
