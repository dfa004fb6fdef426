// The table of one instruction set, under the rules in simd/simd.h.
//
// Registers: a few vectors of columns, by a few entries of the volume or a few channels of a gradient.
#include "ops/correlation/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::correlation {
namespace {

using simd::lanes_of;
using simd::registers;
using simd::Vector;

// Two vectors share the work of finding an address.
constexpr int wide = 2;

template <class T>
[[gnu::always_inline]] inline Vector<T> load_at(const std::byte* data, i64 index) {
  return simd::load<T>(data + index * sizeof(T));
}

template <class T, bool Difference, int Entries>
[[gnu::always_inline]] inline void correlate_block(const PackedRow& row, i64 first_entry, i64 column) {
  Vector<T> sums[Entries][wide] = {};
  const std::byte* own = row.own + column * sizeof(T);
  const std::byte* other = row.other + column * sizeof(T);
  i64 shifts[Entries];
  for (int entry = 0; entry < Entries; ++entry) shifts[entry] = row.shifts[first_entry + entry];
  for (i64 left = row.channels; left > 0;
       --left, own += row.own_step * sizeof(T), other += row.other_step * sizeof(T)) {
    const Vector<T> a[wide] = {load_at<T>(own, 0), load_at<T>(own, lanes_of<T>)};
    const std::byte* const from = simd::opaque(other);
#pragma GCC unroll 32
    for (int i = 0; i < Entries * wide; ++i) {
      const Vector<T> b = load_at<T>(from, shifts[i / wide] + i % wide * lanes_of<T>);
      sums[i / wide][i % wide] += Difference ? abs(a[i % wide] - b) : a[i % wide] * b;
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < Entries * wide; ++i) {
    std::byte* const to =
        row.volume + ((first_entry + i / wide) * row.volume_step + column + i % wide * lanes_of<T>)*sizeof(T);
    simd::store<T>(simd::load<T>(to) + sums[i / wide][i % wide], to);
  }
}

template <class T, bool Difference>
void correlate(const PackedRow& row) {
  constexpr int most = registers / 4 + 1;
  for (i64 column = 0; column < row.columns; column += wide * lanes_of<T>) {
    i64 entry = 0;
    for (; entry + most <= row.entries; entry += most) correlate_block<T, Difference, most>(row, entry, column);
    for (; entry + 2 <= row.entries; entry += 2) correlate_block<T, Difference, 2>(row, entry, column);
    if (entry < row.entries) correlate_block<T, Difference, 1>(row, entry, column);
  }
}

template <class T, bool Difference>
[[gnu::always_inline]] inline void differentiate_block(const PackedRow& row, i64 first_channel, i64 column) {
  const auto place = [&](int i) { return (first_channel + i / wide) * row.own_step + column + i % wide * lanes_of<T>; };
  Vector<T> sums[block_channels * wide] = {};
  const std::byte* volume = row.volume + column * sizeof(T);
  const std::byte* const other = row.other + (first_channel * row.other_step + column) * sizeof(T);
  for (i64 entry = 0; entry < row.entries; ++entry, volume += row.volume_step * sizeof(T)) {
    const Vector<T> dy[wide] = {load_at<T>(volume, 0), load_at<T>(volume, lanes_of<T>)};
    const std::byte* const from = simd::opaque(other + row.shifts[entry] * sizeof(T));
#pragma GCC unroll 16
    for (int i = 0; i < block_channels * wide; ++i) {
      const Vector<T> b = load_at<T>(from, i / wide * row.other_step + i % wide * lanes_of<T>);
      if constexpr (Difference) {
        const Vector<T> a = load_at<T>(row.own, place(i));
        where(a > b, sums[i]) += dy[i % wide];
        where(a < b, sums[i]) -= dy[i % wide];
      } else {
        sums[i] += dy[i % wide] * b;
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < block_channels * wide; ++i) simd::store<T>(sums[i], row.gradient + place(i) * sizeof(T));
}

template <class T, bool Difference>
void differentiate(const PackedRow& row) {
  for (i64 column = 0; column < row.columns; column += wide * lanes_of<T>) {
    for (i64 channel = 0; channel < row.channels; channel += block_channels)
      differentiate_block<T, Difference>(row, channel, column);
  }
}

template <class T>
bool divide(std::byte* sums, i64 count, double divisor) {
  Vector<T> zero_if_finite = 0;
  for (; count > 0; count -= lanes_of<T>, sums += simd::vector_bytes) {
    const Vector<T> values = simd::load<T>(sums);
    zero_if_finite += values - values;  // NOLINT(misc-redundant-expression)
    if (divisor != 1) simd::store<T>(values / static_cast<T>(divisor), sums);
  }
  return all_of(zero_if_finite == 0);
}

template <class T, bool Difference>
constexpr Kernels kernels_for{correlate<T, Difference>, differentiate<T, Difference>, divide<T>};

}  // namespace

constinit const Target CHANWISE_TARGET{.rows = simd::CHANWISE_TARGET,
                                       .kernels = {{kernels_for<float, false>, kernels_for<float, true>},
                                                   {kernels_for<double, false>, kernels_for<double, true>}}};

}  // namespace chanwise::correlation
