// All gradients of forward.cu from one reading of x and dy, which may pass back through a norm as it is loaded.
// Tiles:  those of forward.cu. A lane keeps its grains of x until their gradients arrive, for the gate.
// Limits: those of forward.cu.
#include "ops/depthwise/overlap/segment.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise::overlap {

using Changes = Fetched<NORM_GRADIENT ? 2 : 1>;  // dy, and the convolution's output

/// The taps and then the bias.
using Totals = float[TAPS + 1];

/// Steps in a gap are left out rather than taken as zeros, which would carry a NaN in x to taps that never meet it.
__device__ __forceinline__ void add_products(Totals& totals, const Parameters& p, const Share& share, int segment,
                                             const Buffer& inputs, const Buffer& gradients) {
  const Place place(p, segment, share.lane * RUN);
  const auto below = [&](int step) { return (1U << lesser(greater(step - place.step, 0), RUN)) - 1; };
  const u32 in_signal = place.is_in(p, p.output) ? below(p.output.steps) : 0;
  const u32 in_next = place.image + 1 < p.images ? ~below(p.pitch.value) : 0;
  const u32 counted = opaque(share.lane == share.run() ? in_signal | in_next : 0);
  const auto window = inputs.window<PAD, TAPS - 1 - PAD>();
  const auto own = gradients.window<0, 0>();
#pragma unroll
  for (int step = 0; step < RUN; ++step) {
    if ((counted >> step & 1) == 0) continue;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) totals[tap] += own[step] * window[step + tap - PAD];
    if (SUMS_BIAS) totals[TAPS] += own[step];
  }
}

/// Stores the lane's grains of the input's gradient.
__device__ __forceinline__ void store_gradients(const Share& share, const Buffer& results, const Inputs& inputs,
                                                Element* const* halves) {
#pragma unroll
  for (int access = 0; access < accesses; ++access) {
    if (!share.owns(access) || !inputs.has(access)) continue;
    float values[2][GRAIN];
    results.get_grain(access, values[0]);
#pragma unroll
    for (int i = 0; GATED_INPUT && i < GRAIN; ++i) {
      const Gate found = Gate{inputs.at(access, i), inputs.at(access, i, 1)}.gradients(values[0][i]);
      values[0][i] = found.of[0];
      values[1][i] = found.of[1];
    }
    // Unless its address is opaque, the compiler stores a grain word by word.
#pragma unroll
    for (int half = 0; half < input_halves; ++half)
      Grain::rounded(values[half]).store(opaque(halves[half] + inputs.offsets[access]));
  }
}

/// Adds up the lanes' totals in a fixed order, through shared memory, and stores them as its part.
__device__ __forceinline__ void store_totals(const Totals& totals, const Parameters& p, const Share& share,
                                             const Gradients& to) {
  constexpr int pitch = (TAPS + 1) | 1;  // odd, to spread over the banks
  static_assert(32 * pitch * 4 <= 3 * buffer_bytes(RUN));
  sync_warp();
#pragma unroll
  for (int i = 0; i <= TAPS; ++i) store_shared((share.lane * pitch + i) * 4, totals[i]);
  sync_warp();
  for (int result = share.lane; result < p.sums.results; result += 32) {
    float total = 0;
#pragma unroll 8
    for (int lane = 0; lane < 32; ++lane) total += load_shared<float>((lane * pitch + result) * 4);
    store_part(p.sums, to, share.part, share.channel, result, total);
  }
}

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    overlap_backward(const __grid_constant__ Parameters p, const Element* input, const Element* weight,
                     const Element* gradient, Element* grad_input, Element* grad_weight, Element* grad_bias,
                     float* partial, const Element* saved_output, const float* after, const float* correction) {
  follow_earlier_kernels();
  const Share share(p);
  const int second = share.channel + p.channels.value;
  const Element* const halves[] = {origin_of(input, p.input, share.channel), origin_of(input, p.input, second)};
  const Element* const outputs[] = {origin_of(gradient, p.output, share.channel),
                                    origin_of(saved_output, p.output, share.channel)};
  Element* const result_halves[] = {origin_of(grad_input, p.input, share.channel),
                                    origin_of(grad_input, p.input, second)};
  Inputs next(p, p.input, share, share.first, halves);
  Changes changes(p, p.output, share, share.first, outputs);
  const Filter filter(p.sums, weight, share.channel);
  NormGradientLoad<float, ACTIVATION_AFTER, CORRECTED> norm;
  if constexpr (NORM_GRADIENT)
    norm.norm = {number_of(p, after, scale_row, share.channel), number_of(p, after, shift_row, share.channel)};
  if constexpr (CORRECTED) {
    norm.slope = number_of(p, correction, slope_row, share.channel);
    norm.offset = number_of(p, correction, offset_row, share.channel);
  }

  const Buffer staged(share, 0), gradients(share, 1), results(share, 2);
  Totals totals = {};
#pragma unroll 1
  for (int segment = share.first; segment < share.end; ++segment) {
    const Inputs inputs = next;
    staged.put_grains([&](int access, int index) { return gated(inputs, access, index); });
    gradients.put_grains([&](int access, int index) {
      const float dy = changes.at(access, index);
      return NORM_GRADIENT ? norm(dy, changes.at(access, index, 1), changes.has(access)) : dy;
    });
    next = Inputs(p, p.input, share, segment + 1, halves);
    changes = Changes(p, p.output, share, segment + 1, outputs);
    sync_warp();
    add_products(totals, p, share, segment, staged, gradients);
    float sums[RUN] = {};
    filter.add_to<true>(sums, gradients);
    results.put_run(sums);
    sync_warp();
    store_gradients(share, results, inputs, result_halves);
  }
  store_totals(totals, p, share, {grad_weight, grad_bias, partial});
}

}  // namespace chanwise::depthwise::overlap
