// A correlation in the form that planners and kernels work on. Strides are in elements, and 0 on an axis of size 1.
#pragma once

#include "device/axis.h"

namespace chanwise::correlation {

/// One spatial axis.
struct Reach {
  Axis window;
  i64 patch = 1;
  i64 patch_dilation = 1;
};

/// Each group of channels counts as an image.
struct Geometry {
  i64 images = 0;
  i64 channels = 0;
  Reach axes[2];
  double divisor = 1;
};

struct BatchStrides {
  i64 image = 0;
  i64 groups = 1;  // or 1 if they are evenly spaced through the whole batch
  i64 group = 0;

  [[nodiscard]] constexpr i64 offset_of(i64 index) const {
    if (groups == 1) return index * image;
    const auto whole = static_cast<u32>(index) / static_cast<u32>(groups);
    return whole * image + (index - whole * groups) * group;
  }
};

struct ImageStrides {
  BatchStrides image;
  i64 channel = 0;
  i64 spatial[2] = {};
};

/// The volume is the output or its gradient. An entry of it is one displacement.
struct VolumeStrides {
  i64 first_entry = 0;  // its offset
  BatchStrides image;
  i64 entry[2] = {};
  i64 spatial[2] = {};
};

/// The problem as one of the images sees it: under entry e, its pixel meets the other image's pixel that lies
/// `first_shift` + e * `patch_dilation` further on. One of the two images counts the volume's entries backwards, so
/// that one kernel gives either gradient.
struct Side {
  bool is_second = false;  // in which case the other's pixel tells where in the volume a pair counts
  i64 first_shift[2] = {};
  ImageStrides own;
  ImageStrides other;
  ImageStrides gradient;
  VolumeStrides volume;
};

/// The forward pass has the first side, and the backward pass one for each gradient.
struct Sides {
  Geometry geometry;
  int count = 0;
  Side at[2];
};

}  // namespace chanwise::correlation
