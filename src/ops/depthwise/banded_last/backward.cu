// Both gradients. No block has the registers for both, so two march side by side over the same rows of the output's
// gradient, and the later one finds them in the L2 cache.
//
// Tiles:  even blocks as in filter.cuh, and odd ones as in gradient.cuh.
// Limits: those of gradient.cuh, and an output of the input's sizes.
#include "ops/depthwise/banded_last/filter.cuh"
#include "ops/depthwise/banded_last/gradient.cuh"

namespace chanwise::depthwise::last {

extern "C" __global__ void __launch_bounds__(32 * warps, 1)
    banded_last_backward(const __grid_constant__ Marches p, const Element* input, const Element* weight,
                         const Element* gradient, Element* input_gradient, Element* weight_gradient,
                         Element* bias_gradient, float* partial) {
  follow_earlier_kernels();
  if (block_index() % 2 == 0) {
    march_filter(p.filter, p.maps, block_index() / 2, gradient, weight, input_gradient, nullptr, nullptr);
  } else {
    march_gradient(p.gradient, p.maps + 2, block_index() / 2, input, gradient,
                   {weight_gradient, bias_gradient, partial});
  }
}

}  // namespace chanwise::depthwise::last
