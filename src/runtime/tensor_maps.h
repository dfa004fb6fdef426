// The tensor maps among a launch's parameters. See device/tensor_map.h.
#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "device/tensor_map.h"
#include "runtime/launch.h"

namespace chanwise {

/// How many of them a kernel has.
inline int tensor_map_count(const Kernel& kernel) {
  const auto constant = std::ranges::find(kernel.constants, "tensor_maps", &Constant::name);
  return constant == kernel.constants.end() ? 0 : std::get<int>(constant->value);
}

inline TensorMap tensor_map_of(const Launch& launch, int index) {
  TensorMap map;
  std::memcpy(&map, std::span(launch.parameters).subspan(index * sizeof map).data(), sizeof map);
  return map;
}

/// Room for a copy of the parameters, in which the maps can be replaced. No card takes more.
struct alignas(sizeof(TensorMap)) ParameterSpace {
  std::byte bytes[4096];
};

}  // namespace chanwise
