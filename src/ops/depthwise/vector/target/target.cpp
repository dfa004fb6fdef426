// The table of one instruction set, under the rules in simd/simd.h.
#include "ops/depthwise/vector/target/correlate.h"
#include "ops/depthwise/vector/target/finish.h"
#include "ops/depthwise/vector/target/regions.h"
#include "ops/depthwise/vector/target/steps.h"
#include "ops/depthwise/vector/target/transfer.h"
#include "ops/depthwise/vector/target/window.h"

namespace chanwise::depthwise::vector {
namespace {

template <class T>
constexpr Kernels kernels_for{.dtype = sizeof(T) == 8 ? DType::float64 : DType::float32,
                              .lanes = lanes_of<T>,
                              .vector_bytes = vector_bytes,
                              .largest_block = largest_block<T>,
                              .correlate = correlate<T>,
                              .correlate_regions = correlate_regions<T>,
                              .slide = slide<T, false>,
                              .slide_gradient = slide<T, true>,
                              .filter_steps = filter_steps<T>,
                              .differentiate_steps = differentiate_steps<T>,
                              .pack = transfer<T, true>,
                              .unpack = transfer<T, false>,
                              .finish = finish<T>,
                              .total = total<T>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .set = InstructionSet::CHANWISE_TARGET, .float32 = kernels_for<float>, .float64 = kernels_for<double>};

}  // namespace chanwise::depthwise::vector
