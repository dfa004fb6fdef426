// The host's side of device/epilogue.cuh, for any operator.
#pragma once

#include "chanwise/epilogue.h"
#include "runtime/launch.h"

namespace chanwise {

/// In float64, for the references.
double activate(Activation activation, double v);
double derivative_of(Activation activation, double v);

/// What an epilogue takes beyond a bias per channel.
struct EpilogueOperands {
  bool full_bias = false;
  bool residual = false;
  bool quantized = false;
};

/// Appends the constants that device/epilogue.cuh needs.
void add_epilogue(const Epilogue& epilogue, const EpilogueOperands& operands, Kernel& kernel);

}  // namespace chanwise
