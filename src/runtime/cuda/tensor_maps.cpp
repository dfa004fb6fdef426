#include "runtime/cuda/tensor_maps.h"

#include <algorithm>
#include <array>

#include "runtime/cuda/driver.h"

namespace chanwise::cuda {

void encode_tensor_map(void* encoded, const TensorMap& map, void* address) {
  static_assert(tensor_map_bytes == sizeof map);
  std::array<std::uint64_t, TensorMap::axes> sizes{}, strides{};
  std::ranges::copy(map.size, sizes.begin());
  std::ranges::copy(map.stride_bytes, strides.begin());
  constexpr std::array<unsigned, TensorMap::axes> steps{1, 1, 1, 1, 1};
  const auto type = map.element_bytes == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : map.element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                             : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = map.swizzle == 0    ? CU_TENSOR_MAP_SWIZZLE_NONE
                       : map.swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                       : map.swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_128B;
  // A box may take a few bytes of a line, and its neighbours the rest.
  driver().encode_tensor_map(encoded, type, TensorMap::axes, address, sizes.data(), &strides[1], map.box, steps.data(),
                             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

}  // namespace chanwise::cuda
