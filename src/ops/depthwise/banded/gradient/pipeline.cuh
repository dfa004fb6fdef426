// weight[c, r, s] = sum over n, i, j of gradient[n, c, i, j] * input[n, c, row(i, r), column(j, s)], summed in float.
//
// A block stays on its multiprocessor, and its warps wait only for the slot that they need next:
//
//   loaders -> a ring of tiles of both operands -> multipliers, whose sums stay in registers while the tiles go by
//
// band.cu and shifts.cu are two ways to multiply. Work is shared out in turns, so the order of each sum is fixed.
//
// Tiles:  block = one item after another: a group of taps of a few channels, over a run of tiles.
// Limits: 16-bit elements, or floats split in two.
#pragma once

#include "ops/depthwise/banded/gradient/loaders.cuh"
#include "ops/depthwise/banded/gradient/non_finite.cuh"
#include "ops/shared/partial_sums.cuh"

namespace chanwise::depthwise::gradient {

/// Tensor cores truncate as they add, which loses about 2^-25 of a sum each time. So sums are moved from the registers
/// to the totals after the tile that makes them this long.
inline constexpr int longest_sum = terms > 1 ? 256 : 1024;

__device__ __forceinline__ void clear(float& sum) { sum = 0; }
template <class T, int Count>
__device__ __forceinline__ void clear(T (&sums)[Count]) {
#pragma unroll
  for (T& sum : sums) clear(sum);
}

/// The sum of the gradient is its product with ones.
__device__ inline void add_bias(const Parameters& p, const Member& member, const Tile& tile, int slot, int own) {
  const u32 one = narrow_pair<Part>(1, 1);
  const u32 ones[4] = {one, one, one, one};
  float sums[4] = {};
  for_each_block(p.gradient, tile.gradient.box, member.channel(own), member.splits(p),
                 [&](const int* at, int offset, bool present) {
                   present = present && at[row_axis] >= tile.halo[row_axis] && at[slice_axis] >= tile.halo[slice_axis];
#pragma unroll
                   for (int part = 0; part < Split<Element>::parts; ++part) {
                     const Block block =
                         load_shared_if<block_columns>(present, slot + offset + part * p.gradient.layout.part_pitch);
                     multiply_16<Part>(sums, ones, block.words[0], block.words[1]);
                     multiply_16<Part>(sums, ones, block.words[2], block.words[3]);
                   }
                 });
  float sum = sums[0] + sums[1];
  sum += exchange_lanes(sum, 1);
  sum += exchange_lanes(sum, 2);
  const int total = member.totals(p, own) + taps.bias_offset();
  if (lane_index() == 0) store_shared(total, load_shared<float>(total) + sum);
}

__device__ inline Packet<2> packet_of(float value) { return {{bits_of_float(value)}}; }
template <class T>
__device__ inline Packet<1> packet_of(T value) {
  return {{value.bits}};
}

/// One of the results that a team has totals for.
struct Result {
  static constexpr int columns = FOLDED ? fold_columns : TAP_COLUMNS;
  static constexpr int count = TAP_SLICES * TAP_ROWS * columns;

  int tap[3];
  int offset;  // of its total
  bool exists;
  bool has_copy = false;  // Of a folded row's last 16 taps, all but the first have one in the next row.

  Result() = default;
  __device__ Result(const Parameters& p, const Item& item, u32 index) {
    const int slice = VOLUMES ? index / (TAP_ROWS * columns) : 0, row = index / columns - slice * TAP_ROWS;
    const int column = index % columns;
    if constexpr (FOLDED) {
      tap[0] = tap[1] = 0;
      tap[2] = (item.first_tap[1] + row + 1) * fold_columns + column - 1 + p.fold_origin;
      offset = taps.total_offset(0, row, fold_columns + column - 1 + p.columns.lead);
      exists = index < count && row < p.rows.group_step && is_below(tap[2], static_cast<int>(p.sums.taps));
      has_copy = exists && column > 0;
    } else {
      tap[0] = item.first_tap[0] + slice * slice_pace.tap_step();
      tap[1] = item.first_tap[1] + row * row_pace.tap_step();
      tap[2] = item.first_tap[2] + column;
      offset = taps.total_offset(slice, row, column);
      exists = index < count && item.has_tap(p, slice, row, column);
    }
  }
};

// Adds up the splits' totals of a channel, and stores them. Returns whether they were finite.
__device__ inline bool store_totals(const Parameters& p, const Gradients& to, const Member& member, const Item& item,
                                    int own) {
  constexpr int batch = 4;  // whose latencies overlap
  constexpr int split_pitch = WARP_CHANNELS * taps.total_bytes();
  const FilterSums& sums = p.sums;
  const int filter = item.first_channel + member.channel(own),
            first_total = member.team_totals(p) + own * taps.total_bytes();
  Element* const weight = to.weight + sums.first_tap + filter * sums.filter_stride;
  float* const partial = to.partial + (item.part * sums.filters + filter) * sums.results;
  const auto total_if = [](bool wanted, int offset) {
    return float_of_bits(load_shared_if<2>(wanted, offset).words[0]);
  };
  float probe = 0;
#pragma unroll 1
  for (int first = 32 * member.rank + lane_index(); first < Result::count; first += batch * 32 * p.team.value) {
    Result results[batch];
    float totals[batch] = {};
#pragma unroll
    for (int i = 0; i < batch; ++i) results[i] = {p, item, static_cast<u32>(first + i * 32 * p.team.value)};
#pragma unroll 1
    for (int split = 0; split < p.splits.value; ++split) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int offset = first_total + split * split_pitch + results[i].offset;
        totals[i] += total_if(results[i].exists, offset);
        if constexpr (FOLDED)
          totals[i] += total_if(results[i].has_copy, offset + taps.total_pitch() - 4 * fold_columns);
      }
    }
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const auto& [slice, row, column] = results[i].tap;
      probe += totals[i] * 0;
      store_global_if(results[i].exists && sums.parts > 1,
                      partial + ((slice * p.rows.taps + row) * p.columns.taps + column), packet_of(totals[i]));
      store_global_if(results[i].exists && sums.parts == 1,
                      weight + (slice * sums.tap_strides[0] + row * sums.tap_strides[1] + column * sums.tap_strides[2]),
                      packet_of(narrow<Element>(totals[i])));
    }
  }
  if (member.rank == 0 && lane_index() == 0 && item.sums_bias) {
    float total = 0;
#pragma unroll 1
    for (int split = 0; split < p.splits.value; ++split)
      total += load_shared<float>(first_total + split * split_pitch + taps.bias_offset());
    probe += total * 0;
    if (sums.parts > 1) store_global(partial + sums.taps, total);
    if (sums.parts == 1) store_global(to.bias + filter * sums.bias_stride, narrow<Element>(total));
  }
  return probe == 0;
}

// Returns whether the results were finite. If they were not, the block comes again, and is `careful`.
template <class Products>
__device__ inline bool multiply_tiles(const Parameters& p, const Pointers& pointers, const Gradients& to, int warp,
                                      int& number, bool careful) {
  const Member member(p, warp);
  // Beside an inlined careful pass, what seldom runs works its places out anew, so that they take no registers.
  const auto anew = [&] { return Products::calls_out ? member : Member(p, first_lane(warp)); };
  bool finite = true;
#pragma unroll 1
  for (auto item_index = static_cast<int>(block_index()); item_index < p.items; item_index += block_count()) {
    const Item item(p, item_index);
#pragma unroll 2
    for (int at = 32 * member.rank + lane_index(); 8 * at < p.splits.value * WARP_CHANNELS * taps.total_bytes();
         at += 32 * p.team.value) {
      store_shared(member.team_totals(p) + 8 * at, Packet<4>{});
    }
    member.sync_team(p);

    Products products(p, member);
#pragma unroll 1
    for (int index = item.first_tile; index < item.end_tile;) {
      // No sums are in the registers here, so this has them all.
      if constexpr (Products::calls_out) {
        if (careful) call_take_out_non_finite(p, pointers, warp, item_index, index, number);
      } else {
        if (careful) take_out_non_finite(p, pointers, member, item, index, p.ring[number]);
      }
      products.start();
      int length = 0;
#pragma unroll 1
      do {
        const Ring::Place slot = p.ring[number++];
        const Tile tile(p, item, index++);
        wait_barrier(slot.full, slot.phase);
        if (member.channel(0) < item.channels) {
          products.add(tile, slot.offset, length);
#pragma unroll 1
          for (int own = 0; member.sums_bias(item) && own < WARP_CHANNELS; ++own)
            add_bias(p, anew(), tile, slot.offset, own);
        }
        sync_warp();
        if (lane_index() == 0) arrive(slot.empty);
      } while (!careful && length < longest_sum && index < item.end_tile);
      products.keep();
    }
    member.sync_team(p);
#pragma unroll 1
    for (int own = 0; own < WARP_CHANNELS && member.channel(own) < item.channels; ++own)
      finite = store_totals(p, to, anew(), item, own) && finite;
    member.sync_team(p);
  }
  return finite;
}

template <class Products>
__device__ __forceinline__ void run_pipeline(const Parameters& p, const Pointers& pointers, const Gradients& to) {
  const int warp = first_lane(thread_index() >> 5);
  if (thread_index() < p.ring.slots.value) {
    init_barrier(p.ring[thread_index()].full, p.crew_warps * (arrives_after_copies ? 33 : 1));
    init_barrier(p.ring[thread_index()].empty, p.multipliers);
  }
  store_zeros(zero_bytes);
  sync_block();

  int number = 0;
#pragma unroll 1
  for (bool careful = false;; careful = true) {
    bool finite = true;
    if (warp < p.multipliers) {
      finite = multiply_tiles<Products>(p, pointers, to, warp, number, careful);
    } else {
      Loader(p, pointers, warp - p.multipliers).load_tiles(number);
    }
    // Without `first_lane` the compiler takes the whole loop to be divergent.
    if (careful || first_lane(sync_block_any(!finite)) == 0) return;
  }
}

}  // namespace chanwise::depthwise::gradient
