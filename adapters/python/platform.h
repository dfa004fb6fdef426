// Python names a GPU by its index alone, so a process keeps to one maker's cards.
#pragma once

#include "chanwise/device.h"

namespace chanwise::python {

/// The one that has been claimed, or else the machine's usual one.
Device::Kind gpu_platform();

/// For arrays and frameworks, which know theirs. It is an InvalidArgument if the other one has been claimed.
void claim_platform(Device::Kind kind);

}  // namespace chanwise::python
