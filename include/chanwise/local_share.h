// Local-share convolution: the output is cut into SH x SW equal tiles, each with a filter of its own. For the tile
// (th, tw) that holds (oh, ow), and the group g of channels:
//
//   output[n, g*O + o, oh, ow] = sum over c, i, j of input[n, g*C + c, h + i, w + j] * weight[g, th, tw, c, i, j, o]
//
// where h = oh*stride - pad_before and w is alike. docs/operators/local-share.md has the details.
#pragma once

#include "chanwise/depthwise.h"

namespace chanwise {

/// `Plan::run` takes the views in the order below. All have one floating-point type.
struct LocalShare {
  Pass pass = Pass::forward;  ///< Any but `backward`.
  View input;                 ///< (N, G*C, H, W)
  View weight;                ///< (G, SH, SW, C, KH, KW, O), or without the first axis if G is 1.
  View output;                ///< (N, G*O, OH, OW)
  Window window;              ///< Its dilation must be 1.
  Mode mode = Mode::correlation;

  bool operator==(const LocalShare&) const = default;
};

Dims local_share_output_sizes(const Dims& input, const Dims& weight, const Window& window);

}  // namespace chanwise
