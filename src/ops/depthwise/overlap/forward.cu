// y[n,c,t] = bias[c] + sum over k of u[n,c,t + k - PAD] * w[c,k], where u is x or the gated product of its halves, and
// the sums or the result of a norm of y.
// Tiles:  warp = successive segments of one channel, as segment.cuh describes them. It loads one segment ahead.
// Limits: signals with contiguous steps, stride 1, dilation 1, and a filter that fits in registers.
#include "device/store.cuh"
#include "ops/depthwise/overlap/segment.cuh"

namespace chanwise::depthwise::overlap {

/// Stores the warp's part of the sums for a norm, as that operator takes them: by field, part and channel.
__device__ inline void store_moments(const Parameters& p, const Share& share, Moments<float> own, float* parts) {
#pragma unroll 1
  for (int distance = 16; distance > 0; distance /= 2) {
    own.merge({exchange_lanes(own.count, distance), exchange_lanes(own.mean, distance),
               exchange_lanes(own.squares, distance)});
  }
  if (share.lane != 0) return;
  float* to = parts + (share.part * p.stages.channels + share.channel);
  const int field = p.stages.parts * p.stages.channels;
  store_global(to, own.count);
  store_global(to + field, own.mean);
  store_global(to + 2 * field, own.squares);
}

extern "C" __global__ void __launch_bounds__(threads)
    overlap_forward(const __grid_constant__ Parameters p, const Element* input, const Element* weight, Element* output,
                    const Element* bias, const float* after, float* parts) {
  follow_earlier_kernels();
  const Share share(p);
  const Element* const halves[] = {origin_of(input, p.input, share.channel),
                                   origin_of(input, p.input, share.channel + p.channels.value)};
  Inputs inputs(p, p.input, share, share.first, halves);
  const Filter filter(p.sums, weight, share.channel);
  const float start = p.has_bias ? widen(load_global(bias + share.channel * p.sums.bias_stride)) : 0;
  Load<float, ACTIVATION_AFTER, NORMALIZES> norm;
  if constexpr (NORMALIZES)
    norm = {number_of(p, after, scale_row, share.channel), number_of(p, after, shift_row, share.channel)};
  output = origin_of(output, p.output, share.channel);

  const Buffer staged(share, 0), results(share, 1);
  ShiftedSums<float> shifted;
  int count = 0;
#pragma unroll 1
  for (int segment = share.first; segment < share.end; ++segment) {
    staged.put_grains([&](int access, int index) { return gated(inputs, access, index); });
    inputs = Inputs(p, p.input, share, segment + 1, halves);
    sync_warp();
    float sums[RUN];
    for (float& sum : sums) sum = start;
    filter.add_to<false>(sums, staged);
    results.put_run(sums);
    sync_warp();
#pragma unroll
    for (int access = 0; access < accesses; ++access) {
      const int offset = Place(p, segment, share.step_of(access)).offset_in(p, p.output);
      if (!share.owns(access) || offset < 0) continue;
      float values[GRAIN];
      results.get_grain(access, values);
      for (float& value : values) value = norm(value);
      const Grain rounded = Grain::rounded(values);
      rounded.store(output + offset);
      if (count == 0) shifted.pivot = rounded.widened(0);
      count += GRAIN;
#pragma unroll
      for (int i = 0; i < GRAIN; ++i) shifted.add(rounded.widened(i));
    }
  }
  if constexpr (SUMS) store_moments(p, share, shifted.moments(count), parts);
}

}  // namespace chanwise::depthwise::overlap
