// From sums to results: at once, or through the workspace and a second launch if the depth is summed in parts.
//
// A kernel's `Tile` says where its results go: that of a row and a column lies at the sum of their offsets.
#pragma once

#include "ops/dense_conv/gemm/pipeline.cuh"

namespace chanwise::dense_conv::gemm {

struct WorkRange {
  int begin, end;
};

/// Takes the part out of a block's number, which leaves its tile.
__device__ inline WorkRange take_share(const Division& division, int& number) {
  if (!IN_PARTS) return {0, division.depth};
  const int part = division.tiles.quotient(number);
  number -= part * division.tiles.value;
  const int least = division.depth / division.parts, longer = division.depth % division.parts;
  return {part * least + lesser(part, longer), (part + 1) * least + lesser(part + 1, longer)};
}

struct Spot {
  Index offset;
  bool present;
};

/// A lane's share of a patch.
using Quad = Vector<float, 4>;
using Patch = Quad[2];

/// After `store_patch` has traded values, a lane holds four neighbours from this column on.
__device__ inline int first_column(int lane) { return lane % 2 * 8 + lane % 4 / 2 * 4; }

/// `rows` are the lane's upper and lower one. Pairs of lanes trade values, so that stores fill whole sectors.
__device__ __forceinline__ void store_patch(const Division& division, const Patch& patch, const Spot (&rows)[2],
                                            Spot column, Result* results) {
  const bool odd = thread_index() % 2 != 0;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float left = patch[0][2 * row + i], right = patch[1][2 * row + i];
      const float traded = exchange_lanes(odd ? left : right, 1);
      values[i] = odd ? traded : left;
      values[i + 2] = odd ? right : traded;
    }
    if (!rows[row].present || !column.present) continue;
    Result* const address = results + (rows[row].offset + column.offset);
    if constexpr (SCALES) {
      const auto previous = Vector<Result, 4>::load(address, division.beta != 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = division.alpha * values[i] + division.beta * previous.widened(i);
    }
    Vector<Result, 4>::rounded(values).store(address);
  }
}

/// Of the first half of a lane's share; the second is 32 further on.
__device__ inline i64 partial_index(i64 block, int patch, int lane) {
  return (block * tile_patches + patch) * 64 + lane;
}

template <class Tile>
__device__ __forceinline__ void store_sums(const Division& division, const Tile& tile, const ThreadPosition& position,
                                           const Sums& sums, Result* results, Quad* partial) {
  constexpr int row_patches = tile_columns / patch_side;
#pragma unroll
  for (int panel = 0; panel < TEAM_PANELS; ++panel) {
    const int row = position.first_row + panel * panel_side;
    const Spot rows[] = {tile.row(row + position.lane / 4), tile.row(row + position.lane / 4 + 8)};
#pragma unroll
    for (int across = 0; across < row_patches; ++across) {
      const Patch patch = {Quad::rounded(sums[panel][2 * across]), Quad::rounded(sums[panel][2 * across + 1])};
      if constexpr (IN_PARTS) {
        Quad* const to = partial + partial_index(block_index(), row / patch_side * row_patches + across, position.lane);
        store_global(to, patch[0]);
        store_global(to + 32, patch[1]);
      } else {
        store_patch(division, patch, rows, tile.column(across * patch_side + first_column(position.lane)), results);
      }
    }
  }
}

template <class Tile, class Loader>
__device__ __forceinline__ void run(const Division& division, const Tile& tile, Loader& loader, Result* results,
                                    Quad* partial) {
  const ThreadPosition position;
  Sums sums = {};
  sum_steps(loader, position, sums);
  store_sums(division, tile, position, sums, results, partial);
}

/// The second launch: block = one patch; warp = every few of its parts, added in a fixed order.
template <class Tile, class Parameters>
__device__ __forceinline__ void add_parts(const Parameters& p, Result* results, const Quad* partial) {
  const Division& division = p.division;
  const int lane = thread_index() % 32, warp = thread_index() / 32, warps = thread_count() / 32;
  const int number = static_cast<int>(block_index()) / tile_patches;
  const int place = static_cast<int>(block_index()) % tile_patches;
  Patch patch{};
  const auto add = [&](int half, Quad more) {
#pragma unroll
    for (int i = 0; i < 4; ++i) patch[half].words[i] += more[i];
  };
#pragma unroll 4
  for (int part = warp; part < division.parts; part += warps) {
    const Quad* const from = partial + partial_index(i64{part} * division.tiles.value + number, place, lane);
    add(0, load_global(from));
    add(1, load_global(from + 32));
  }
  const auto kept = [&](int owner, int half) { return ((2 * owner + half) * 32 + lane) * int{sizeof(Quad)}; };
  store_shared(kept(warp, 0), patch[0]);
  store_shared(kept(warp, 1), patch[1]);
  sync_block();
  if (warp > 0) return;
  for (int other = 1; other < warps; ++other) {
    add(0, load_shared<Quad>(kept(other, 0)));
    add(1, load_shared<Quad>(kept(other, 1)));
  }
  const Tile tile(p, number);
  const int row = place / (tile_columns / patch_side) * patch_side + lane / 4;
  const int column = place % (tile_columns / patch_side) * patch_side + first_column(lane);
  store_patch(division, patch, {tile.row(row), tile.row(row + 8)}, tile.column(column), results);
}

}  // namespace chanwise::dense_conv::gemm
