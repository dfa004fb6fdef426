// The warps that fill the ring of the Gram product. They copy vectors as they lie in the tensor, and transpose them in
// place, so that a block holds one pixel of 8 images. A tile's halves are twice 8 images, or the parts of 8 images'
// floats. Each warp transposes what it has copied itself.
#pragma once

#include "device/non_finite.cuh"
#include "device/tile_copy.cuh"
#include "ops/depthwise/banded/gradient/gram/diagonals.cuh"
#include "ops/depthwise/banded/gradient/gram/gram_parameters.h"

namespace chanwise::depthwise::gradient::gram {

using Part = Split<Element>::Part;
using Block = Packet<block_columns>;

inline constexpr int parts = Split<Element>::parts;
inline constexpr int tile_images = pieces / parts;
inline constexpr int vector_elements = block_bytes / sizeof(Element);

struct Item {
  int part;
  int first_channel;
  int first_image;
  int end_image;

  __device__ Item(const Parameters& p, int index)
      : part(index),
        first_channel(p.channel_groups.take_from(part) * CHANNELS),
        first_image(part * p.run),
        end_image(lesser(first_image + p.run, p.images)) {}
};

/// Turns four pairs of floats into pairs of their leading parts, and of their remainders.
__device__ __forceinline__ void split_pairs(u32 (&first)[4], u32 (&second)[4]) {
  u32 leading[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) leading[i] = narrow_pair<Part>(float_of_bits(first[i]), float_of_bits(second[i]));
  // The largest floats must not round to an infinity, and that must be all in the remainder.
  if (any_non_finite<Part>(leading)) {
    const auto lead = [](u32 bits) { return bits_of_float(Split<float>::finite_lead(float_of_bits(bits))); };
    const auto is_large = [](u32 bits) { return bits << 1 >= 0xfe000000; };
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      leading[i] = join_halves(is_large(first[i]) ? lead(first[i]) : leading[i] << 16,
                               is_large(second[i]) ? lead(second[i]) : leading[i], 1);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    second[i] = narrow_pair<Part>(float_of_bits(first[i]) - widen_field<Part>(leading[i], 0),
                                  float_of_bits(second[i]) - widen_field<Part>(leading[i], 1));
    first[i] = leading[i];
  }
}

/// An operand whose columns are innermost. An image's planes are one run, which may start within a vector.
template <int Pixels>
class Runs {
 public:
  __device__ Runs(const Parameters& p, const Operand& operand, const Item& item)
      : operand_(operand),
        first_(item.first_channel * Pixels - lead(item)),
        vectors_(ceil_div(lesser(item.first_channel + CHANNELS, static_cast<int>(p.sums.filters)) * Pixels - first_,
                          vector_elements)) {}

  /// The blocks before the first channel's.
  static __device__ int lead(const Item& item) { return item.first_channel * Pixels & (vector_elements - 1); }

  /// Eight lanes take a line of the cache.
  __device__ __forceinline__ void start(const Element* tensor, int images, int slot, Crew crew) const {
    const int own = lane_index() % unit_vectors, first_image = lane_index() / unit_vectors;
    int unit = crew.member / 32;
    const Element* source =
        tensor + first_image * operand_.image_stride + (first_ + (unit * unit_vectors + own) * vector_elements);
#pragma unroll 1
    for (; unit * unit_vectors + own < round_up(vectors_, 4 * parts);
         unit += crew.size / 32, source += crew.size / 32 * unit_vectors * vector_elements) {
#pragma unroll
      for (int i = 0; i < tile_images; i += 4) {
        copy_async<block_bytes>(start_of(slot, unit, i * parts / 8) + waiting_place(unit, first_image + i % 8, own),
                                source + i * operand_.image_stride,
                                unit * unit_vectors + own < vectors_ && first_image + i < images);
      }
    }
  }

  __device__ __forceinline__ void finish(int slot, Crew crew) const {
    const int row = lane_index() % 8, block = lane_index() / 8;
#pragma unroll 2
    for (int unit = crew.member / 32; unit * unit_vectors < vectors_; unit += crew.size / 32) {
      // Each load takes four blocks of a half, or in float32 one of the two vectors of four blocks.
      const bool has_more = parts == 1 && is_whole(unit);
      u32 words[4][4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = parts == 1 ? i % 2 : row / 4, vector = parts == 1 ? i / 2 * 4 + block : 2 * block + i;
        if (i < 2 || has_more)
          load_matrices<false>(words[i], start_of(slot, unit, half) + waiting_place(unit, row, vector));
      }
      if constexpr (parts > 1) split_pairs(words[0], words[1]);
      sync_warp();
      const int pixel = block * block_columns + (parts == 1 ? row : row / 2 + row % 2 * 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (i < 2 || has_more)
          store_matrices<true>(start_of(slot, unit, i % 2) + (i / 2 * 4 * block_columns + pixel) * block_bytes,
                               words[i]);
      }
    }
  }

 private:
  // The last unit of 16-bit elements may have only half its vectors.
  [[nodiscard]] __device__ bool is_whole(int unit) const { return parts > 1 || unit * unit_vectors + 4 < vectors_; }

  [[nodiscard]] __device__ int start_of(int slot, int unit, int half) const {
    return slot + operand_.offset + half * operand_.half_pitch + unit * (unit_vectors / parts * bank_bytes);
  }

  // In its half. A copy only fetches whole sectors if an image's vectors stay together, and each image has them in
  // another order, so that a matrix has no bank twice.
  [[nodiscard]] __device__ int waiting_place(int unit, int image, int vector) const {
    return is_whole(unit) ? image % (8 / parts) * bank_bytes + (vector ^ image) * block_bytes
                          : image * (bank_bytes / 2) + (vector ^ image / 2) * block_bytes;
  }

  const Operand& operand_;
  int first_;
  int vectors_;
};

/// An operand whose channels are innermost. A lane takes a pixel, and its 8 images wait in the blocks that they become.
template <int Pixels>
class Vectors {
 public:
  __device__ Vectors(const Parameters& /*p*/, const Operand& operand, const Item& item)
      : operand_(operand), first_(item.first_channel) {}

  static __device__ int lead(const Item& /*item*/) { return 0; }

  __device__ __forceinline__ void start(const Element* tensor, int images, int slot, Crew crew) const {
#pragma unroll 1
    for (int index = crew.member; index < groups * Pixels; index += crew.size) {
      const int group = groups == 1 || index < Pixels ? 0 : 1, pixel = index - group * Pixels;
      const Element* source = tensor + 8 * group * operand_.image_stride + (pixel * operand_.pixel_stride + first_);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        copy_async<block_bytes>(offset_of(slot, index, i), source + i * operand_.image_stride, 8 * group + i < images);
    }
  }

  __device__ __forceinline__ void finish(int slot, Crew crew) const {
#pragma unroll 1
    for (int index = crew.member; index < groups * Pixels; index += crew.size) {
      Block images[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) images[i] = load_shared<Block>(offset_of(slot, index, i));
#pragma unroll
      for (int channel = 0; channel < CHANNELS; ++channel) {
        Block blocks[2];
        if constexpr (parts == 1) {
          blocks[0] = column_of(images, channel);
        } else {
#pragma unroll
          for (int i = 0; i < 8; ++i) blocks[i % 2].words[i / 2] = images[i].words[channel];
          split_pairs(blocks[0].words, blocks[1].words);
        }
#pragma unroll
        for (int part = 0; part < parts; ++part)
          store_shared(offset_of(slot, index, part * CHANNELS + channel), blocks[part]);
      }
    }
  }

 private:
  static constexpr int groups = tile_images / 8;

  [[nodiscard]] __device__ int offset_of(int slot, int index, int block) const {
    return slot + operand_.offset + (index + (index < Pixels ? 0 : 7 * Pixels) + block * Pixels) * block_bytes;
  }

  const Operand& operand_;
  int first_;
};

using Input = Choose<CHANNELS_LAST, Vectors<INPUT_ROWS * INPUT_COLUMNS>, Runs<INPUT_ROWS * INPUT_COLUMNS>>;
using Gradient = Choose<CHANNELS_LAST, Vectors<OUTPUT_ROWS * OUTPUT_COLUMNS>, Runs<OUTPUT_ROWS * OUTPUT_COLUMNS>>;

__device__ __forceinline__ void load_tiles(const Parameters& p, const Element* inputs, const Element* gradients,
                                           int warp) {
  const int team = p.crews.take_from(warp);
  const Crew crew{32 * warp + lane_index(), 32 * p.crew_warps};
  int number = 0;
#pragma unroll 1
  for (auto index = static_cast<int>(block_index()); index < p.items; index += block_count()) {
    const Item item(p, index);
    const Input input(p, p.input, item);
    const Gradient gradient(p, p.gradient, item);
#pragma unroll 1
    for (int image = item.first_image; image < item.end_image; image += tile_images, ++number) {
      if (int rest = number; p.crews.take_from(rest) != team) continue;
      const Ring::Place slot = p.ring[number];
      wait_barrier(slot.empty, slot.phase - 1);
      input.start(inputs + image * p.input.image_stride, item.end_image - image, slot.offset, crew);
      commit_copies();
      gradient.start(gradients + image * p.gradient.image_stride, item.end_image - image, slot.offset, crew);
      commit_copies();
      wait_copies<1>();
      sync_warp();
      input.finish(slot.offset, crew);
      wait_copies<0>();
      sync_warp();
      gradient.finish(slot.offset, crew);
      if constexpr (PAIRED) publish_shared();
      sync_warp();
      if (lane_index() == 0) arrive(slot.full);
    }
  }
}

}  // namespace chanwise::depthwise::gradient::gram
