// What the plan layer and the planners need to know about a depthwise problem.
#pragma once

#include <array>
#include <span>
#include <vector>

#include "chanwise/depthwise.h"
#include "core/line.h"
#include "ops/depthwise/geometry_parameters.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const Depthwise& problem);

// These take a valid problem.
Work work_of(const Depthwise& problem);
std::span<const Algorithm<Depthwise>> algorithms_for(const Depthwise& problem);

namespace depthwise {

/// The gradients of the joint backward pass have the views of the operands that they belong to.
template <View Depthwise::* Member>
View* like(Depthwise& problem, bool /*make*/) {
  return problem.pass == Pass::backward ? &(problem.*Member) : nullptr;
}

inline constexpr auto roles = std::to_array<Role<Depthwise>>({
    {"input", field<&Depthwise::input>, {.batch = true, .channel = true}, in_passes<Pass::grad_input>},
    {"weight", field<&Depthwise::weight>, {.channel = true}, in_passes<Pass::grad_weight>},
    {"output", field<&Depthwise::output>, {.batch = true, .channel = true}, in_passes<Pass::forward>},
    {"bias", field<&Depthwise::bias>, {.channel = true}, in_passes<Pass::grad_weight, Pass::backward>},
    {"residual", field<&Depthwise::residual>, {.batch = true, .channel = true}},
    {"grad_input", like<&Depthwise::input>, {.batch = true, .channel = true}, in_passes<Pass::backward>},
    {"grad_weight", like<&Depthwise::weight>, {.channel = true}, in_passes<Pass::backward>},
    {"input_labels", field<&Depthwise::regions, &Regions::input>, {.batch = true}},
    {"output_labels", field<&Depthwise::regions, &Regions::output>, {.batch = true}},
    {"weight_scales", field<&Depthwise::quantization, &Quantization::weight_scales>, {.channel = true}},
});
inline constexpr Slot input_slot = slot_of(roles, "input");
inline constexpr Slot weight_slot = slot_of(roles, "weight");
inline constexpr Slot output_slot = slot_of(roles, "output");
inline constexpr Slot bias_slot = slot_of(roles, "bias");
inline constexpr Slot residual_slot = slot_of(roles, "residual");
inline constexpr Slot input_gradient_slot = slot_of(roles, "grad_input");
inline constexpr Slot weight_gradient_slot = slot_of(roles, "grad_weight");
inline constexpr Slot input_labels_slot = slot_of(roles, "input_labels");
inline constexpr Slot output_labels_slot = slot_of(roles, "output_labels");
inline constexpr Slot weight_scales_slot = slot_of(roles, "weight_scales");

/// The fields of a line that describe the operands. A gate that `halves_input` lies between the input and the
/// convolution, and one that `halves_output` between that and the output.
void list_operands(Fields& fields, Depthwise& problem, Format format, bool halves_input, bool halves_output);

/// Whether the direct kernels give both gradients in one launch.
bool can_join_gradients(const Depthwise& problem);
/// Whether one launch of `banded_last` does so.
bool can_pair_gradients(const Depthwise& problem);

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

/// With one part.
PartialSums partial_sums_of(const Depthwise& problem, const Geometry& geometry);

/// The sizes of the labels of an input or an output of these sizes.
Dims label_sizes(const Dims& image);

/// Appends the constants that regions.cuh needs, and the two label maps as the last pointer arguments. The joint
/// backward pass never has regions, and takes no such pointers.
void add_regions(const Depthwise& problem, Launch& launch);

}  // namespace depthwise
}  // namespace chanwise
