// NaNs and Infs in the weight gradient. The zeros around a tile would turn one into NaNs in taps that it never meets.
// So it is taken out of the tile, and its products are added singly. Such a product may be added any number of times.
#pragma once

#include "device/non_finite.cuh"
#include "ops/depthwise/banded/gradient/tile.cuh"

namespace chanwise::depthwise::gradient {

/// The place of the lowest bit that is set, which as a float is its exponent.
__device__ inline int lowest_bit(u32 bits) {
  return static_cast<int>(bits_of_float(static_cast<float>(bits & (0 - bits))) >> 23) - 127;
}

/// One channel of a tile.
class NonFinite {
 public:
  __device__ NonFinite(const Parameters& p, const Pointers& pointers, const Member& member, const Item& item,
                       const Tile& tile, int slot, int own)
      : p_(p),
        pointers_(pointers),
        member_(member),
        item_(item),
        tile_(tile),
        slot_(slot),
        channel_(member.channel(own)),
        totals_(member.totals(p, own)) {}

  /// Those of the split's share of an operand. Returns whether there may be any.
  __device__ bool add_products(bool of_input) const {
    constexpr int batch = 8;  // whose latencies overlap
    const Crew split = member_.splits(p_);
    const bool sums_bias = !of_input && member_.sums_bias(item_);
    bool any = false, settled = false;
    float bias = 0;
#pragma unroll 1
    for (int first = split.member; first - lane_index() < blocks(of_input); first += batch * split.size) {
      u32 found = 0;
#pragma unroll
      for (int i = 0; i < batch; ++i) found |= u32{is_spoilt(block_at(of_input, first + i * split.size))} << i;
      if (lanes_where(found != 0) == 0) continue;
      any = true;
#pragma unroll 1
      for (int i = 0; i < batch; ++i) {
        if (lanes_where((found >> i & 1) != 0) == 0) continue;
        int at[tile_axes] = {};
        const u32 columns = locate(of_input, first + i * split.size, at);
        if (sums_bias) bias = with_bias_terms(bias, at, columns);
        settled = settled || add_products_of_lanes(of_input, at, columns);
      }
      if (settled && (!sums_bias || lanes_where(is_nan(bias)) != 0)) break;
    }
    if (sums_bias) {
#pragma unroll 1
      for (int mask = 1; mask < 32; mask *= 2) bias += exchange_lanes(bias, mask);
      const int total = totals_ + taps.bias_offset();
      if (lane_index() == 0) store_shared(total, load_shared<float>(total) + bias);
    }
    return any;
  }

  __device__ void take_out(bool of_input) const {
    if (of_input && channel_ % MULTIPLIER != 0) return;
    // The split's members divide its share.
    const Crew split = member_.splits(p_);
#pragma unroll 2
    for (int index = split.member + member_.row_set * split.size; index < blocks(of_input);
         index += ROW_SETS * split.size) {
      const int first = offset_of(of_input, index);
      const auto leading = load_shared<Block>(first);
#pragma unroll
      for (int part = 0; part < Split<Element>::parts; ++part) {
        const int offset = first + part * operand(of_input).layout.part_pitch;
        auto block = load_shared<Block>(offset);
#pragma unroll
        for (int i = 0; i < 4; ++i) block.words[i] &= ~non_finite<Part>(leading.words[i]);
        store_shared(offset, block);
      }
    }
  }

 private:
  [[nodiscard]] __device__ const Operand& operand(bool of_input) const { return of_input ? p_.input : p_.gradient; }
  [[nodiscard]] __device__ const Side& side(bool of_input) const { return of_input ? tile_.input : tile_.gradient; }
  [[nodiscard]] __device__ int channel_of(bool of_input) const { return of_input ? channel_ / MULTIPLIER : channel_; }

  // Blocks are numbered as they lie in shared memory, with the gaps between rows, so that the search needs no division.
  [[nodiscard]] __device__ int blocks(bool of_input) const {
    return side(of_input).box.size[slice_axis] * operand(of_input).layout.pitch[slice_axis] / block_bytes;
  }
  [[nodiscard]] __device__ int offset_of(bool of_input, int index) const {
    return slot_ + tile_offset(operand(of_input).layout, channel_of(of_input), 0, 0, 0) + index * block_bytes;
  }
  [[nodiscard]] __device__ Block block_at(bool of_input, int index) const {
    return load_shared_if<block_columns>(index < blocks(of_input), offset_of(of_input, index));
  }

  // Times zero, only a finite number gives zero. That takes one instruction for a word.
  static __device__ bool is_spoilt(const Block& block) {
    u32 probe = 0;
#pragma unroll
    for (const u32 word : block.words) probe = multiply_add_rectified<Part>(word, 0, probe);
    return probe != 0;
  }

  // Sets `at` to a block's place in the box, and returns a bit for each of its columns that is not finite.
  __device__ u32 locate(bool of_input, int index, int (&at)[tile_axes]) const {
    const TileLayout& layout = operand(of_input).layout;
    const int in_slice = index * block_bytes % layout.pitch[slice_axis];
    at[slice_axis] = index * block_bytes / layout.pitch[slice_axis];
    at[row_axis] = in_slice / layout.pitch[row_axis];
    at[column_axis] = in_slice % layout.pitch[row_axis] / unit_bytes<Element>;
    const Box& box = side(of_input).box;
    if (at[row_axis] >= box.size[row_axis] || at[column_axis] >= box.size[column_axis]) return 0;
    const Block block = block_at(of_input, index);
    u32 columns = 0;
#pragma unroll
    for (int i = 0; i < block_columns; ++i) columns |= (non_finite<Part>(block.words[i / 2]) >> i % 2 * 16 & 1) << i;
    return columns;
  }

  // A float's parts do not tell an Inf from a number that is too large for them.
  [[nodiscard]] __device__ float element_at(bool of_input, const int (&at)[tile_axes]) const {
    const TileLayout& layout = operand(of_input).layout;
    const int channel = channel_of(of_input);
    if constexpr (terms > 1)
      return widen(load_global((of_input ? pointers_.input : pointers_.gradient) +
                               side(of_input).offset_of(layout, channel, at)));
    return widen(
        load_shared<Part>(slot_ + tile_offset(layout, channel, at[slice_axis], at[row_axis], at[column_axis])));
  }

  // A finite term comes from a float that is too large for its leading part, and must count once.
  static __device__ float counted(float term, bool counts) { return counts || !is_finite(term) ? term : 0; }

  [[nodiscard]] __device__ float with_bias_terms(float sum, const int* first, u32 columns) const {
    int at[tile_axes] = {first[0], first[1], first[2], first[3]};
    const bool counts = at[row_axis] >= tile_.halo[row_axis] && at[slice_axis] >= tile_.halo[slice_axis];
#pragma unroll 1
    for (; columns != 0 && !is_nan(sum); columns >>= 1, ++at[column_axis])
      sum += columns % 2 == 1 ? counted(element_at(false, at), counts) : 0;
    return sum;
  }

  // These two return whether every total that the tile could still change is NaN, which is final.
  __device__ bool add_products_of_lanes(bool of_input, const int (&own)[tile_axes], u32 columns) const {
#pragma unroll 1
    for (u32 lanes = lanes_where(columns != 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = lowest_bit(lanes);
      int at[tile_axes];
#pragma unroll
      for (int axis = 0; axis < tile_axes; ++axis) at[axis] = static_cast<int>(read_lane(own[axis], lane));
      const int first = at[column_axis];
#pragma unroll 1
      for (u32 rest = read_lane(columns, lane); rest != 0; rest &= rest - 1) {
        at[column_axis] = first + lowest_bit(rest);
        if (add_products_of(of_input, at)) return true;
      }
    }
    return false;
  }

  __device__ bool add_products_of(bool of_input, const int (&at)[tile_axes]) const {
    constexpr int rows = TAP_ROWS / ROW_SETS;
    bool open = false;
#pragma unroll 1
    for (int index = lane_index(); index < TAP_SLICES * rows * TAP_COLUMNS; index += 32) {
      const int row = index / TAP_COLUMNS % rows;
      const int tap[tile_axes] = {index % TAP_COLUMNS, (row / 2 * ROW_SETS + member_.row_set) * 2 + row % 2, 0,
                                  index / (TAP_COLUMNS * rows)};
      const int total = totals_ + taps.total_offset(tap[slice_axis], tap[row_axis], tap[column_axis]);
      if (is_nan(load_shared<float>(total)) || !item_.has_tap(p_, tap[slice_axis], tap[row_axis], tap[column_axis]))
        continue;
      open = add_product(of_input, at, tap, total) || open;
    }
    return lanes_where(open) == 0;
  }

  // A tap that the element does not meet tries its nearest product, so that the first of many NaNs settles them all.
  // Returns whether the total is still a number.
  __device__ bool add_product(bool of_input, const int (&at)[tile_axes], const int (&tap)[tile_axes], int total) const {
    int input[tile_axes] = {}, gradient[tile_axes] = {};
    bool meets = true;
#pragma unroll
    for (int axis = 0; axis < tile_axes; ++axis) {
      if (axis == channel_axis) continue;
      const int stride = axis == column_axis ? COLUMN_STRIDE : 1;
      const int distance = tile_.distance[axis] + tap[axis] * (axis == column_axis ? COLUMN_DILATION : 1);
      const int begin = greater(ceil_div(-distance, stride), 0);
      const int end = lesser(ceil_div(tile_.input.box.size[axis] - distance, stride), tile_.gradient.box.size[axis]);
      if (begin >= end) return false;
      gradient[axis] = lesser(greater(of_input ? floor_div(at[axis] - distance, stride) : at[axis], begin), end - 1);
      input[axis] = gradient[axis] * stride + distance;
      meets = meets && (of_input ? input[axis] : gradient[axis]) == at[axis];
    }
    if (!tile_.input.has(input) || !tile_.gradient.has(gradient)) return true;
    const float sum = load_shared<float>(total) + counted(element_at(true, input) * element_at(false, gradient), meets);
    store_shared(total, sum);
    return !is_nan(sum);
  }

  const Parameters& p_;
  const Pointers& pointers_;
  const Member& member_;
  const Item& item_;
  const Tile& tile_;
  int slot_;
  int channel_;
  int totals_;
};

/// All multipliers take part.
__device__ inline void take_out_non_finite(const Parameters& p, const Pointers& pointers, const Member& member,
                                           const Item& item, int index, const Ring::Place& slot) {
  const Tile tile(p, item, index);
  wait_barrier(slot.full, slot.phase);
  sync_warp();  // Other lanes have added to the totals.
  u32 found = 0;
#pragma unroll 1
  for (int i = 0; i < 2 * WARP_CHANNELS && member.channel(i / 2) < item.channels; ++i)
    found |= u32{NonFinite(p, pointers, member, item, tile, slot.offset, i / 2).add_products(i % 2 == 0)} << i;
  sync_warps(1, p.multipliers);
#pragma unroll 1
  for (int i = 0; found >> i != 0; ++i) {
    if ((found >> i & 1) != 0) NonFinite(p, pointers, member, item, tile, slot.offset, i / 2).take_out(i % 2 == 0);
  }
  sync_warps(1, p.multipliers);
}

/// The same as a call, so that none of its work is hoisted into registers that the products need.
__device__ __noinline__ void call_take_out_non_finite(const Parameters& p, Pointers pointers, int warp, int item_index,
                                                      int index, int number) {
  take_out_non_finite(p, pointers, Member(p, warp), Item(p, item_index), index, p.ring[number]);
}

}  // namespace chanwise::depthwise::gradient
