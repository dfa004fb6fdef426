// What the plan layer and the planners need to know about a depthwise problem.
#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "chanwise/depthwise.h"
#include "core/line.h"
#include "core/view.h"
#include "ops/algorithm.h"
#include "ops/depthwise/geometry_parameters.h"

namespace chanwise {

void validate(const Depthwise& problem);
std::size_t hash_of(const Depthwise& problem);

// These take a valid problem.
std::vector<Operand> operands_of(const Depthwise& problem);
std::string line_of(const Depthwise& problem);
Work work_of(const Depthwise& problem);
std::span<const Algorithm<Depthwise>> algorithms_for(const Depthwise& problem);

namespace depthwise {

inline constexpr Slot input_slot = 0;
inline constexpr Slot weight_slot = 1;
inline constexpr Slot output_slot = 2;
inline constexpr Slot bias_slot = 3;
inline constexpr Slot residual_slot = 4;
inline constexpr Slot input_gradient_slot = 5;
inline constexpr Slot weight_gradient_slot = 6;
inline constexpr Slot input_labels_slot = 7;
inline constexpr Slot output_labels_slot = 8;
inline constexpr Slot weight_scales_slot = 9;

Depthwise parse(Line& line);

/// Whether the direct kernels give both gradients in one launch.
bool can_join_gradients(const Depthwise& problem);

/// One value per spatial axis. All are zero unless the problem is transposed.
Dims output_padding_of(const Depthwise& problem);

/// The same convolution in another pass, without what only a forward pass takes. A broadcast operand makes it invalid
/// in the pass that writes it.
Depthwise in_pass(Depthwise forward, Pass pass);

/// The ordinary convolution that runs from a transposed one's output to its input, in the pass that does the same sums
/// but for a bias gradient. It is for planners only: it may have summands, and fewer outputs than fit.
Depthwise adjoint_of(const Depthwise& transposed);

/// Takes a problem that is not transposed.
Geometry geometry_of(const Depthwise& problem);

std::array<Strides*, 7> all_strides(Geometry& geometry);
void swap_rows_and_columns(Geometry& geometry);

/// The forward pass or the input gradient, stated as a forward pass so that one kernel computes both.
struct Filtering {
  Geometry geometry;
  std::vector<Slot> pointers;  // input, weight, output, bias
};
Filtering filtering_of(const Depthwise& problem);

/// The sizes of the labels of an input or an output of these sizes.
Dims label_sizes(const Dims& image);

/// Appends the constants that regions.cuh needs, and the two label maps as the last pointer arguments. The joint
/// backward pass never has regions, and takes no such pointers.
void add_regions(const Depthwise& problem, Launch& launch);

}  // namespace depthwise
}  // namespace chanwise
