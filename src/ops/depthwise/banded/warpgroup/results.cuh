// From a job's sums to the output.
#pragma once

#include "ops/depthwise/banded/warpgroup/products.cuh"
#include "ops/depthwise/epilogue.cuh"

namespace chanwise::depthwise::warpgroup {

/// A lane's results in one of its pieces.
class Results {
 public:
  __device__ Results(const Sums& sums, const Parameters& p, const Job& job, const Finisher& finisher, int which)
      : sums_(sums),
        p_(p),
        finisher_(finisher),
        which_(which),
        piece_(Piece::of_lane(p, job, which)),
        at_(piece_.position(p, job)) {}

  __device__ __forceinline__ void store(Element* output) const {
    u8* first = opaque(reinterpret_cast<u8*>(output + offset_of(p_.geometry.output, at_)));
    const u32 pitch = opaque(static_cast<u32>(p_.geometry.output.spatial[1]) * element_bytes);
    put([&](bool wanted, u32 row, int column, auto packet) {
      store_global_if(wanted, first + u64{row} * pitch + column * element_bytes, packet);
    });
  }

 private:
  // Calls `use(wanted, row, column, packet)` for each pair of results, or for each result.
  template <class Use>
  __device__ __forceinline__ void put(const Use& use) const {
    const int rows[2] = {piece_.rows_in(p_, at_, 0), piece_.rows_in(p_, at_, 1)};
    if (p_.stores_pairs) {
#pragma unroll
      for (int row = 0; row < strip_rows; ++row) use(row < rows[0], row, 0, pair_in(row));
      return;
    }
#pragma unroll
    for (int i = 0; i < 2 * strip_rows; ++i) {
      const int row = i / 2, column = i % 2;
      const Pair pair = pair_in(row);
      const u32 bits = parts == 1 ? pair.get(column) : pair.words[column % parts];
      use(row < rows[column], row, column, Packet<parts>{static_cast<Packet<parts>::Word>(bits)});
    }
  }

  [[nodiscard]] __device__ __forceinline__ Pair pair_in(int row) const {
    const float* own = &sums_[row / GROUP_ROWS][row % GROUP_ROWS][2 * which_];
    const auto result = [&](int column) {
      return FUSED ? finisher_(p_.geometry.scales, own[column], 0, 0) : own[column];
    };
    if (parts == 1) return Pair{narrow_pair<Part>(result(0), result(1))};
    // Otherwise the compiler keeps the sums as integers, and waits for each product in order to move them.
    return pair_of(bits_of_float(opaque(result(0))), bits_of_float(opaque(result(1))));
  }

  const Sums& sums_;
  const Parameters& p_;
  const Finisher& finisher_;
  int which_;
  Piece piece_;
  Position<int> at_;
};

// A float can be too large to split. The results that it has spoilt are taken from the definition.
__device__ inline void store_by_definition(const Parameters& p, const Job& job, const u32 (&spoilt)[2],
                                           const Finisher& finisher, const Element* input, const Element* weight,
                                           Element* output) {
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
    const Piece piece = Piece::of_lane(p, job, which);
    const Position<int> first = piece.position(p, job);
    const u64 rows = which == 0 ? spoilt[0] : spoilt[1];
#pragma unroll 1
    for (int index = 0; rows >> index / 2 != 0; ++index) {
      if ((rows >> index / 2 & 1) == 0 || index / 2 >= piece.rows_in(p, first, index % 2)) continue;
      Position<int> at = first;
      at.spatial[1] += index / 2;
      at.spatial[2] += index % 2;
      store_global(output + offset_of(p.geometry.output, at),
                   narrow<Element>(finisher(p.geometry.scales, filter_at(p.geometry, input, weight, at), 0, 0)));
    }
  }
}

}  // namespace chanwise::depthwise::warpgroup
