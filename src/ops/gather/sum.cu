// input[i] = the sum of output[o, k] over all o and k that copy it, in a fixed order.
// Tiles:  thread = one unit of the input in each of PLANES planes. A unit is CHANNELS neighbouring elements.
// Limits: none.
#include "device/vector.cuh"
#include "ops/gather/thread_position.cuh"

namespace chanwise::gather {

template <class T>
struct Unit {
  T at[CHANNELS];
};

template <class T, bool Floating = FLOATING>
struct Total {
  using Loaded = Vector<T, CHANNELS>;
  decltype(widen(T{})) sums[CHANNELS] = {};

  static __device__ Loaded load(const T* address) { return Loaded::load(address); }
  __device__ __forceinline__ void add(const Loaded& unit) {
#pragma unroll
    for (int channel = 0; channel < CHANNELS; ++channel) sums[channel] += unit.widened(channel);
  }
  __device__ void store(Result* address) const {
    Vector<Choose<Floating, Result, T>, CHANNELS>::rounded(sums).store(address);
  }
};

/// Integers wrap around.
template <class T>
struct Total<T, false> {
  using Loaded = T;
  Choose<sizeof(T) == 8, u64, u32> sum = 0;

  static __device__ Loaded load(const T* address) { return load_global(address); }
  __device__ void add(Loaded unit) { sum += unit; }
  __device__ void store(T* address) const { store_global(address, static_cast<T>(sum)); }
};

/// Calls `visit` with the offset of each copy. The last dimension, whose copies lie closest together, varies fastest.
template <int Left, class Visit>
__device__ __forceinline__ void for_each_copy(const GatherArguments& p, const Index (&coordinates)[DIMENSIONS],
                                              const Visit& visit) {
  if constexpr (Left == 0) {
    visit(Index{0});
  } else if constexpr ((PLAIN >> (Left - 1) & 1) != 0) {
    const Index own = coordinates[Left - 1] * static_cast<Index>(p.dimensions[Left - 1].output_stride);
    for_each_copy<Left - 1>(p, coordinates, [&](Index offset) { visit(offset + own); });
  } else {
    using Places = Choose<(WINDOWED >> (Left - 1) & 1) != 0, WindowCopies<Index>, PaddingCopies<Index>>;
    const Places copies(p.dimensions[Left - 1], coordinates[Left - 1]);
    for_each_copy<Left - 1>(p, coordinates, [&](Index offset) {
#pragma unroll 1
      for (Index copy = 0; copy < copies.count(); ++copy) visit(offset + copies[copy]);
    });
  }
}

extern "C" __global__ void __launch_bounds__(gather_threads)
    gather_sums(const __grid_constant__ GatherArguments p, Unit<Result>* input, const Unit<Element>* output) {
  follow_earlier_kernels();
  const ThreadPosition position(p);
  if (!position.is_taken) return;
  Index coordinates[DIMENSIONS] = {};
  input += position.first_plane * p.planes.input_stride + locate(p, position.place, coordinates);
  output += position.first_plane * p.planes.output_stride;

  Total<Element> totals[PLANES];
  for_each_copy<DIMENSIONS>(p, coordinates, [&](Index offset) {
    const Unit<Element>* source = opaque(output + offset);
    Total<Element>::Loaded units[PLANES];
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) {
      units[plane] = Total<Element>::load(source->at);
      advance(source, p.planes.output_stride);
    }
#pragma unroll
    for (int plane = 0; plane < PLANES; ++plane) totals[plane].add(units[plane]);
  });
#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane) {
    totals[plane].store(input->at);
    advance(input, p.planes.input_stride);
  }
}

}  // namespace chanwise::gather
