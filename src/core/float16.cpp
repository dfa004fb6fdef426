#include "core/float16.h"

namespace chanwise {

double read_element(DType dtype, const void* data, std::int64_t index) {
  if (dtype == DType::float64) return static_cast<const double*>(data)[index];
  if (dtype == DType::float32) return static_cast<const float*>(data)[index];
  if (dtype == DType::int32) return static_cast<const std::int32_t*>(data)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index];
  return dtype == DType::float16 ? Float16Format::decode(bits) : BFloat16Format::decode(bits);
}

void write_element(DType dtype, void* data, std::int64_t index, double value) {
  if (dtype == DType::float64) {
    static_cast<double*>(data)[index] = value;
  } else if (dtype == DType::float32) {
    static_cast<float*>(data)[index] = static_cast<float>(value);
  } else if (dtype == DType::int32) {
    static_cast<std::int32_t*>(data)[index] = static_cast<std::int32_t>(value);
  } else {
    static_cast<std::uint16_t*>(data)[index] =
        dtype == DType::float16 ? Float16Format::encode(value) : BFloat16Format::encode(value);
  }
}

}  // namespace chanwise
