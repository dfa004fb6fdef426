// The types that planners and kernels share. NVRTC has no standard library, so this file includes nothing.
#pragma once

namespace chanwise {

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

/// `Count` 16-bit values that move as one aligned access. They are held as words, as registers hold them.
template <int Count>
struct alignas(2 * Count) Packet {
  u32 words[Count / 2];

  [[nodiscard]] u16 get(int index) const { return words[index / 2] >> index % 2 * 16; }
  /// Sets the values at an even `index` and the next.
  void put_pair(int index, u32 bits) { words[index / 2] = bits; }
  /// The place must still be zero.
  void put(int index, u16 bits) { words[index / 2] |= u32{bits} << index % 2 * 16; }
};

template <>
struct Packet<1> {
  u16 only;

  [[nodiscard]] u16 get(int /*index*/) const { return only; }
  void put_pair(int /*index*/, u32 bits) { only = bits; }
  void put(int /*index*/, u16 bits) { only = bits; }
};

}  // namespace chanwise
