// The start of an operator's table for one instruction set, under the rules in simd/simd.h.
#pragma once

#include "ops/shared/vector/target/finish.h"
#include "ops/shared/vector/target/transfer.h"

namespace chanwise::packing {
namespace {

template <class T>
constexpr LaneKernels lane_kernels_for{.dtype = sizeof(T) == 8 ? DType::float64 : DType::float32,
                                       .lanes = lanes_of<T>,
                                       .vector_bytes = vector_bytes,
                                       .pack = transfer<T, true>,
                                       .unpack = transfer<T, false>,
                                       .finish = finish<T>,
                                       .total = total<T>};

}  // namespace
}  // namespace chanwise::packing
