// The types that planners and kernels share. NVRTC has no standard library, so this file includes nothing.
#pragma once

namespace chanwise {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

template <bool First, class A, class B>
struct Chosen {
  using Type = A;
};
template <class A, class B>
struct Chosen<false, A, B> {
  using Type = B;
};
/// A if `First`, else B.
template <bool First, class A, class B>
using Choose = typename Chosen<First, A, B>::Type;

template <class A, class B>
inline constexpr bool is_same = false;
template <class A>
inline constexpr bool is_same<A, A> = true;

struct Float16 {
  u16 bits;
};

struct BFloat16 {
  u16 bits;
};

/// `Count` values of 16 or 8 bits that move as one aligned access. They are held as words, as registers hold them.
template <int Count, class Unit = u16>
struct alignas(Count * sizeof(Unit)) Packet {
  static constexpr int bytes = Count * sizeof(Unit);
  static constexpr int per_word = 4 / sizeof(Unit);
  using Word = Choose<bytes == 1, u8, Choose<bytes == 2, u16, u32>>;

  Word words[bytes / sizeof(Word)];

  [[nodiscard]] Unit get(int index) const { return words[index / per_word] >> index % per_word * (32 / per_word); }
  /// Sets the 16-bit values at an even `index` and the next.
  void put_pair(int index, u32 bits) { words[index / 2] = bits; }
  /// The place must still be zero.
  void put(int index, Unit bits) { words[index / per_word] |= u32{bits} << index % per_word * (32 / per_word); }
};

}  // namespace chanwise
