// The planners of the channel-mixing operators. Each lives in the file or folder of its name.
#pragma once

#include "ops/copy.h"
#include "ops/mixing/gemm/gemm_parameters.h"
#include "ops/mixing/problem.h"
#include "ops/mixing/vector/kernels.h"

namespace chanwise::mixing {

Verdict plan_reference(const Mixing& problem, const Request& request);
Verdict plan_general(const Mixing& problem, const Request& request);
Verdict plan_gemm(const Mixing& problem, const Request& request, gemm::Engine engine);
Verdict plan_vector(const Target& target, const Mixing& problem);

}  // namespace chanwise::mixing
