// Loads rows of 16-bit elements that cannot be copied as they are, because they start within a word. A thread takes a
// block of 8 columns from the two aligned vectors around it, and shifts it into place.
#pragma once

#include "device/tile_copy.cuh"

namespace chanwise {

/// One of a tile's blocks, which are numbered as they lie in the tensor.
struct RowBlock {
  i64 source;  // in elements
  int offset;
  int columns;  // that exist, or less than 0 if the block lies outside the box

  __device__ RowBlock(const TileLayout& layout, const BlockCounts& counts, const Box& box, i64 origin, int index) {
    const u32 column = counts.blocks.take_from(index) * block_columns;
    const int row = counts.rows.take_from(index);
    const int channel = counts.channels.take_from(index);
    source = origin + column + static_cast<u32>(row) * layout.stride[row_axis] +
             static_cast<u32>(channel) * layout.stride[channel_axis] +
             static_cast<u32>(index) * layout.stride[slice_axis];
    offset = layout.offset + channel * layout.pitch[channel_axis] + index * layout.pitch[slice_axis] +
             row * layout.pitch[row_axis] + 2 * static_cast<int>(column);
    const int left = box.size[column_axis] - static_cast<int>(column);
    const bool in_box =
        left > 0 && row < box.size[row_axis] && channel < box.size[channel_axis] && index < box.size[slice_axis];
    columns = box.missing > 0 && row + 1 == box.size[row_axis] ? greater(left - box.missing, 0) : left;
    if (!in_box) columns = -1;
  }

  /// Whether both its vectors lie in the tensor.
  [[nodiscard]] __device__ bool is_inner(const BlockCounts& counts) const {
    return static_cast<u64>(source - counts.first_inner) < counts.inner;
  }
};

// The block that starts `shift` bytes into the words, with zeros after its columns.
__device__ __forceinline__ Packet<block_columns> shifted_block(u32 (&words)[8], int shift, int columns) {
#pragma unroll
  for (int distance = 2; distance > 0; --distance) {
#pragma unroll
    for (int i = 0; i < 4 + distance; ++i) words[i] = (shift & 4 * distance) != 0 ? words[i + distance] : words[i];
  }
  const int absent_bits = 16 * lesser(block_columns - columns, block_columns);
  Packet<block_columns> block;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto word = static_cast<u32>((u64{words[i + 1]} << 32 | words[i]) >> 8 * (shift & 2));
    block.words[i] = word & static_cast<u32>(u64{~0U} >> lesser(greater(absent_bits - 32 * (3 - i), 0), 32));
  }
  return block;
}

/// The columns have stride 1, and the tile has no gaps between channels. `origin` is added to `tensor`.
template <class T>
__device__ inline void load_rows(const TileLayout& layout, const BlockCounts& counts, const Box& box, const T* tensor,
                                 i64 origin, Crew crew, int slot) {
  static_assert(sizeof(T) == 2);
  constexpr int in_flight = 4;
  const int blocks = box.size[slice_axis] * counts.channels.value * counts.rows.value * counts.blocks.value;
  origin += box.first[column_axis] + box.first[row_axis] * layout.stride[row_axis] +
            box.first[channel_axis] * layout.stride[channel_axis] + box.first[slice_axis] * layout.stride[slice_axis];
  bool meets_ends = false;
#pragma unroll 1
  for (int first = crew.member; first < blocks; first += in_flight * crew.size) {
    u32 words[in_flight][8];
    int offsets[in_flight], columns[in_flight], shifts[in_flight];
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      const RowBlock block(layout, counts, box, origin, first + i * crew.size);
      const bool wanted = block.columns > 0 && block.is_inner(counts);
      const auto address = reinterpret_cast<u64>(tensor + block.source);
      meets_ends |= block.columns > 0 && !wanted;
      offsets[i] = slot + block.offset;
      columns[i] = block.columns;
      shifts[i] = static_cast<int>(address);
#pragma unroll
      for (int vector = 0; vector < 2; ++vector) {
        const auto packet =
            load_global_if<8>(wanted, reinterpret_cast<const Packet<8>*>(address & -u64{block_bytes}) + vector);
#pragma unroll
        for (int word = 0; word < 4; ++word) words[i][4 * vector + word] = packet.words[word];
      }
    }
    // Without these branches, the compiler waits for a block before it loads the next.
#pragma unroll
    for (int i = 0; i < in_flight; ++i) {
      if (first + i * crew.size >= blocks) break;
      store_shared_if(columns[i] >= 0, offsets[i], shifted_block(words[i], shifts[i], columns[i]));
    }
  }
#pragma unroll 1
  for (int index = crew.member; meets_ends && index < blocks; index += crew.size) {
    const RowBlock block(layout, counts, box, origin, index);
    if (block.columns <= 0 || block.is_inner(counts)) continue;
    Packet<1> elements[block_columns];
#pragma unroll
    for (int i = 0; i < block_columns; ++i)
      elements[i] = load_global_if<1>(i < block.columns, tensor + block.source + i);
    store_shared(slot + block.offset, column_of(elements, 0));
  }
}

}  // namespace chanwise
