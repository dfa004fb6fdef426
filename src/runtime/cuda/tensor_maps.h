// Tensor maps in the card's own form.
#pragma once

#include "device/tensor_map.h"

namespace chanwise::cuda {

/// `encoded` has a map's size and alignment. This is arithmetic on the host, and needs a current context.
void encode_tensor_map(void* encoded, const TensorMap& map, void* address);

}  // namespace chanwise::cuda
