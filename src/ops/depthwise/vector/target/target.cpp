// The table of one instruction set, under the rules in simd/simd.h.
#include "ops/depthwise/vector/target/correlate.h"
#include "ops/depthwise/vector/target/regions.h"
#include "ops/depthwise/vector/target/window.h"
#include "ops/shared/vector/target/lane_kernels.h"

namespace chanwise::depthwise::vector {
namespace {

template <class T>
constexpr Kernels kernels_for{lane_kernels_for<T>,  largest_block<T>, correlate<T>,
                              correlate_regions<T>, slide<T, false>,  slide<T, true>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .set = InstructionSet::CHANWISE_TARGET, .float32 = kernels_for<float>, .float64 = kernels_for<double>};

}  // namespace chanwise::depthwise::vector
