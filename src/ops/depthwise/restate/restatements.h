// Ways to state a pass that a planner refuses, or takes poorly, as passes that it takes well. Each rounds once.
#pragma once

#include "ops/depthwise/restate/composer.h"

namespace chanwise::depthwise::restate {

/// The last step of an input gradient: adds up each channel's `sums`, applies the bias and the epilogue, and rounds.
void finish_sums(Convolution pass, const Located& sums, Composer& composer);

/// A padding mode is a padded copy of the input. The gradient of that is folded back.
void pad_by_copy(Convolution pass, Composer& composer);

/// A stride splits the input into phases. As channels, they make a convolution of stride 1 with a multiplier. With
/// those channels last the copy is faster, and with them first often the convolution.
template <Layout Order>
void split_phases(Convolution pass, Composer& composer);

/// A channel's many filters are as many channels, which all have the same input.
void broadcast_channels(Convolution pass, Composer& composer);

/// The images are copied to have their channels first.
void move_channels_first(Convolution pass, Composer& composer);

/// 16-bit operands are copied to float32, in which a result can be added to.
void widen_operands(Convolution pass, Composer& composer);

/// A few results that each sum many channels are first summed in groups of those, by as many more threads.
void group_summands(Convolution pass, Composer& composer);

/// A large filter is the sum of its pieces. Each takes the result of the one before as its residual.
void cut_filter(Convolution pass, Composer& composer);

/// A bank of filters is a matrix, which multiplies a copy of every window.
template <Precision Products>
void multiply_windows(Convolution pass, Composer& composer);

}  // namespace chanwise::depthwise::restate
