// Local-share convolution and the fused weight gradient are one operator, a convolution that mixes channels. The first
// has tiles and groups, and the second a transformed input.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "chanwise/fused_wgrad.h"
#include "chanwise/local_share.h"
#include "core/line.h"
#include "core/view.h"
#include "ops/algorithm.h"
#include "ops/mixing/geometry_parameters.h"

namespace chanwise {

void validate(const LocalShare& problem);
void validate(const FusedWgrad& problem);
std::size_t hash_of(const LocalShare& problem);
std::size_t hash_of(const FusedWgrad& problem);

// These take a valid problem.
std::vector<Operand> operands_of(const LocalShare& problem);
std::vector<Operand> operands_of(const FusedWgrad& problem);
std::string line_of(const LocalShare& problem);
std::string line_of(const FusedWgrad& problem);
Work work_of(const LocalShare& problem);
Work work_of(const FusedWgrad& problem);
std::span<const Algorithm<LocalShare>> algorithms_for(const LocalShare& problem);
std::span<const Algorithm<FusedWgrad>> algorithms_for(const FusedWgrad& problem);

namespace mixing {

inline constexpr Slot input_slot = 0;
inline constexpr Slot weight_slot = 1;
inline constexpr Slot output_slot = 2;
inline constexpr Slot scale_slot = 3;
inline constexpr Slot bias_slot = 4;
inline constexpr Slot previous_slot = 5;

LocalShare parse_local_share(Line& line);
FusedWgrad parse_fused_wgrad(Line& line);

/// Of an ordinary convolution with a (K, C, KH, KW) weight.
Dims convolution_output_sizes(const Dims& input, const Dims& weight, const Window& window);

struct Affine {
  View scale;
  View bias;
};

/// Either problem, in the form that planners work on. Beta multiplies the weight's own values.
struct Mixing {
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

Mixing mixing_of(const LocalShare& problem);
Mixing mixing_of(const FusedWgrad& problem);

}  // namespace mixing
}  // namespace chanwise
