// output[o, k] = input[o * stride - pad + k * dilation] on every dimension, or the constant outside.
// Tiles:  thread = GRAIN units that lie side by side in the output, in each of PLANES planes. A unit is UNIT_BYTES that
//         move as one: an element, or some neighbouring channels. PLANE_GRAIN planes of the input are one access.
// Limits: none.
#include "ops/gather/thread_position.cuh"

namespace chanwise::gather {

/// Units as registers hold them.
template <int Count>
struct alignas(Count* UNIT_BYTES) Units {
  static constexpr int bytes = Count * UNIT_BYTES;
  static constexpr int word_count = ceil_div(bytes, 4);
  Choose<bytes == 1, u8, Choose<bytes == 2, u16, u32>> words[word_count];

  /// Unit `to` must still be zero.
  template <int Others>
  __device__ __forceinline__ void put(int to, const Units<Others>& others, int from) {
    constexpr u32 mask = ~0U >> greater(32 - 8 * UNIT_BYTES, 0);
#pragma unroll
    for (int word = 0; word < ceil_div(UNIT_BYTES, 4); ++word) {
      const u32 bits = others.words[from * UNIT_BYTES / 4 + word] >> from * UNIT_BYTES % 4 * 8 & mask;
      words[to * UNIT_BYTES / 4 + word] |= bits << to * UNIT_BYTES % 4 * 8;
    }
  }
};
using Unit = Units<1>;

/// An output in the padding reads the nearest input, whose cache line its neighbours want anyway, and then drops it.
__device__ __forceinline__ Index source_at(const GatherArguments& p, const Index (&coordinates)[DIMENSIONS],
                                           bool& inside) {
  Index offset = 0;
#pragma unroll
  for (int index = 0; index < DIMENSIONS; ++index) {
    const Dimension& dimension = p.dimensions[index];
    Index at = coordinates[index];
    if ((PLAIN >> index & 1) == 0) {
      const auto size = static_cast<Index>(dimension.axis.input);
      at = source_of(static_cast<Outside>(OUTSIDE), at - static_cast<Index>(dimension.axis.pad), size);
      inside = inside && (OUTSIDE != 0 || (at >= 0 && at < size));
      if (OUTSIDE == 0) at = greater<Index>(lesser<Index>(at, size - 1), 0);
      at += static_cast<Index>(dimension.first);
    }
    offset += at * static_cast<Index>(dimension.input_stride);
  }
  return offset;
}

extern "C" __global__ void __launch_bounds__(gather_threads)
    gather_copies(const __grid_constant__ GatherArguments p, const Unit* input, Unit* output) {
  follow_earlier_kernels();
  const ThreadPosition position(p);
  if (!position.is_taken) return;
  input += position.first_plane * p.planes.input_stride;
  output += position.first_plane * p.planes.output_stride;

  Units<PLANE_GRAIN> loaded[GRAIN][PLANES / PLANE_GRAIN] = {};
  Units<GRAIN> kept{};
#pragma unroll
  for (int unit = 0; unit < GRAIN; ++unit) {
    Index coordinates[DIMENSIONS] = {};
    const Index target = locate(p, position.place * GRAIN + unit, coordinates);
    if (unit == 0) output += target;
    if (!HAS_INPUT) continue;
    bool inside = true;
    const Unit* source = opaque(input + source_at(p, coordinates, inside));
    Unit mask;
#pragma unroll
    for (auto& word : mask.words) word = -int{inside};
    kept.put(unit, mask, 0);
#pragma unroll
    for (int plane = 0; plane < PLANES; plane += PLANE_GRAIN) {
      loaded[unit][plane / PLANE_GRAIN] = load_global(reinterpret_cast<const Units<PLANE_GRAIN>*>(source));
      advance(source, PLANE_GRAIN > 1 ? PLANE_GRAIN : p.planes.input_stride);
    }
  }

#pragma unroll
  for (int plane = 0; plane < PLANES; ++plane) {
    Units<GRAIN> units{};
#pragma unroll
    for (int unit = 0; unit < GRAIN; ++unit) units.put(unit, loaded[unit][plane / PLANE_GRAIN], plane % PLANE_GRAIN);
#pragma unroll
    for (int word = 0; word < units.word_count; ++word) {
      units.words[word] = (units.words[word] & kept.words[word]) | (p.fill[word] & ~kept.words[word]);
    }
    store_global(reinterpret_cast<Units<GRAIN>*>(output), units);
    advance(output, p.planes.output_stride);
  }
}

}  // namespace chanwise::gather
