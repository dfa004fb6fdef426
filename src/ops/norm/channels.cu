// The steps of steps.h that have one value for each channel.
// Tiles:  thread = one channel.
// Limits: none.
#include "device/ptx.cuh"
#include "ops/norm/definition.h"

namespace chanwise::norm {

using Sum = decltype(widen(Element{}));

extern "C" __global__ void norm_affine(const __grid_constant__ Channels channels, Sum* moments, Sum* scales,
                                       Sum* biases, const Sum* means, const Sum* variances, const Sum* gains,
                                       const Sum* shifts) {
  const i64 at = i64{block_index()} * thread_count() + thread_index();
  if (at >= channels.count) return;
  const auto inverse = static_cast<Sum>(1 / square_root(load_global(variances + at) + channels.epsilon));
  const auto affine =
      Affine<Sum>::of(load_global(means + at), inverse, load_global(gains + at), load_global(shifts + at));
  store_global(moments + at, affine.mean);
  store_global(moments + channels.count + at, affine.inverse);
  store_global(scales + at, affine.scale);
  store_global(biases + at, affine.bias);
}

extern "C" __global__ void norm_gradients(const __grid_constant__ Channels channels, const Sum* moments,
                                          const Sum* scales, Sum* of_scales, const Sum* of_biases, Sum* slopes,
                                          Sum* offsets) {
  const i64 at = i64{block_index()} * thread_count() + thread_index();
  if (at >= channels.count) return;
  const Affine<Sum> affine{load_global(moments + at), load_global(moments + channels.count + at),
                           load_global(scales + at), 0};
  const auto gradients = Gradients<Sum>::of(channels, affine, load_global(of_scales + at), load_global(of_biases + at));
  store_global(of_scales + at, gradients.gain);
  store_global(slopes + at, gradients.slope);
  store_global(offsets + at, gradients.offset);
}

}  // namespace chanwise::norm
