#include "core/element.h"

#include <type_traits>

#include "device/types.h"

namespace chanwise {
namespace {

// Calls `visit` with the array as one of its own type.
template <class Void>
auto with_type(DType dtype, Void* data, auto visit) {
  const auto as = [&]<class T>(T /*element*/) {
    return visit(static_cast<std::conditional_t<std::is_const_v<Void>, const T, T>*>(data));
  };
  switch (dtype) {
    case DType::float16:
      return as(Float16{});
    case DType::bfloat16:
      return as(BFloat16{});
    case DType::float32:
      return as(float{});
    case DType::int8:
      return as(std::int8_t{});
    case DType::uint8:
      return as(std::uint8_t{});
    case DType::int16:
      return as(std::int16_t{});
    case DType::int32:
      return as(std::int32_t{});
    case DType::int64:
      return as(std::int64_t{});
    case DType::uint16:
      return as(std::uint16_t{});
    case DType::uint32:
      return as(std::uint32_t{});
    case DType::uint64:
      return as(std::uint64_t{});
    default:
      return as(double{});
  }
}

template <class T>
using FormatOf = std::conditional_t<std::is_same_v<T, Float16>, Float16Format, BFloat16Format>;

}  // namespace

double read_element(DType dtype, const void* data, std::int64_t index) {
  return with_type(dtype, data, [&]<class T>(const T* elements) {
    if constexpr (std::is_class_v<T>) {
      return FormatOf<T>::decode(elements[index].bits);
    } else {
      return static_cast<double>(elements[index]);
    }
  });
}

void write_element(DType dtype, void* data, std::int64_t index, double value) {
  with_type(dtype, data, [&]<class T>(T* elements) {
    if constexpr (std::is_class_v<T>) {
      elements[index].bits = FormatOf<T>::encode(value);
    } else if constexpr (std::is_integral_v<T>) {
      using Limits = std::numeric_limits<T>;
      const bool fits = value > static_cast<double>(Limits::min()) && value < static_cast<double>(Limits::max());
      elements[index] = fits ? static_cast<T>(value) : value > 0 ? Limits::max() : Limits::min();
    } else {
      elements[index] = static_cast<T>(value);
    }
  });
}

}  // namespace chanwise
