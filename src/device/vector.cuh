// Neighbouring elements that move as one aligned access, between global memory and a thread's registers.
#pragma once

#include "device/arithmetic.h"
#include "device/ptx.cuh"

namespace chanwise {

/// 16-bit elements stay paired in words until they are needed, as moving half a word costs an instruction.
template <class T, int Count>
struct alignas(greater<int>(Count * sizeof(T), 4)) Vector {
  static constexpr int count = Count;
  static constexpr bool paired = sizeof(T) == 2;
  static constexpr int word_count = paired ? ceil_div(Count, 2) : Count;

  Choose<paired, u32, T> words[word_count];

  __device__ T operator[](int index) const {
    if constexpr (paired) {
      return T{static_cast<u16>(words[index / 2] >> index % 2 * 16)};
    } else {
      return words[index];
    }
  }

  [[nodiscard]] __device__ auto widened(int index) const {
    if constexpr (paired) {
      return widen_half<T>(words[index / 2], index % 2);
    } else {
      return widen(words[index]);
    }
  }

  __device__ static Vector load(const T* address) {
    if constexpr (paired && Count == 1) {
      return {{load_global_half(reinterpret_cast<const u16*>(address))}};
    } else {
      return load_global(reinterpret_cast<const Vector*>(address));
    }
  }

  /// Zeros, and no access, unless `present`.
  __device__ static Vector load(const T* address, bool present) {
    Vector vector{};
    if (present) vector = load(address);
    return vector;
  }

  template <class Sum>
  __device__ static Vector rounded(const Sum* values) {
    Vector vector;
#pragma unroll
    for (int word = 0; word < word_count; ++word) {
      if constexpr (paired) {
        vector.words[word] = narrow_pair<T>(values[2 * word], Count > 1 ? values[2 * word + 1] : 0);
      } else {
        vector.words[word] = narrow<T>(values[word]);
      }
    }
    return vector;
  }

  __device__ void store(T* address) const {
    if constexpr (paired && Count == 1) {
      store_global(reinterpret_cast<u16*>(address), static_cast<u16>(words[0]));
    } else {
      store_global(reinterpret_cast<Vector*>(address), *this);
    }
  }
};

}  // namespace chanwise
