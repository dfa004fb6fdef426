// What the plan layer and the planner need to know about a depthwise block.
#pragma once

#include <array>
#include <span>

#include "chanwise/depthwise_block.h"
#include "chanwise/norm.h"
#include "ops/operator.h"

namespace chanwise {

void validate(const DepthwiseBlock& problem);

// These take a valid problem.
Work work_of(const DepthwiseBlock& problem);
std::span<const Algorithm<DepthwiseBlock>> algorithms_for(const DepthwiseBlock& problem);

namespace block {

using Block = DepthwiseBlock;

inline bool is_forward(const Block& problem) { return problem.convolution.pass == Pass::forward; }
inline bool is_backward(const Block& problem) { return !is_forward(problem); }

template <auto Side>
bool updates(const Block& problem) {
  const auto& norm = problem.*Side;
  return is_forward(problem) && norm && !norm->frozen;
}

inline constexpr Axes images{.batch = true, .channel = true};
inline constexpr Axes channels{.channel = true};

inline constexpr auto roles = std::to_array<Role<Block>>({
    {"input", field<&Block::convolution, &Depthwise::input>, images},
    {"weight", field<&Block::convolution, &Depthwise::weight>, channels},
    {"output", field<&Block::convolution, &Depthwise::output>, images, is_forward},
    {"bias", field<&Block::convolution, &Depthwise::bias>, channels, is_backward},
    {"grad_input", field<&Block::grad_input>, images, is_backward},
    {"grad_weight", field<&Block::grad_weight>, channels, is_backward},
    {"convolved", field<&Block::convolved>, images, is_forward},
    {"mean", field<&Block::mean>, images, is_forward},
    {"before_moments", field<&Block::before, &BlockNorm::moments>, {}, is_forward},
    {"before_weight", field<&Block::before, &BlockNorm::weight>, channels, is_backward},
    {"before_bias", field<&Block::before, &BlockNorm::bias>, channels, is_backward},
    {"before_running_mean", field<&Block::before, &BlockNorm::running_mean>, channels, updates<&Block::before>},
    {"before_running_var", field<&Block::before, &BlockNorm::running_var>, channels, updates<&Block::before>},
    {"after_moments", field<&Block::after, &BlockNorm::moments>, {}, is_forward},
    {"after_weight", field<&Block::after, &BlockNorm::weight>, channels, is_backward},
    {"after_bias", field<&Block::after, &BlockNorm::bias>, channels, is_backward},
    {"after_running_mean", field<&Block::after, &BlockNorm::running_mean>, channels, updates<&Block::after>},
    {"after_running_var", field<&Block::after, &BlockNorm::running_var>, channels, updates<&Block::after>},
    {"gate_bias", field<&Block::gate_bias>, channels},
});
inline constexpr Slot input_slot = slot_of(roles, "input");
inline constexpr Slot weight_slot = slot_of(roles, "weight");
inline constexpr Slot output_slot = slot_of(roles, "output");
inline constexpr Slot bias_slot = slot_of(roles, "bias");
inline constexpr Slot grad_input_slot = slot_of(roles, "grad_input");
inline constexpr Slot grad_weight_slot = slot_of(roles, "grad_weight");
inline constexpr Slot convolved_slot = slot_of(roles, "convolved");
inline constexpr Slot mean_slot = slot_of(roles, "mean");
inline constexpr Slot gate_bias_slot = slot_of(roles, "gate_bias");

/// One of the two norms, and the slots of its operands.
struct Side {
  std::optional<BlockNorm> Block::* norm;
  std::string_view name;
  Slot moments;
  Slot weight = moments + 1;
  Slot bias = moments + 2;
  Slot running_mean = moments + 3;
  Slot running_var = moments + 4;
};
inline constexpr Side before{.norm = &Block::before, .name = "before", .moments = slot_of(roles, "before_moments")};
inline constexpr Side after{.norm = &Block::after, .name = "after", .moments = slot_of(roles, "after_moments")};

/// The convolution without its neighbours. Beside a gate, its input or its output is dense.
Depthwise convolution_of(const Block& problem);

/// A step of a norm on this input, without its other images.
Norm step_of(const BlockNorm& norm, NormPass pass, const View& input);

Verdict plan_fused(const Block& problem, const Request& request);
Verdict plan_separate(const Block& problem, const Request& request);
Verdict plan_in_slabs(const Block& problem, const Request& request);
Verdict plan_reference(const Block& problem, const Request& request);

}  // namespace block
}  // namespace chanwise
