// What the plan layer and the planners need to know about a batch norm.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "chanwise/norm.h"
#include "device/types.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const Norm& problem);

// These take a valid problem.
Work work_of(const Norm& problem);
std::span<const Algorithm<Norm>> algorithms_for(const Norm& problem);

namespace norm {

inline bool is_forward(const Norm& problem) { return problem.pass < NormPass::backward; }

// The steps that a pass has.
inline bool has_statistics(const Norm& problem) { return in_passes<NormPass::forward, NormPass::statistics>(problem); }
inline bool has_apply(const Norm& problem) { return in_passes<NormPass::forward, NormPass::apply>(problem); }
inline bool has_sums(const Norm& problem) { return in_passes<NormPass::backward, NormPass::sums>(problem); }
inline bool has_grad_input(const Norm& problem) { return in_passes<NormPass::backward, NormPass::grad_input>(problem); }

inline bool updates_main(const Norm& problem) { return !problem.main.frozen; }
inline bool updates_branch(const Norm& problem) { return problem.branch && !problem.branch->frozen; }

inline constexpr Axes of_images{.batch = true, .channel = true};
inline constexpr Axes of_channels{.channel = true};

inline constexpr auto roles = std::to_array<Role<Norm>>({
    {"input", field<&Norm::main, &Normed::input>, of_images},
    {"moments", field<&Norm::main, &Normed::moments>, {}, has_statistics},
    {"weight", field<&Norm::main, &Normed::weight>, of_channels},
    {"bias", field<&Norm::main, &Normed::bias>, of_channels},
    {"running_mean", field<&Norm::main, &Normed::running_mean>, of_channels, updates_main},
    {"running_var", field<&Norm::main, &Normed::running_var>, of_channels, updates_main},
    {"correction", field<&Norm::main, &Normed::correction>, {}, has_sums},
    {"grad_input", field<&Norm::main, &Normed::grad_input>, of_images, always},
    {"grad_weight", field<&Norm::main, &Normed::grad_weight>, of_channels, always},
    {"grad_bias", field<&Norm::main, &Normed::grad_bias>, of_channels, always},
    {"output", field<&Norm::output>, of_images, is_forward},
    {"mean", field<&Norm::mean>, of_images, is_forward},
    {"residual", field<&Norm::residual>, of_images},
    {"grad_residual", field<&Norm::grad_residual>, of_images, always},
    {"parts", field<&Norm::parts>},
    {"branch_input", field<&Norm::branch, &Normed::input>, of_images},
    {"branch_moments", field<&Norm::branch, &Normed::moments>, {}, has_statistics},
    {"branch_weight", field<&Norm::branch, &Normed::weight>, of_channels},
    {"branch_bias", field<&Norm::branch, &Normed::bias>, of_channels},
    {"branch_running_mean", field<&Norm::branch, &Normed::running_mean>, of_channels, updates_branch},
    {"branch_running_var", field<&Norm::branch, &Normed::running_var>, of_channels, updates_branch},
    {"branch_correction", field<&Norm::branch, &Normed::correction>, {}, has_sums},
    {"branch_grad_input", field<&Norm::branch, &Normed::grad_input>, of_images, always},
    {"branch_grad_weight", field<&Norm::branch, &Normed::grad_weight>, of_channels, always},
    {"branch_grad_bias", field<&Norm::branch, &Normed::grad_bias>, of_channels, always},
});
inline constexpr Slot input_slot = slot_of(roles, "input");
inline constexpr Slot moments_slot = slot_of(roles, "moments");
inline constexpr Slot weight_slot = slot_of(roles, "weight");
inline constexpr Slot bias_slot = slot_of(roles, "bias");
inline constexpr Slot running_mean_slot = slot_of(roles, "running_mean");
inline constexpr Slot running_var_slot = slot_of(roles, "running_var");
inline constexpr Slot correction_slot = slot_of(roles, "correction");
inline constexpr Slot grad_input_slot = slot_of(roles, "grad_input");
inline constexpr Slot grad_weight_slot = slot_of(roles, "grad_weight");
inline constexpr Slot grad_bias_slot = slot_of(roles, "grad_bias");
inline constexpr Slot output_slot = slot_of(roles, "output");
inline constexpr Slot mean_slot = slot_of(roles, "mean");
inline constexpr Slot residual_slot = slot_of(roles, "residual");
inline constexpr Slot grad_residual_slot = slot_of(roles, "grad_residual");
inline constexpr Slot parts_slot = slot_of(roles, "parts");
/// What to add to a slot of the main norm, for the same operand of the branch.
inline constexpr Slot branch_slots = slot_of(roles, "branch_input");

/// The main norm or the branch.
struct Side {
  const Normed& norm;
  Slot first;  // of its slots

  /// Whether anything needs the sums of the gradient.
  [[nodiscard]] bool needs_sums() const { return norm.correction || norm.grad_weight || norm.grad_bias; }
};
std::vector<Side> sides_of(const Norm& problem);

struct Shape {
  i64 images, channels, pixels;

  /// Of one channel.
  [[nodiscard]] i64 values() const { return images * pixels; }
};
Shape shape_of(const Norm& problem);

/// The type in which `dtype` is summed.
inline DType sum_type_of(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

/// The first of its weights, biases, running statistics and their gradients, which all have one type; or no sizes.
View any_parameter(const Normed& norm);

/// Whether the channels of an image lie closer together than its pixels, or it has just one pixel.
bool has_channels_inside(const View& image);

/// The step from each pixel of an image to the next in row-major order, if that is always the same.
std::optional<i64> pixel_step_of(const View& image);

/// The offset of a pixel, given by its number in that order.
i64 pixel_offset(const View& image, i64 pixel);

/// The grad_input step of a backward pass. If the sums step writes the residual's gradient, that is the gradient of
/// the activation's argument. It then takes the place of the output's, and spares reading the residual again.
Norm after_sums(Norm problem);

}  // namespace norm
}  // namespace chanwise
