// output[n,e,i,j] = sum over c of first[n,c,i,j] * second[n,c,i,j+shift+e], and its gradients: stereo's volumes.
// With few channels the volume's bytes are the cost, so it moves between registers and memory with no stage between.
// Tiles:  thread = 4 pixels by SECTION entries, or in the backward pass by CHANNELS channels. The forward pass has
//         the loads of CHANNELS channels in flight at once. The L1 cache serves the pixels that neighbours share.
// Limits: a patch of one row, no window, stride or padding, the product, and rows of whole aligned runs.
#include "device/vector.cuh"
#include "ops/correlation/definition.cuh"
#include "ops/correlation/streaming_parameters.h"

namespace chanwise::correlation::streaming {

using Run = Vector<Element, run>;

/// Up to `Count` neighbours from an aligned column on. Those outside the row are zero.
template <int Count>
class Segment {
 public:
  /// `own` points at the thread's own column, and the segment starts `shift` further on.
  __device__ __forceinline__ void load(const Element* own, int column, int shift, int width, int count = Count) {
#pragma unroll
    for (int i = 0; i < count; i += run)
      runs_[i / run] = Run::load(own + shift + i, static_cast<u32>(column + shift + i) < static_cast<u32>(width));
  }

  __device__ __forceinline__ Sum operator[](int index) const { return runs_[index / run].widened(index % run); }

 private:
  Run runs_[ceil_div(Count, run)];
};

struct Place {
  int side, part, image, row, column;
  int width, entries, channels;

  __device__ explicit Place(const Parameters& p)
      : width(p.runs.value * run),
        entries(static_cast<int>(p.sides.geometry.axes[1].patch)),
        channels(static_cast<int>(p.sides.geometry.channels)) {
    // Blocks that read the same pixels run at about the same time, and so find them in the L2 cache.
    image = static_cast<int>(block_index());
    side = p.sides.count > 1 ? take_from(image, 2) : 0;
    part = p.parts.take_from(image);
    row = p.blocks.take_from(image) * threads + static_cast<int>(thread_index());
    column = p.runs.take_from(row) * run;
  }

  template <class Strides>
  [[nodiscard]] __device__ i64 in(const Strides& strides) const {
    return strides.image.offset_of(image) + row * strides.spatial[0] + column;
  }
};

__device__ __forceinline__ void store(const Parameters& p, Sum (&sums)[run], Element* address) {
#pragma unroll
  for (Sum& sum : sums) {
    if (!MEAN) break;
    // Rounding to 16 bits hides the error of a product with the reciprocal.
    const Sum mean =
        sizeof(Element) == 2 ? sum * p.reciprocal : finite_quotient(sum, static_cast<Sum>(p.sides.geometry.divisor));
    if (sizeof(Element) == 2 || !is_nan(mean)) sum = mean;
  }
  Run::rounded(sums).store(address);
}

__device__ __forceinline__ void correlate(const Parameters& p, const Place& at, const Element* own,
                                          const Element* other, Element* volume) {
  const Side& side = p.sides.at[0];
  const int first_entry = at.part * SECTION;
  const int shift = static_cast<int>(side.first_shift[1]) + first_entry;
  own += at.in(side.own);
  other += at.in(side.other);
  Sum sums[SECTION][run] = {};
#pragma unroll 1
  for (int done = 0; done < at.channels; done += CHANNELS) {
    Run a[CHANNELS];
    Segment<FIRST_LEAD + SECTION + run - 1> b[CHANNELS];
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel, own += side.own.channel, other += side.other.channel) {
      a[channel] = Run::load(own);
      b[channel].load(other, at.column, shift - FIRST_LEAD, at.width);
    }
#pragma unroll
    for (int i = 0; i < CHANNELS * SECTION * run; ++i) {
      const int channel = i / run / SECTION, entry = i / run % SECTION, pixel = i % run;
      sums[entry][pixel] += a[channel].widened(pixel) * b[channel][FIRST_LEAD + entry + pixel];
    }
  }
  volume += side.volume.first_entry + at.in(side.volume) + first_entry * side.volume.entry[1];
#pragma unroll
  for (int entry = 0; entry < SECTION; ++entry, volume += side.volume.entry[1]) {
    if (RAGGED && first_entry + entry >= at.entries) return;
#pragma unroll
    for (int i = 0; i < run; ++i) {
      // Outside the image there is no product, even with a NaN.
      if (static_cast<u32>(at.column + shift + entry + i) >= static_cast<u32>(at.width)) sums[entry][i] = 0;
    }
    store(p, sums[entry], volume);
  }
}

template <bool Second, int Lead>
__device__ __forceinline__ void differentiate(const Parameters& p, const Place& at, const Element* other,
                                              const Element* volume, Element* gradient) {
  const Side& side = p.sides.at[at.side];
  const int first_channel = at.part * CHANNELS;
  other += at.in(side.other) + first_channel * side.other.channel;
  volume += side.volume.first_entry + at.in(side.volume);
  Sum sums[CHANNELS][run] = {};
#pragma unroll 1
  for (int first_entry = 0; first_entry < at.entries; first_entry += SECTION) {
    const int shift = static_cast<int>(side.first_shift[1]) + first_entry;
    const auto exists = [&](int entry) { return !RAGGED || first_entry + entry < at.entries; };
    Sum dy[SECTION][run];
#pragma unroll
    for (int entry = 0; entry < SECTION; ++entry, volume += side.volume.entry[1]) {
      // A pair counts at the first image's pixel.
      const int skew = Second ? (Lead + entry) % run : 0;
      Segment<2 * run> row;
      row.load(volume, at.column, Second ? shift + entry - skew : 0, exists(entry) ? at.width : 0, skew + run);
#pragma unroll
      for (int i = 0; i < run; ++i) {
        const bool meets = Second || static_cast<u32>(at.column + shift + entry + i) < static_cast<u32>(at.width);
        dy[entry][i] = meets ? row[skew + i] : 0;
      }
    }
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) {
      Segment<Lead + SECTION + run - 1> b;
      b.load(other + channel * side.other.channel, at.column, shift - Lead, at.width);
#pragma unroll
      for (int i = 0; i < SECTION * run; ++i) {
        if (exists(i / run)) sums[channel][i % run] += dy[i / run][i % run] * b[Lead + i / run + i % run];
      }
    }
  }
  gradient += at.in(side.gradient) + first_channel * side.gradient.channel;
#pragma unroll
  for (int channel = 0; channel < CHANNELS; ++channel, gradient += side.gradient.channel)
    store(p, sums[channel], gradient);
}

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    streaming_correlation(const __grid_constant__ Parameters p, const Element* first, const Element* second,
                          Element* volume, Element* first_gradient, Element* second_gradient) {
  const Place at(p);
  if (at.row >= p.sides.geometry.axes[0].window.input) return;
  if constexpr (!BACKWARD) {
    correlate(p, at, first, second, volume);
  } else if (p.sides.at[at.side].is_second) {
    differentiate<true, SECOND_LEAD>(p, at, first, volume, second_gradient);
  } else {
    differentiate<false, FIRST_LEAD>(p, at, second, volume, first_gradient);
  }
}

}  // namespace chanwise::correlation::streaming
