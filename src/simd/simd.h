// The vectors of the instruction set that this is compiled for, and their conversions from and to storage types.
//
// Only a target.cpp may include this. cmake/cpu.cmake compiles each of those once for each instruction set, which it
// names in CHANWISE_TARGET. A table of that name is the only symbol that leaves such a file. An inline function that
// other files use too must not be called there unless it is always inlined: the linker could keep that copy, whose
// instructions the CPU may lack.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

// GCC 12 warns of the variables that its own AVX-512 header leaves undefined on purpose.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <experimental/simd>
#pragma GCC diagnostic pop

#include "device/types.h"

namespace chanwise::simd {
namespace {

namespace stdx = std::experimental;

template <class T>
using Vector = stdx::native_simd<T>;
template <class T>
constexpr int lanes_of = Vector<T>::size();
constexpr int vector_bytes = sizeof(Vector<float>);

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int registers = 32;
#else
constexpr int registers = 16;
#endif

/// The compiler's own vector, for what the standard's cannot do: shuffle, and be an operand of `asm`.
template <class T>
using Raw [[gnu::vector_size(vector_bytes)]] = T;

/// The unsigned integers that hold the bits of a vector.
template <class T>
using Bits = Vector<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

template <class To, class From>
[[gnu::always_inline]] inline To bits_as(const From& from) {
  return __builtin_bit_cast(To, from);
}

/// The type in which elements of type `Stored` are summed.
template <class Stored>
using Sum = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

[[gnu::always_inline]] inline Bits<float> load_halves(const std::byte* from) {
  return {reinterpret_cast<const u16*>(from), stdx::element_aligned};
}
[[gnu::always_inline]] inline void store_halves(const Bits<float>& bits, std::byte* to) {
  bits.copy_to(reinterpret_cast<u16*>(to), stdx::element_aligned);
}

#if defined(__AVX512F__)
[[gnu::always_inline]] inline Vector<float> load_float16(const std::byte* from) {
  return bits_as<Vector<float>>(_mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))));
}
[[gnu::always_inline]] inline void store_float16(const Vector<float>& values, std::byte* to) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(bits_as<__m512>(values), _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__F16C__)
[[gnu::always_inline]] inline Vector<float> load_float16(const std::byte* from) {
  return bits_as<Vector<float>>(_mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}
[[gnu::always_inline]] inline void store_float16(const Vector<float>& values, std::byte* to) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(bits_as<__m256>(values), _MM_FROUND_TO_NEAREST_INT));
}
#else
// No step makes a subnormal float32, so these work where the caller has those flushed to zero.
[[gnu::always_inline]] inline Vector<float> load_float16(const std::byte* from) {
  const Bits<float> half = load_halves(from);
  const Bits<float> magnitude = half & 0x7fffU;
  Bits<float> bits = (magnitude << 13) + (112U << 23);
  where(magnitude >= 0x7c00U, bits) += 112U << 23;
  where(magnitude < 0x400U, bits) = bits_as<Bits<float>>(bits_as<Vector<float>>(bits + (1U << 23)) - 0x1p-14F);
  return bits_as<Vector<float>>(bits | (half ^ magnitude) << 16);
}
[[gnu::always_inline]] inline void store_float16(const Vector<float>& values, std::byte* to) {
  const auto bits = bits_as<Bits<float>>(values);
  const Bits<float> magnitude = bits & 0x7fffffffU;
  Bits<float> half = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
  // The last place of 0.5 is that of a subnormal float16, so adding it rounds.
  where(magnitude < 113U << 23, half) = bits_as<Bits<float>>(bits_as<Vector<float>>(magnitude) + 0.5F) & 0x7ffU;
  where(magnitude >= 143U << 23, half) = 0x7c00U;
  where(magnitude > 255U << 23, half) = 0x7fffU;
  store_halves(half | (bits ^ magnitude) >> 16, to);
}
#endif

template <class Stored>
[[gnu::always_inline]] inline Vector<Sum<Stored>> load(const std::byte* from) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    return load_float16(from);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return bits_as<Vector<float>>(load_halves(from) << 16);
  } else {
    return {reinterpret_cast<const Stored*>(from), stdx::element_aligned};
  }
}

/// Rounds to nearest, with ties to even.
template <class Stored>
[[gnu::always_inline]] inline void store(const Vector<Sum<Stored>>& values, std::byte* to) {
  if constexpr (std::is_same_v<Stored, Float16>) {
    store_float16(values, to);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    // A NaN whose fraction is all ones would carry into the sign.
    Vector<float> tame = values;
    where(values != values, tame) = __builtin_nanf("");  // NOLINT(misc-redundant-expression)
    const auto bits = bits_as<Bits<float>>(tame);
    store_halves((bits + 0x7fffU + (bits >> 16 & 1U)) >> 16, to);
  } else {
    values.copy_to(reinterpret_cast<Stored*>(to), stdx::element_aligned);
  }
}

/// The same two for an integer type and either type of sum. Values saturate, and a NaN becomes the least.
template <class Integer, class T>
[[gnu::always_inline]] inline Vector<T> load_integers(const std::byte* from) {
  return {reinterpret_cast<const Integer*>(from), stdx::element_aligned};
}
template <class Integer, class T>
[[gnu::always_inline]] inline void store_integers(const Vector<T>& values, std::byte* to) {
  constexpr T limit = 1LL << (8 * sizeof(Integer) - 1);
  constexpr T rounder = T{3} * (sizeof(T) == 8 ? 0x1p51 : 0x1p22);
#if defined(__AVX512F__)
  if constexpr (sizeof(Integer) == 1 && sizeof(T) == 4) {
    const __m512i words = _mm512_cvtps_epi32(_mm512_min_ps(_mm512_set1_ps(limit), bits_as<__m512>(values)));
    return _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(words));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(Integer) == 1 && sizeof(T) == 4) {  // GCC takes 30 instructions for what follows
    const __m256i words = _mm256_cvtps_epi32(_mm256_min_ps(_mm256_set1_ps(limit), bits_as<__m256>(values)));
    const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
    return _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(halves, halves));
  }
#endif
  auto raw = bits_as<Raw<T>>(values);
  raw = raw > -limit ? raw : -limit;
  raw = raw < limit - 1 ? raw : limit - 1;
  // The sum has the rounded integer in its last bits.
  bits_as<Bits<T>>(raw + rounder).copy_to(reinterpret_cast<std::make_unsigned_t<Integer>*>(to), stdx::element_aligned);
}

/// Hides where an address comes from. A compiler that knows keeps each multiple of a step, and vectors that the next
/// turn of a loop loads again, and so runs out of registers.
template <class Byte>
[[gnu::always_inline]] inline Byte* opaque(Byte* address) {
  asm("" : "+r"(address));
  return address;
}

/// Where the instruction exists it is spelled out. Left to itself, GCC moves sums about and spills some, and leaves a
/// product beside a branch unfused, so that a result's bits would depend on its place in a block.
template <class T>
[[gnu::always_inline]] inline void multiply_add(Vector<T>& sum, const Vector<T>& tap, const Vector<T>& value) {
#if defined(__FMA__) || defined(__aarch64__)
  auto raw = bits_as<Raw<T>>(sum);
  const auto left = bits_as<Raw<T>>(tap), right = bits_as<Raw<T>>(value);
#ifdef __FMA__
  if constexpr (sizeof(T) == 4) asm("vfmadd231ps %2, %1, %0" : "+v"(raw) : "v"(left), "v"(right));
  if constexpr (sizeof(T) == 8) asm("vfmadd231pd %2, %1, %0" : "+v"(raw) : "v"(left), "v"(right));
#else
  if constexpr (sizeof(T) == 4) asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(raw) : "w"(left), "w"(right));
  if constexpr (sizeof(T) == 8) asm("fmla %0.2d, %1.2d, %2.2d" : "+w"(raw) : "w"(left), "w"(right));
#endif
  sum = bits_as<Vector<T>>(raw);
#else
  sum += tap * value;
#endif
}

/// Stores the first `Count` sums, or adds them to what is there, one after the other because the step may be 0.
template <class T, int Count>
[[gnu::always_inline]] inline void write(const Vector<T>* sums, std::byte*& to, i64 step, bool add) {
  if (add) [[unlikely]] {
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i, to = opaque(to + step)) store<T>(sums[i] + load<T>(to), to);
  } else {
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i, to = opaque(to + step)) store<T>(sums[i], to);
  }
}

}  // namespace
}  // namespace chanwise::simd
