// How elements become the 16-bit or 8-bit values that tensor cores take. A float is split in two bfloat16 parts whose
// sum is within 2^-17 of it, and a product of two floats is then three products of parts.
#pragma once

#include "device/ptx.cuh"

namespace chanwise {

template <class T>
struct Split {
  using Part = T;
  using Unit = Choose<sizeof(T) == 1, u8, u16>;  // holds a part or a field
  static constexpr int parts = 1;
  static constexpr int terms = 1;

  /// Gives the parts, or if `Exact` the fields. An infinite float gives NaN products, unless `KeepsInf`.
  template <bool Exact = false, int Count, bool KeepsInf = false>
  static __device__ void split(Packet<Count, Unit> elements, Packet<Count, Unit> (&to)[parts]) {
    to[0] = elements;
  }

  /// Results and addends wait in shared memory as `parts` fields each. These two pack a pair and unpack a packet.
  static __device__ void to_fields(float low, float high, Packet<2, Unit> (&fields)[parts]) {
    fields[0].words[0] = narrow_pair<T>(low, high);
  }
  template <int Count>
  static __device__ Packet<Count, Unit> from_fields(const Packet<Count, Unit> (&fields)[parts]) {
    return fields[0];
  }

  static __device__ float value_at(Packet<2, Unit> pair, int index) { return widen_field<T>(pair.words[0], index); }
};

template <>
struct Split<float> {
  using Part = BFloat16;
  using Unit = u16;
  static constexpr int parts = 2;  // the leading one, then the remainder
  static constexpr int terms = 3;

  /// An infinity leads with a one of its sign. So it is all in the remainder, which meets no other remainder.
  static __device__ float finite_lead(float value) {
    const u32 bits = bits_of_float(value);
    return bits << 1 == 0xff000000 ? float_of_bits(bits & 0xbf800000) : value;
  }

  template <bool Exact = false, int Count, bool KeepsInf = false>
  static __device__ void split(Packet<2 * Count> elements, Packet<Count> (&to)[parts]) {
#pragma unroll
    for (int i = 0; i < Count; i += 2) {
      const float low = float_of_bits(elements.words[i]);
      const float high = float_of_bits(elements.words[(i + 1) % Count]);
      Packet<2> pair[parts];
      if constexpr (Exact) {
        to_fields(low, high, pair);
      } else {
        const u32 leading =
            KeepsInf ? narrow_pair<Part>(finite_lead(low), finite_lead(high)) : narrow_pair<Part>(low, high);
        pair[0] = {leading};
        pair[1] = {narrow_pair<Part>(low - float_of_bits(leading << 16), high - float_of_bits(leading & 0xffff0000))};
      }
      to[0].put_pair(i, pair[0].words[0]);
      to[1].put_pair(i, pair[1].words[0]);
    }
  }

  /// The fields are the upper and the lower half of the bits, so nothing is rounded.
  static __device__ void to_fields(float low, float high, Packet<2> (&fields)[parts]) {
    fields[0] = {bits_of_float(low) >> 16 | (bits_of_float(high) & 0xffff0000)};
    fields[1] = {(bits_of_float(low) & 0xffff) | bits_of_float(high) << 16};
  }
  template <int Count>
  static __device__ Packet<2 * Count> from_fields(const Packet<Count> (&fields)[parts]) {
    Packet<2 * Count> elements;
#pragma unroll
    for (int i = 0; i < Count; ++i) elements.words[i] = u32{fields[0].get(i)} << 16 | fields[1].get(i);
    return elements;
  }

  static __device__ float value_at(Packet<4> pair, int index) { return float_of_bits(pair.words[index]); }
};

/// Only ever a result.
template <>
struct Split<int> : Split<float> {
  static __device__ void to_fields(int low, int high, Packet<2> (&fields)[parts]) {
    Split<float>::to_fields(float_of_bits(low), float_of_bits(high), fields);
  }
};

/// Which part of its left and right factor a term takes. The small terms come first, as tensor cores truncate each sum
/// at the size of what it is added to.
template <class T>
constexpr int left_part(int term) {
  return Split<T>::terms > 1 && term == 0 ? 1 : 0;
}
template <class T>
constexpr int right_part(int term) {
  return Split<T>::terms > 1 && term == 1 ? 1 : 0;
}

}  // namespace chanwise
