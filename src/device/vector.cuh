// Neighbouring elements that move as one aligned access, between global memory and a thread's registers.
#pragma once

#include "device/arithmetic.h"
#include "device/ptx.cuh"

namespace chanwise {

/// Narrow elements stay packed in words until they are needed, as moving part of a word costs an instruction.
template <class T, int Count>
struct alignas(greater<int>(Count * sizeof(T), 4)) Vector {
  static constexpr int count = Count;
  static constexpr int bytes = Count * sizeof(T);
  static constexpr int per_word = greater<int>(4 / sizeof(T), 1);
  static constexpr int word_count = ceil_div(Count, per_word);

  Choose<(per_word > 1), u32, T> words[word_count];

  __device__ T operator[](int index) const {
    if constexpr (per_word > 1) {
      return T{
          static_cast<Choose<per_word == 2, u16, T>>(words[index / per_word] >> index % per_word * (32 / per_word))};
    } else {
      return words[index];
    }
  }

  [[nodiscard]] __device__ auto widened(int index) const {
    if constexpr (per_word > 1) {
      return widen_field<T>(words[index / per_word], index % per_word);
    } else {
      return widen(words[index]);
    }
  }

  __device__ static Vector load(const T* address) {
    if constexpr (bytes == 1) {
      return {{load_global(reinterpret_cast<const u8*>(address))}};
    } else if constexpr (bytes == 2) {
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
      if constexpr (per_word == 4) {
        const Sum* own = values + 4 * word;
        vector.words[word] = narrow_bytes(own[0], Count > 1 ? own[1] : 0, Count > 2 ? narrow_bytes(own[2], own[3]) : 0);
      } else if constexpr (per_word == 2) {
        vector.words[word] = narrow_pair<T>(values[2 * word], Count > 1 ? values[2 * word + 1] : 0);
      } else {
        vector.words[word] = narrow<T>(values[word]);
      }
    }
    return vector;
  }

  __device__ void store(T* address) const {
    if constexpr (bytes < 4) {
      using Bits = Choose<bytes == 1, u8, u16>;
      store_global(reinterpret_cast<Bits*>(address), static_cast<Bits>(words[0]));
    } else {
      store_global(reinterpret_cast<Vector*>(address), *this);
    }
  }
};

template <class T, int Rows, int Columns>
__device__ inline void transpose(const Vector<T, Columns> (&from)[Rows], Vector<T, Rows> (&to)[Columns]) {
  constexpr int per_word = Vector<T, Rows>::per_word;
  static_assert(per_word <= 2 && Rows % per_word == 0);
#pragma unroll
  for (int column = 0; column < Columns; ++column) {
#pragma unroll
    for (int row = 0; row < Rows; row += per_word) {
      auto word = from[row].words[column / per_word];
      if constexpr (per_word == 2) word = join_halves(word, from[row + 1].words[column / 2], column % 2);
      to[column].words[row / per_word] = word;
    }
  }
}

}  // namespace chanwise
