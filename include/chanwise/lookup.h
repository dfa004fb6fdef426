// RAFT's correlation lookup, which never makes the volume of all pairs of pixels. With n = 2 * radius + 1:
//
//   output[b, (l*n + i)*n + j, p] = sum over c of first[b, c, p] * level_l[b, c](x[p]/2^l + i - radius,
//                                                                                y[p]/2^l + j - radius)
//
// Level l is the second image averaged over blocks of 2^l x 2^l. It is sampled bilinearly, and is zero outside. In
// stereo all of that happens along x alone, in p's own row. docs/operators/lookup.md has the details.
#pragma once

#include <cstdint>
#include <optional>

#include "chanwise/tensor.h"

namespace chanwise {

/// Makes the levels of an image, once for any number of lookups. The backward pass reads the gradient of `output`, and
/// writes that of `input`. `Plan::run` takes the views in the order below.
struct Pyramid {
  View input;   ///< (N, C, H, W)
  View output;  ///< (N, C, P): the pixels of each level in turn, row by row. Lookups want the channels innermost.
  std::int64_t levels = 4;
  bool stereo = false;
  bool backward = false;

  bool operator==(const Pyramid&) const = default;
};

/// The forward pass or, with any gradient, the backward pass, which reads the output's gradient from `output`.
/// `Plan::run` takes the views in the order below. A gradient has the type of its operand.
struct Lookup {
  View first;    ///< (N, C, H, W)
  View pyramid;  ///< The output of a `Pyramid` of the second image, in the type of `first`.
  View coords;   ///< (N, 2, H, W) with x first, or (N, 1, H, W) in stereo, in any floating-point type.
  View output;   ///< (N, levels * n * n, H, W), or levels * n in stereo. It may be float32 if the images have 16 bits.
  std::optional<View> first_gradient;
  std::optional<View> pyramid_gradient;
  std::optional<View> coords_gradient;
  Dims second;  ///< The second image's height and width, or nothing if they are the first's.
  std::int64_t levels = 4;
  std::int64_t radius = 4;
  bool stereo = false;
  bool normalize = true;  ///< Divides by the square root of C.

  bool operator==(const Lookup&) const = default;
};

/// The stereo lookup in a stored volume, whose levels it averages as it reads. Its passes are as in `Lookup`.
struct VolumeLookup {
  View volume;  ///< (N, G, D, H, W)
  View coords;  ///< (N, 1, H, W): places along D, in any floating-point type.
  View output;  ///< (N, levels * G * n, H, W), in the type of `volume`.
  std::optional<View> volume_gradient;
  std::optional<View> coords_gradient;
  std::int64_t levels = 4;
  std::int64_t radius = 4;

  bool operator==(const VolumeLookup&) const = default;
};

}  // namespace chanwise
