// The label maps of a region-restricted convolution, which a kernel has if it is MASKED.
#pragma once

#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise {

struct Regions {
  const Geometry& geometry;
  const Label* input;
  const Label* output;

  /// Whether an input counts for an output.
  template <class Index>
  __device__ bool operator()(const Position<Index>& source, const Position<Index>& at) const {
    return !MASKED || load_global(input + offset_of(geometry.input_labels, source)) ==
                          load_global(output + offset_of(geometry.output_labels, at));
  }
};

}  // namespace chanwise::depthwise
