// The planners of the dense convolutions. Each lives in the file or folder of its name.
#pragma once

#include "ops/dense_conv/gemm/gemm_parameters.h"
#include "ops/dense_conv/problem.h"
#include "ops/dense_conv/vector/kernels.h"
#include "ops/shared/copy.h"

namespace chanwise::dense_conv {

Verdict plan_reference(const DenseConv& problem, const Request& request);
Verdict plan_general(const DenseConv& problem, const Request& request);
Verdict plan_gemm(const DenseConv& problem, const Request& request, gemm::Engine engine);
/// Takes no transformed input.
Verdict plan_narrow(const DenseConv& problem, const Request& request);
Verdict plan_vector(const Target& target, const DenseConv& problem);

}  // namespace chanwise::dense_conv
