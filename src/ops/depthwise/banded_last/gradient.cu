// The weight gradient. gradient.cuh has the formula, the tiles and the limits.
#include "ops/depthwise/banded_last/gradient.cuh"

namespace chanwise::depthwise::last {

extern "C" __global__ void __launch_bounds__(32 * warps, 1)
    banded_last_gradient(const __grid_constant__ Marches p, const Element* input, const Element* gradient,
                         Element* weight, Element* bias, float* partial) {
  follow_earlier_kernels();
  march_gradient(p.gradient, p.maps, block_index(), input, gradient, {weight, bias, partial});
}

}  // namespace chanwise::depthwise::last
