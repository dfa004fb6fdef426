// How the CPU's lookups reach an operand of any type and strides.
#pragma once

#include "core/element.h"
#include "ops/lookup/problem.h"

namespace chanwise::lookup {

/// Moves evenly spaced elements from and to sums. Offsets and steps are in elements.
template <class T>
class Elements {
 public:
  Elements(const Target& target, DType dtype, void* data)
      : kernels_(target.rows.of(dtype)), data_(static_cast<std::byte*>(data)), bytes_(size_of(dtype)) {}

  void load(T* sums, i64 offset, i64 step, i64 count, i64 sum_step = 1) const {
    kernels_.load(row_of(sums, sum_step), row_at(offset, step), count);
  }
  void store(T* sums, i64 offset, i64 step, i64 count, i64 sum_step = 1) const {
    kernels_.store(row_of(sums, sum_step), row_at(offset, step), count);
  }

 private:
  static simd::Row row_of(T* sums, i64 step) { return {reinterpret_cast<std::byte*>(sums), step * i64{sizeof(T)}}; }
  [[nodiscard]] simd::Row row_at(i64 offset, i64 step) const { return {data_ + offset * bytes_, step * bytes_}; }

  simd::RowKernels kernels_;
  std::byte* data_;
  i64 bytes_;
};

/// The coordinates, or their gradient.
struct Coords {
  DType dtype;
  void* data;
  Strides strides;
  bool stereo;

  [[nodiscard]] Aim<double> load(i64 image, Point pixel) const {
    const i64 x = strides.of(image, pixel);
    return {read_element(dtype, data, x), stereo ? pixel.y : read_element(dtype, data, x + strides.channel)};
  }
  void store(i64 image, Point pixel, Aim<double> values) const {
    write_element(dtype, data, strides.of(image, pixel), values.x);
    if (!stereo) write_element(dtype, data, strides.of(image, pixel) + strides.channel, values.y);
  }
};

/// `run(T{}, operands)` computes in sums of type T.
inline Verdict on_cpu(DType dtype, Work work, auto run) {
  constexpr double bytes_per_us = 2000, multiply_adds_per_us = 30'000;
  Schedule schedule{.estimate_us = work.bytes / bytes_per_us + work.multiply_adds / multiply_adds_per_us, .fast = true};
  schedule.on_host = [=](const Operands& operands) {
    dtype == DType::float64 ? run(double{}, operands) : run(float{}, operands);
  };
  return std::vector{schedule};
}

}  // namespace chanwise::lookup
