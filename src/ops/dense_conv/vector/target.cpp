// The table of one instruction set, under the rules in simd/simd.h.
//
// Registers: six rows by a few vectors of columns.
#include <cmath>

#include "ops/dense_conv/vector/kernels.h"
#include "ops/dense_conv/vector/layer_kernels.h"
#include "simd/simd.h"

namespace chanwise::dense_conv {
namespace {

using simd::lanes_of;
using simd::Sum;
using simd::Vector;
using simd::vector_bytes;

// What a lane holds: a number, or a word of several.
template <class T>
struct Numbers {
  using Lane = T;
  [[gnu::always_inline]] static void add(Vector<T>& sum, const Vector<T>& a, const Vector<T>& b) { sum += a * b; }
};

struct Shorts {
  using Lane = int;
  [[gnu::always_inline]] static void add(Vector<int>& sum, const Vector<int>& a, const Vector<int>& b) {
    using simd::bits_as;
#if defined(__AVX512F__)
    sum += bits_as<Vector<int>>(_mm512_madd_epi16(bits_as<__m512i>(a), bits_as<__m512i>(b)));
#elif defined(__AVX2__)
    sum += bits_as<Vector<int>>(_mm256_madd_epi16(bits_as<__m256i>(a), bits_as<__m256i>(b)));
#elif defined(__SSE2__)
    sum += bits_as<Vector<int>>(_mm_madd_epi16(bits_as<__m128i>(a), bits_as<__m128i>(b)));
#else
    sum += (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
#endif
  }
};

#ifdef __AVX512F__
// Not an intrinsic, which would let the compiler use VNNI anywhere in this file.
struct Bytes {
  using Lane = u32;  // as the sums wrap around on the way
  [[gnu::always_inline]] static void add(Vector<u32>& sum, const Vector<u32>& a, const Vector<u32>& b) {
    auto raw = simd::bits_as<__m512i>(sum);
    asm("vpdpbusd %2, %1, %0" : "+v"(raw) : "v"(simd::bits_as<__m512i>(a)), "v"(simd::bits_as<__m512i>(b)));
    sum = simd::bits_as<Vector<u32>>(raw);
  }
};
#endif

template <class T>
[[gnu::always_inline]] inline Vector<T> lanes_at(const std::byte* from) {
  return {reinterpret_cast<const T*>(from), simd::stdx::element_aligned};
}

template <class Kind, int Rows, int Wide>
void multiply_block(const Product& product, i64 first_row, i64 column) {
  using T = Kind::Lane;
  Vector<T> sums[Rows * Wide] = {};
  const std::byte* rows[Rows];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) rows[row] = product.a + product.a_rows[first_row + row];
  const std::byte* const columns = product.b + column * sizeof(T);
  for (i64 depth = 0; depth < product.depth; ++depth) {
    Vector<T> b[Wide];
#pragma GCC unroll 4
    for (int i = 0; i < Wide; ++i) b[i] = lanes_at<T>(columns + product.b_depths[depth] + i64{i} * vector_bytes);
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Wide; ++i) {
      Kind::add(sums[i], *reinterpret_cast<const T*>(rows[i / Wide] + product.a_depths[depth]), b[i % Wide]);
    }
  }
  std::byte* const results = product.results;
  const std::byte* const starts = product.starts;
  const i64* const result_rows = product.result_rows + first_row;
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Wide; ++i) {
    const i64 at = column * sizeof(T) + i % Wide * vector_bytes;
    std::byte* const row = results + result_rows[i / Wide];
    (lanes_at<T>((starts != nullptr ? starts : row) + at) + sums[i])
        .copy_to(reinterpret_cast<T*>(row + at), simd::stdx::element_aligned);
  }
}

template <class Kind, int Wide = simd::registers / 8>
void multiply(const Product& product, i64 column) {
  constexpr int width = Wide * lanes_of<typename Kind::Lane>;
  for (; column + width <= product.columns; column += width) {
    i64 row = 0;
    for (; row + 6 <= product.rows; row += 6) multiply_block<Kind, 6, Wide>(product, row, column);
    for (; row + 2 <= product.rows; row += 2) multiply_block<Kind, 2, Wide>(product, row, column);
    if (row < product.rows) multiply_block<Kind, 1, Wide>(product, row, column);
  }
  if constexpr (Wide > 1) multiply<Kind, Wide / 2>(product, column);
}

template <class Kind>
void multiply_all(const Product& product) {
  multiply<Kind>(product, 0);
}

// a * b + c. Where the two nearly cancel, a rounded product would be a large error.
template <class V>
V rounded_once(const V& a, const V& b, const V& c) {
#ifdef __FP_FAST_FMA
  return a * b + c;
#else
  return V([&](auto lane) { return std::fma(a[lane], b[lane], c[lane]); });
#endif
}

template <class Stored>
void rectify(std::byte* pixels, i64 count, i64 channels, const std::byte* scales, const std::byte* biases) {
  using T = Sum<Stored>;
  for (; count > 0; --count) {
    for (std::size_t at = 0; at < channels * sizeof(T); at += vector_bytes, pixels += vector_bytes) {
      Vector<T> values = rounded_once(simd::load<T>(pixels), simd::load<T>(scales + at), simd::load<T>(biases + at));
      where(values < 0, values) = 0;
      simd::store<Stored>(values, pixels);
      asm("" ::: "memory");  // The next two accesses see the same bytes as other types.
      values = simd::load<Stored>(pixels);
      asm("" ::: "memory");
      simd::store<T>(values, pixels);
    }
  }
}

template <class T>
void blend(std::byte* sums, double alpha, const std::byte* others, double beta, i64 count) {
  for (std::size_t at = 0; at < count * sizeof(T); at += vector_bytes) {
    simd::store<T>(static_cast<T>(alpha) * simd::load<T>(sums + at) + static_cast<T>(beta) * simd::load<T>(others + at),
                   sums + at);
  }
}

template <class Stored>
constexpr Kernels kernels_for{multiply_all<Numbers<Sum<Stored>>>, rectify<Stored>, blend<Sum<Stored>>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .rows = simd::CHANWISE_TARGET,
    .kernels = {kernels_for<Float16>, kernels_for<BFloat16>, kernels_for<float>, kernels_for<double>},
    .layers = {.to_floats = from_int8<float>,
               .to_shorts = from_int8<short>,
               .to_bytes = from_int8<i8>,
               .to_offset_bytes = from_int8<u8, 128>,
               .multiply_shorts = multiply_all<Shorts>,
#ifdef __AVX512F__
               .multiply_bytes = multiply_all<Bytes>,
#endif
               .filter = filter_row,
               .finish = finish_layer}};

}  // namespace chanwise::dense_conv
