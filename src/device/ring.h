// A ring of slots in shared memory, which some warps fill and others empty. Its items are numbered from 0 on.
#pragma once

#include "device/arithmetic.h"

namespace chanwise {

struct Ring {
  /// Each slot has two barriers, each of which ends a phase for each item.
  static constexpr int barrier_bytes = 16;

  struct Place {
    int offset;
    int full;
    int empty;
    int phase;
  };

  int offset = 0;
  int slot_bytes = 0;
  Divisor slots;
  int barriers = 0;  // their offset

  [[nodiscard]] constexpr Place at(int slot, int phase = 0) const {
    const int full = barriers + slot * barrier_bytes;
    return {offset + slot * slot_bytes, full, full + barrier_bytes / 2, phase};
  }
  [[nodiscard]] constexpr Place operator[](int item) const {
    const int slot = slots.take_from(item);
    return at(slot, item);
  }
};

}  // namespace chanwise
