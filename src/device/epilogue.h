// The part of the fused epilogue that planners and kernels share. epilogue.cuh computes it.
#pragma once

namespace chanwise {

/// Arguments rather than constants, so that new values compile nothing.
struct Scales {
  double alpha = 1;  // of the sum
  double beta = 1;   // of the bias
  double gamma = 1;  // of the residual
  double step = 1;   // the real value of an int8 result of 1, by which the others are divided already
};

}  // namespace chanwise
