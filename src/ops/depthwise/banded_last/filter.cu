// The forward pass or the input gradient. filter.cuh has the formula, the tiles and the limits.
#include "ops/depthwise/banded_last/filter.cuh"

namespace chanwise::depthwise::last {

extern "C" __global__ void __launch_bounds__(32 * warps, 1)
    banded_last_filter(const __grid_constant__ Marches p, const Element* input, const Element* weight, Element* output,
                       const Bias* bias, const Element* residual) {
  follow_earlier_kernels();
  march_filter(p.filter, p.maps, block_index(), input, weight, output, bias, residual);
}

}  // namespace chanwise::depthwise::last
