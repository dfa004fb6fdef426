// The table of one instruction set, under the rules in simd/simd.h.
//
// Registers: six rows by a few vectors of columns.
#include <cmath>

#include "ops/dense_conv/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::dense_conv {
namespace {

using simd::lanes_of;
using simd::Sum;
using simd::Vector;
using simd::vector_bytes;

template <class T, int Rows, int Wide>
void multiply_block(const Product& product, i64 first_row, i64 column) {
  Vector<T> sums[Rows * Wide] = {};
  const std::byte* rows[Rows];
#pragma GCC unroll 8
  for (int row = 0; row < Rows; ++row) rows[row] = product.a + product.a_rows[first_row + row];
  const std::byte* const columns = product.b + column * sizeof(T);
  for (i64 depth = 0; depth < product.depth; ++depth) {
    Vector<T> b[Wide];
#pragma GCC unroll 4
    for (int i = 0; i < Wide; ++i) b[i] = simd::load<T>(columns + product.b_depths[depth] + i64{i} * vector_bytes);
#pragma GCC unroll 32
    for (int i = 0; i < Rows * Wide; ++i) {
      sums[i] += *reinterpret_cast<const T*>(rows[i / Wide] + product.a_depths[depth]) * b[i % Wide];
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Wide; ++i) {
    std::byte* const to =
        product.results + product.result_rows[first_row + i / Wide] + (column + i % Wide * lanes_of<T>)*sizeof(T);
    simd::store<T>(simd::load<T>(to) + sums[i], to);
  }
}

template <class T, int Wide = simd::registers / 8>
void multiply(const Product& product, i64 column) {
  constexpr int width = Wide * lanes_of<T>;
  for (; column + width <= product.columns; column += width) {
    i64 row = 0;
    for (; row + 6 <= product.rows; row += 6) multiply_block<T, 6, Wide>(product, row, column);
    for (; row + 2 <= product.rows; row += 2) multiply_block<T, 2, Wide>(product, row, column);
    if (row < product.rows) multiply_block<T, 1, Wide>(product, row, column);
  }
  if constexpr (Wide > 1) multiply<T, Wide / 2>(product, column);
}

template <class T>
void multiply_all(const Product& product) {
  multiply<T>(product, 0);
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
constexpr Kernels kernels_for{multiply_all<Sum<Stored>>, rectify<Stored>, blend<Sum<Stored>>};

}  // namespace

constinit const Target CHANWISE_TARGET{
    .rows = simd::CHANWISE_TARGET,
    .kernels = {kernels_for<Float16>, kernels_for<BFloat16>, kernels_for<float>, kernels_for<double>}};

}  // namespace chanwise::dense_conv
