// Local-share convolution and the fused weight gradient are one operator, a convolution that mixes channels. The first
// has tiles and groups, and the second a transformed input.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "chanwise/fused_wgrad.h"
#include "chanwise/local_share.h"
#include "core/line.h"
#include "ops/dense_conv/geometry_parameters.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const LocalShare& problem);
void validate(const FusedWgrad& problem);

// These take a valid problem.
Work work_of(const LocalShare& problem);
Work work_of(const FusedWgrad& problem);
std::span<const Algorithm<LocalShare>> algorithms_for(const LocalShare& problem);
std::span<const Algorithm<FusedWgrad>> algorithms_for(const FusedWgrad& problem);

namespace dense_conv {

// Both problems begin with the same three.
inline constexpr auto local_share_roles = std::to_array<Role<LocalShare>>({
    {"input", field<&LocalShare::input>, {.batch = true}, in_passes<Pass::grad_input>},
    {"weight", field<&LocalShare::weight>, {}, in_passes<Pass::grad_weight>},
    {"output", field<&LocalShare::output>, {.batch = true}, in_passes<Pass::forward>},
});
inline constexpr auto fused_wgrad_roles = std::to_array<Role<FusedWgrad>>({
    {"input", field<&FusedWgrad::input>, {.batch = true}},
    {"weight", field<&FusedWgrad::weight>, {}, always},
    {"output", field<&FusedWgrad::output>, {.batch = true}},
    {"scale", field<&FusedWgrad::scale>},
    {"bias", field<&FusedWgrad::bias>},
    {"previous", field<&FusedWgrad::previous>},
});
inline constexpr Slot input_slot = slot_of(fused_wgrad_roles, "input");
inline constexpr Slot weight_slot = slot_of(fused_wgrad_roles, "weight");
inline constexpr Slot output_slot = slot_of(fused_wgrad_roles, "output");
inline constexpr Slot scale_slot = slot_of(fused_wgrad_roles, "scale");
inline constexpr Slot bias_slot = slot_of(fused_wgrad_roles, "bias");
inline constexpr Slot previous_slot = slot_of(fused_wgrad_roles, "previous");

/// Of an ordinary convolution with a (K, C, KH, KW) weight.
Dims convolution_output_sizes(const Dims& input, const Dims& weight, const Window& window);

struct Affine {
  View scale;
  View bias;
};

/// Either problem, in the form that planners work on. Beta multiplies the weight's own values.
struct DenseConv {
  Pass pass;
  View input;     // (N, G, C, H, W)
  View weight;    // (G, SH, SW, C, KH, KW, O)
  View output;    // (N, G, O, OH, OW)
  Window window;  // expanded
  Mode mode = Mode::correlation;
  std::optional<Affine> affine;
  double alpha = 1;
  double beta = 0;

  [[nodiscard]] const View& result() const {
    return pass == Pass::forward ? output : pass == Pass::grad_input ? input : weight;
  }
  [[nodiscard]] Geometry geometry() const;
  [[nodiscard]] Work work() const;
};

inline constexpr std::size_t channel_axis = 2;  // of the images
inline constexpr std::size_t inputs_axis = 3;   // of the weight, as is the next
inline constexpr std::size_t outputs_axis = 6;

DenseConv dense_conv_of(const LocalShare& problem);
DenseConv dense_conv_of(const FusedWgrad& problem);

}  // namespace dense_conv
}  // namespace chanwise
