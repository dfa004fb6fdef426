// The warps that fill the weight gradient's ring. Only they know the tensors' layouts, and the stages of
// ../../stages.h. Those rewrite a tile once it has arrived, so they hold up no copy.
#pragma once

#include "device/load.cuh"
#include "device/tile_in_place.cuh"
#include "device/tile_rows.cuh"
#include "ops/depthwise/banded/gradient/tile.cuh"

namespace chanwise::depthwise::gradient {

inline constexpr bool waits_for_copies = IN_PLACE || PROLOGUE || NORM_GRADIENT;
inline constexpr bool arrives_after_copies =
    !waits_for_copies && terms == 1 && (INPUT_GRAIN == any_grain || GRADIENT_GRAIN == any_grain);

class Loader {
 public:
  __device__ Loader(const Parameters& p, const Pointers& pointers, int warp)
      : p_(p),
        pointers_(pointers),
        team_(p.crews.take_from(warp)),
        crew_{32 * warp + lane_index(), 32 * p.crew_warps} {}

  /// `number` counts the block's tiles.
  __device__ __forceinline__ void load_tiles(int& number) const {
#pragma unroll 1
    for (auto item_index = static_cast<int>(block_index()); item_index < p_.items; item_index += block_count()) {
      const Item item(p_, item_index);
#pragma unroll 1
      for (int index = item.first_tile; index < item.end_tile; ++index, ++number) {
        if (int rest = number; p_.crews.take_from(rest) != team_) continue;
        const Tile tile(p_, item, index);
        const Ring::Place slot = p_.ring[number];
        wait_barrier(slot.empty, slot.phase - 1);
        load(item, tile, slot.offset);
        if constexpr (arrives_after_copies) arrive_after_copies(slot.full);
        sync_warp();
        if (lane_index() == 0) arrive(slot.full);
      }
    }
  }

 private:
  static constexpr int gradient_tiles = NORM_GRADIENT ? 2 : 1;  // the saved output follows, and lies alike

  __device__ __forceinline__ void load(const Item& item, const Tile& tile, int slot) const {
    start<INPUT_INNERMOST, INPUT_GRAIN>(p_.input, tile.input, pointers_.input, slot);
#pragma unroll 1
    for (int i = 0; i < gradient_tiles; ++i) {
      start<GRADIENT_INNERMOST, GRADIENT_GRAIN>(p_.gradient, tile.gradient,
                                                i == 0 ? pointers_.gradient : pointers_.saved_output,
                                                slot + i * p_.saved_distance);
    }
    if constexpr (waits_for_copies) {
      wait_copies<gradient_tiles>();
      finish<INPUT_GRAIN>(p_.input, tile.input.box, slot, 1);
      if constexpr (PROLOGUE) apply_prologue(tile.input.box, slot);
      wait_copies<0>();
      finish<GRADIENT_GRAIN>(p_.gradient, tile.gradient.box, slot, gradient_tiles);
      if constexpr (NORM_GRADIENT) apply_norm_gradient(item, tile.gradient, slot);
    }
  }

  template <int Innermost, int Grain>
  __device__ __forceinline__ void start(const Operand& operand, const Side& side, const Element* tensor,
                                        int slot) const {
    if constexpr (IN_PLACE) {
      start_tile<Grain>(operand.layout, side.box, tensor + side.origin, crew_, slot);
    } else if constexpr (Grain == loose_grain) {
      load_rows(operand.layout, operand.counts, side.box, tensor, side.origin, crew_, slot);
    } else {
      load_tile<Innermost, Grain, 0>(operand.layout, side.box, tensor + side.origin, crew_, slot);
    }
    if constexpr (waits_for_copies) commit_copies();
  }

  template <int Grain>
  __device__ __forceinline__ void finish(const Operand& operand, const Box& box, int slot, int tiles) const {
    sync_crew();
    if constexpr (IN_PLACE) {
#pragma unroll 1
      for (int i = 0; i < tiles; ++i)
        finish_tile<Grain, Element>(operand.layout, box, crew_, slot + i * p_.saved_distance);
      if constexpr (PROLOGUE || NORM_GRADIENT) sync_crew();
    }
  }

  __device__ void sync_crew() const { sync_warps(2 + team_, p_.crew_warps); }

  [[nodiscard]] __device__ float number_of(const float* table, int row, int channel) const {
    return load_global(table + (row * static_cast<int>(p_.sums.filters) + channel));
  }

  // Each element becomes `change(element, saved, present)`, which must be 0 unless it is present, where `change` is
  // `change_of(channel)`.
  template <bool ReadsSaved, class ChangeOf>
  __device__ __forceinline__ void rewrite(const Operand& operand, const Box& box, int slot,
                                          const ChangeOf& change_of) const {
    const BlockCounts& counts = operand.counts;
    const int blocks = box.size[slice_axis] * counts.channels.value * counts.rows.value * counts.blocks.value;
#pragma unroll 2
    for (int index = crew_.member; index < blocks; index += crew_.size) {
      int slice = index;
      const int column = counts.blocks.take_from(slice) * block_columns;
      const int row = counts.rows.take_from(slice), channel = counts.channels.take_from(slice);
      const auto change = change_of(box.first[channel_axis] + lesser(channel, box.size[channel_axis] - 1));
      const bool present =
          column < box.size[column_axis] && row < box.size[row_axis] && channel < box.size[channel_axis];
      const bool is_cut = FOLDED && row + 1 == box.size[row_axis] && box.missing > 0;
      const int columns = box.size[column_axis] - column - (is_cut ? box.missing : 0);
      const int offset = slot + tile_offset(operand.layout, channel, slice, row, column);
      Block block = load_shared_if<block_columns>(present, offset);
      const Block saved = ReadsSaved ? load_shared_if<block_columns>(present, offset + p_.saved_distance) : Block{};
      const auto changed = [&](int word, int half) {
        return change(widen_field<Part>(block.words[word], half), widen_field<Part>(saved.words[word], half),
                      2 * word + half < columns);
      };
#pragma unroll
      for (int word = 0; word < 4; ++word) block.words[word] = narrow_pair<Part>(changed(word, 0), changed(word, 1));
      store_shared_if(present, offset, block);
    }
  }

  __device__ __forceinline__ void apply_prologue(const Box& box, int slot) const {
    rewrite<false>(p_.input, box, slot, [&](int channel) {
      const Load<float, ACTIVATION_BEFORE, true> norm{number_of(pointers_.before, scale_row, channel),
                                                      number_of(pointers_.before, shift_row, channel)};
      return [norm](float x, float /*saved*/, bool present) { return norm.padded(x, present); };
    });
  }

  // The first group of taps meets every output, and stores the result for the input's gradient.
  __device__ __forceinline__ void apply_norm_gradient(const Item& item, const Side& side, int slot) const {
    rewrite<true>(p_.gradient, side.box, slot, [&](int channel) {
      return NormGradientLoad<float, ACTIVATION_AFTER, CORRECTED>{
          {number_of(pointers_.after, scale_row, channel), number_of(pointers_.after, shift_row, channel)},
          CORRECTED ? number_of(pointers_.correction, slope_row, channel) : 0,
          CORRECTED ? number_of(pointers_.correction, offset_row, channel) : 0};
    });
    if (!item.is_first_group) return;
    sync_crew();
    store_tile<GRADIENT_INNERMOST, KEPT_GRAIN>(p_.kept, side.box, pointers_.kept_gradient + side.origin, crew_, slot);
  }

  const Parameters& p_;
  const Pointers& pointers_;
  int team_;
  Crew crew_;
};

}  // namespace chanwise::depthwise::gradient
