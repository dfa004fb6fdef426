// Neighbouring elements that move as one access.
#pragma once

#include "device/ptx.cuh"

namespace chanwise::depthwise::streaming {

template <class T, bool Paired>
struct WordOf {
  using Type = T;
};
template <class T>
struct WordOf<T, true> {
  using Type = u32;
};

/// 16-bit elements stay paired in words, as registers hold them, until they are needed.
template <class T, int Count>
struct alignas(Count * sizeof(T)) Vector {
  static constexpr bool paired = sizeof(T) == 2 && Count > 1;
  static constexpr int word_count = paired ? Count / 2 : Count;
  using Word = typename WordOf<T, paired>::Type;

  Word words[word_count];

  __device__ T operator[](int index) const {
    if constexpr (paired) {
      return T{static_cast<u16>(words[index / 2] >> index % 2 * 16)};
    } else {
      return words[index];
    }
  }

  [[nodiscard]] __device__ float widened(int index) const {
    if constexpr (paired) {
      return widen_half<T>(words[index / 2], index % 2);
    } else {
      return widen(words[index]);
    }
  }

  /// Zeros, and no access, unless `present`.
  __device__ static Vector load(const T* address, bool present) {
    Vector vector{};
    if (present) vector = load_global(reinterpret_cast<const Vector*>(address));
    return vector;
  }

  __device__ static Vector rounded(const float (&values)[Count]) {
    Vector vector;
#pragma unroll
    for (int word = 0; word < word_count; ++word) {
      if constexpr (paired) {
        vector.words[word] = narrow_pair<T>(values[2 * word], values[2 * word + 1]);
      } else {
        vector.words[word] = narrow<T>(values[word]);
      }
    }
    return vector;
  }

  __device__ void store(T* address) const { store_global(reinterpret_cast<Vector*>(address), *this); }
};

}  // namespace chanwise::depthwise::streaming
