// PyTorch's threads as chanwise's.
#pragma once

namespace chanwise::torch {

/// From now on CPU kernels run on PyTorch's threads.
void use_threads();

}  // namespace chanwise::torch
