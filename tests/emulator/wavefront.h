// AMD's instructions, as a compiled kernel calls them in the test executable. Their lanes are numbered through a
// wavefront, which is one warp or two.
#pragma once

#include "emulator/instructions.h"

#pragma GCC visibility push(default)
namespace chanwise::emulator {

int lane_in_block();
int wavefront_lane();
u64 read_wavefront_lane(u64 value, int source_lane, Site site);

// The rest needs twin lanes.

u64 wavefront_lanes_where(bool value, Site site);
/// `sources` has two bits for each of four lanes. A lane may read only itself or its twin.
int permute_quad(int value, int sources, Site site);
void read_shared_for_warp(void* value, int offset, int bytes, Site site);

/// v_mfma_f32_16x16x16_f16, v_mfma_f32_16x16x16_bf16 or v_mfma_i32_16x16x32_i8, with zeros as its addend.
template <class T, class Sum>
void multiply_wavefront(Sum* sums, Packet<4> a, Packet<4> b, Site site);

/// Where that instruction has its matrices. It starts as AMD's CDNA 2 and CDNA 3 manuals say, and a test may change it.
struct MatrixLayout {
  /// A lane, and which of its values.
  struct Place {
    int lane;
    int item;
  };

  /// A lane holds `items` values of a factor: 4 of 16 bits, or 8 of int8.
  Place (*a)(int row, int k, int items) = [](int row, int k, int items) {
    return Place{16 * (k / items) + row, k % items};
  };
  Place (*b)(int column, int k, int items) = a;
  Place (*sum)(int row, int column) = [](int row, int column) { return Place{16 * (row / 4) + column, row % 4}; };
  bool flushes_subnormals = false;
};

/// This thread's.
MatrixLayout& matrix_layout();

}  // namespace chanwise::emulator
#pragma GCC visibility pop
