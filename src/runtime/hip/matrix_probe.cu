// Multiplies small matrices on AMD's matrix cores, through the functions that every kernel uses, and again in ordinary
// arithmetic. All values are small integers times a power of two, so the sums must be equal.
// Tiles:  one warp, each of whose threads tells whether both its twins found that they were.
#include "device/ptx.cuh"

namespace chanwise {

// A line has the whole depth of one of a's 16 rows or, after those, of b's 8 columns. Again after those come the
// transposes of their 8x8 matrices of 16-bit values.
constexpr int lines = 24, line_bytes = 32;
constexpr int transposes = lines * line_bytes;

template <class T>
class Probe {
 public:
  static constexpr int per_word = 4 / sizeof(T);
  static constexpr int depth = line_bytes / sizeof(T);
  using Sum = Choose<is_same<T, i8>, int, float>;

  template <bool Transpose>
  static __device__ bool agrees() {
    const int lane = thread_index();
    sync_warp();
    if (lane < lines) store_line(lane);
    sync_warp();
    const int start = Transpose ? transposes : 0;
    u32 a[4], b[4];
    load_matrices<Transpose>(a, start + lane % 16 * line_bytes + lane / 16 * 16);
    load_matrices<Transpose>(b, start + (16 + lane % 8) * line_bytes + lane / 8 % 2 * 16);
    Sum sums[4] = {};
    multiply_16<T>(sums, a, b[0], b[1]);
    multiply_8<T>(sums, a[0], a[1], b[2]);

    bool equal = true;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = lane / 4 + i / 2 * 8, column = 16 + lane % 4 * 2 + i % 2;
      float sum = 0;
#pragma unroll 1
      for (int at = 0; at < depth + depth / 2; ++at) sum += value(row, at % depth) * value(column, at % depth);
      equal = equal && static_cast<float>(sums[i]) == sum;
    }
    return equal;
  }

 private:
  // In float16 some rows are subnormal, which the matrix cores must not take for zeros.
  static __device__ float value(int line, int at) {
    const auto whole = static_cast<float>((line * line * 7 + at * at * 3 + line * at * 5 + at) % 61 - 30);
    return is_same<T, Float16> && line < 4 ? whole * 0x1p-24F : whole;
  }

  static __device__ void store_line(int line) {
#pragma unroll 1
    for (int place = 0; place < line_bytes / 2; ++place) {
      const int at = place * per_word / 2;
      const auto bits = static_cast<u16>(narrow_pair<T>(value(line, at), value(line, at + 1)));
      store_shared(line * line_bytes + 2 * place, bits);
      store_shared(transposes + (line / 8 * 8 + place % 8) * line_bytes + 2 * (place / 8 * 8 + line % 8), bits);
    }
  }
};

template <class T>
__device__ bool agrees() {
  const bool plain = Probe<T>::template agrees<false>(), transposed = Probe<T>::template agrees<true>();
  return plain && transposed;
}

struct NoParameters {};

extern "C" __global__ void __launch_bounds__(32) matrix_probe(NoParameters /*none*/, u32* verdicts) {
  u32 verdict = agrees<BFloat16>();
  verdict &= u32{agrees<i8>()};
  if constexpr (WITH_FLOAT16) verdict &= u32{agrees<Float16>()};
  store_global(verdicts + thread_index(), of_twin<0>(verdict) & of_twin<1>(verdict));
}

}  // namespace chanwise
