// What the two marches share: a block's place in the sheet, the copies of its rows, and their way into matrices.
//
// Constants: ROW_TAPS
//            WARP_CHANNELS, REACH  the Form
//            tensor_maps           if there are any, the copy engine moves the rows. Otherwise all threads do.
//            STAGES                in the ring
//            LAG                   by how many steps a warp may be ahead of the last
#pragma once

#include "device/non_finite.cuh"
#include "device/pipeline.cuh"
#include "ops/depthwise/banded_last/march_parameters.h"
#include "ops/depthwise/definition.cuh"

namespace chanwise::depthwise::last {

inline constexpr bool has_boxes = tensor_maps > 0;
inline constexpr Form form{WARP_CHANNELS, REACH};
inline constexpr int warp_channels = WARP_CHANNELS;
inline constexpr int block_channels = form.block_channels();
inline constexpr int pixel_bytes = form.pixel_bytes();
inline constexpr int piece_bytes = form.piece_bytes();
inline constexpr int output_strip_bytes = form.strip_bytes(strip_pieces);
inline constexpr int output_row_bytes = strips * output_strip_bytes;
inline constexpr int most_column_taps = REACH == 2 ? most_taps : warp_channels == 4 ? piece_columns : piece_columns + 1;

using Pixel = Packet<warp_channels>;

/// Zeros in a matrix spread a NaN or Inf. A block that meets one goes over its outputs again with ordinary arithmetic,
/// a *patch* of so many at a time, with a lane for each channel.
inline constexpr int patch_columns = 4;
inline constexpr int piece_patches = piece_columns / patch_columns;

__device__ inline int lane_index() { return thread_index() & 31; }
__device__ inline int warp_index() { return thread_index() >> 5; }
/// The compiler knows that all lanes have this one.
__device__ inline u32 uniform_warp_index() { return read_lane(warp_index(), 0); }

__device__ inline float element_if(bool present, const Element* address) {
  return widen(Element{load_global_if<1>(present, address).words[0]});
}

/// Where a warp's channels of a pixel lie in a stage, if the row of its piece starts at `piece`.
__device__ inline int place_of(int piece, int column) {
  return swizzled(piece + column * pixel_bytes + warp_index() * int{sizeof(Pixel)}, pixel_bytes);
}

// A block's pieces are numbered in turn from its two strips.
__device__ inline bool is_used(const March& p, int piece) {
  return piece / strips < p.strip_images * p.output_pieces.value;
}
__device__ inline int output_offset(int piece) {
  return piece % strips * output_strip_bytes + piece / strips * piece_bytes;
}
/// One that is not used has the inputs of its strip's first.
__device__ inline int input_offset(const March& p, int piece) {
  const int index = is_used(p, piece) ? piece / strips : 0;
  return output_row_bytes + piece % strips * p.input_strip_bytes +
         (index + REACH * p.output_pieces.quotient(index)) * piece_bytes;
}

/// The first of its images in a row of the sheet, and the first of its outputs' columns.
struct Strip {
  int beside;
  int column;
};

/// The outputs from one on to the end of its row. It is empty unless `columns` is positive.
struct Span {
  Position<int> at;
  int columns;
};

/// A block's share of the sheet.
struct WorkRange {
  int part;
  int first_channel;
  int first_strip;
  int first_row;
  int rows;

  __device__ WorkRange(const March& p, u32 block) : part(static_cast<int>(block)) {
    first_channel = p.channel_groups.take_from(part) * block_channels;
    int band = part;
    first_strip = p.strip_groups.take_from(band) * strips;
    first_row = band * p.band;
    rows = lesser(p.band, p.rows - first_row);
  }

  /// One that lies beyond the sheet has images beyond the batch.
  [[nodiscard]] __device__ Strip strip(const March& p, int which) const {
    int group = first_strip + which;
    const int column = p.image_strips.take_from(group) * p.output_pieces.value * piece_columns;
    const int beside = group * p.strip_images;
    return {beside < p.across ? beside : static_cast<int>(p.sums.geometry.images), column};
  }

  /// Some of its outputs, by their number among its `rows * pieces`: those from a column of that piece on.
  [[nodiscard]] __device__ Span span(const March& p, int index, int from, int channel) const {
    const Geometry& geometry = p.sums.geometry;
    const int piece = index % pieces;
    const Strip own = strip(p, piece % strips);
    int beside = piece / strips, above = first_row + index / pieces;
    const int column = own.column + p.output_pieces.take_from(beside) * piece_columns + from;
    const int row = p.image_rows.take_from(above), image = above * p.across + own.beside + beside;
    channel += first_channel;
    const bool exists =
        is_used(p, piece) && image < geometry.images && channel < geometry.channels && row < geometry.axes[1].output;
    return {{image, channel, {0, row, column}}, exists ? static_cast<int>(geometry.axes[2].output) - column : 0};
  }
};

/// The inputs that a patch meets through so many rows of taps, with zeros for the padding.
template <int Height>
struct Window {
  static constexpr int columns = patch_columns + most_column_taps - 1;

  float values[Height][columns];

  // The nearest input stands in for one that is absent. Loads with tests of their own would wait for each other.
  __device__ __forceinline__ Window(const Geometry& geometry, const Element* input, Position<int> at,
                                    int first_row = 0) {
    at.spatial[1] += first_row;
    const auto wanted = [&](int axis, int tap) {
      return at.spatial[axis] + tap - static_cast<int>(geometry.axes[axis].pad);
    };
    const auto nearest = [&](int axis, int tap) {
      return greater(lesser(wanted(axis, tap), static_cast<int>(geometry.axes[axis].input) - 1), 0);
    };
    const auto mask = [&](int axis, int tap) { return opaque(wanted(axis, tap) == nearest(axis, tap) ? ~0U : 0); };
    input += offset_of(geometry.input, Position<int>{at.image, at.channel});
    i64 offsets[columns];
    u32 masks[columns];
#pragma unroll
    for (int column = 0; column < columns; ++column) {
      offsets[column] = nearest(2, column) * geometry.input.spatial[2];
      masks[column] = mask(2, column);
    }
#pragma unroll
    for (int row = 0; row < Height; ++row) {
      const Element* line = opaque(input + nearest(1, row) * geometry.input.spatial[1]);
      const u32 row_mask = mask(1, row);
#pragma unroll
      for (int column = 0; column < columns; ++column)
        values[row][column] =
            float_of_bits(bits_of_float(widen(load_global(line + offsets[column]))) & masks[column] & row_mask);
    }
  }
};

/// A row of the sheet in a tensor, which may lack it.
struct Line {
  int image;  // the first
  int row;

  __device__ Line(const March& p, int sheet_row, bool is_input, bool wanted) : image(sheet_row) {
    const Geometry& geometry = p.sums.geometry;
    row = p.image_rows.take_from(image) - (is_input ? static_cast<int>(geometry.axes[1].pad) : 0);
    image = wanted ? image * p.across : static_cast<int>(geometry.images);
  }
};

/// One thread's packets of a tensor's rows, which are counted from the block's first. A warp takes every fourth piece
/// of one strip.
template <int Map, class T>
class Packets {
 public:
  __device__ Packets(const March& p, const TensorMap* /*maps*/, const WorkRange& share, T* tensor,
                     const Strides& strides)
      : p_(p), strides_(strides), first_row_(share.first_row) {
    const Axis& width = geometry().axes[2];
    const Strip strip = share.strip(p, warp_index() % strips);
    const int channel = share.first_channel + lane_index() % 4 * packet_channels;
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      int image = index_of(slot);
      const int column = strip.column + (is_input ? p.input_pieces : p.output_pieces).take_from(image) * piece_columns +
                         lane_index() / 4 - (is_input ? static_cast<int>(width.pad) : 0);
      const bool present = image < p.strip_images && channel < geometry().channels &&
                           static_cast<u32>(column) < static_cast<u32>(is_input ? width.input : width.output);
      image += strip.beside;
      images_[slot] = present ? static_cast<int>(geometry().images) - image : 0;
      origins_[slot] = opaque(tensor + offset_of(strides, Position<int>{image, channel, {0, 0, column}}));
    }
  }

  /// Starts to copy a row to a stage. It is zeros where the tensor has none, and unless `wanted`.
  __device__ void load(int row, int stage, int barrier, bool wanted = true) const {
    for_packets(row, wanted, [&](int slot, int place, T* address, bool present) {
      if (!is_input || index_of(slot) < p_.strip_images * p_.input_pieces.value)
        copy_async<16>(stage + place, address, present);
    });
    arrive_after_copies(barrier);
  }

  __device__ void store(int row, int stage) const {
    for_packets(row, true, [&](int /*slot*/, int place, T* address, bool present) {
      store_global_if(present, address, load_shared_if<packet_channels>(present, stage + place));
    });
  }

  /// Whether its packets of a row hold a NaN or an Inf.
  [[nodiscard]] __device__ bool finds_non_finite(int row) const {
    bool found = false;
    for_packets(row, true, [&](int /*slot*/, int /*place*/, T* address, bool present) {
      found |= any_non_finite<Element>(load_global_if<packet_channels>(present, address).words);
    });
    return found;
  }

 private:
  static_assert(has_boxes || warp_channels == 4);
  static constexpr bool is_input = Map == input_map;
  static constexpr int slots = (is_input ? 2 : 1) * pieces / warps;

  [[nodiscard]] __device__ const Geometry& geometry() const { return p_.sums.geometry; }
  __device__ static int index_of(int slot) { return (warp_index() + slot * warps) / strips; }

  template <class Use>
  __device__ __forceinline__ void for_packets(int row, bool wanted, const Use& use) const {
    const Axis& height = geometry().axes[1];
    const Line line(p_, first_row_ + row, is_input, wanted);
    const bool exists = static_cast<u32>(line.row) < static_cast<u32>(is_input ? height.input : height.output);
    const i64 distance = line.image * strides_.image + line.row * strides_.spatial[1];
    const int strip = is_input ? input_offset(p_, warp_index() % strips) : output_offset(warp_index() % strips);
    const int place = swizzled(strip + index_of(0) * piece_bytes + lane_index() * 16, pixel_bytes);
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      use(slot, place + slot * warps / strips * piece_bytes, origins_[slot] + distance,
          exists && line.image < images_[slot]);
    }
  }

  const March& p_;
  const Strides& strides_;
  int first_row_;
  T* origins_[slots];
  int images_[slots];  // the packet exists in those rows of images that start before this one
};

/// The same by the copy engine, for one thread of each strip.
template <int Map, class T>
class Boxes {
 public:
  __device__ Boxes(const March& p, const TensorMap* maps, const WorkRange& share, T* /*tensor*/,
                   const Strides& /*strides*/)
      : p_(p),
        map_(maps[Map]),
        share_(share),
        which_(static_cast<int>(uniform_warp_index() % strips)),
        strip_(share.strip(p, which_)) {}

  __device__ void load(int row, int stage, int barrier, bool wanted = true) const {
    const Line line(p_, share_.first_row + row, is_input, wanted);
    const int column = strip_.column - (is_input ? static_cast<int>(p_.sums.geometry.axes[2].pad) : 0);
    arrive_expecting(barrier, p_.strip_images * (is_input ? p_.input_pieces : p_.output_pieces).value * piece_bytes);
    load_box(stage + offset(), map_, {share_.first_channel, column, line.row, line.image + strip_.beside, 0}, barrier);
  }

  __device__ void store(int row, int stage) const {
    const Line line(p_, share_.first_row + row, false, true);
    store_box(map_, {share_.first_channel, strip_.column, line.row, line.image + strip_.beside, 0}, stage + offset());
  }

 private:
  static constexpr bool is_input = Map == input_map;

  [[nodiscard]] __device__ int offset() const {
    return is_input ? output_row_bytes + which_ * p_.input_strip_bytes : which_ * output_strip_bytes;
  }

  const March& p_;
  const TensorMap& map_;
  const WorkRange& share_;
  int which_;
  Strip strip_;
};

template <int Map, class T>
using Rows = Choose<has_boxes, Boxes<Map, T>, Packets<Map, T>>;

/// Turns this warp's channels of two pixels into a word of a matrix for each channel.
template <int Words>
__device__ inline void make_word(u32 (&matrices)[warp_channels][Words], int word, const Pixel (&pixels)[2]) {
  const auto& [low, high] = pixels;
#pragma unroll
  for (int channel = 0; channel < warp_channels; ++channel)
    matrices[channel][word] = join_halves(low.words[channel / 2], high.words[channel / 2], channel % 2);
}

/// A step of the march, and its place in the ring.
struct Step {
  int slot = 0;
  int round = 0;

  [[nodiscard]] __device__ int stage(const March& p) const { return ring_offset + slot * p.stage_bytes; }
  /// The barriers for the arrival of its rows, and for the end of all warps' work on them.
  [[nodiscard]] __device__ int loaded() const { return 8 * slot; }
  [[nodiscard]] __device__ int used() const { return 8 * (STAGES + slot); }

  __device__ static Step at(int number) {
    return {static_cast<int>(static_cast<u32>(number) % STAGES), static_cast<int>(static_cast<u32>(number) / STAGES)};
  }
};

/// Takes so many steps. `load(step, stage, barrier)` makes `Loads` calls of a `Rows::load`. Then `fetch(stage)` reads
/// those rows, and `use(turn, stage, fetch_next)` multiplies them. It calls `fetch_next()` as soon as that may
/// overwrite what was fetched. Later `store(step, stage)` finds what all warps have left. `turn` is the step modulo
/// ROW_TAPS, and a constant once unrolled.
template <int Loads, bool Stores, class Load, class Prepare, class Fetch, class Use, class Store>
__device__ __forceinline__ void march(const March& p, int steps, const Load& load, const Prepare& prepare,
                                      const Fetch& fetch, const Use& use, const Store& store) {
  static_assert(STAGES >= 2 * LAG && STAGES > LAG + 2);
  if (thread_index() < STAGES) {
    init_barrier(Step::at(thread_index()).loaded(), Loads * (has_boxes ? strips : 32 * warps));
    init_barrier(Step::at(thread_index()).used(), warps);
    publish_shared();
  }
  sync_block();
  // To start a box takes about as long as a step, so the warps take turns. One that has emptied a stage fills it again
  // a step later, when the engine has read it.
  const u32 pair = uniform_warp_index() / strips;
  const auto tends = [&](int number) { return !has_boxes || static_cast<u32>(number) % (warps / strips) == pair; };
  const auto lane_copies = [] {
    if constexpr (has_boxes) return is_elected();
    return true;
  };
  const auto empty = [&](int number) {
    const Step step = Step::at(number);
    wait_barrier(step.used(), step.round);
    if (lane_copies()) store(number, step.stage(p));
    sync_warp();
  };
  const auto fill = [&](int number) {
    if (number < steps && lane_copies()) {
      if constexpr (has_boxes && Stores) wait_stores<0>();
      load(number, Step::at(number).stage(p), Step::at(number).loaded());
    }
    sync_warp();
  };
#pragma unroll 1
  for (int number = 0; number < STAGES; ++number) {
    if (tends(number)) fill(number);
  }
  prepare();
  const auto await = [&](int number) {
    const Step step = Step::at(number);
    wait_barrier(step.loaded(), step.round);
    fetch(step.stage(p));
  };
  await(0);
  int number = 0;
#pragma unroll 1
  while (number < steps) {
#pragma unroll
    for (int turn = 0; turn < ROW_TAPS; ++turn) {
      const Step step = Step::at(number);
      if (has_boxes && number > LAG && tends(number - LAG - 1)) fill(number - LAG - 1 + STAGES);
      if (number >= LAG && tends(number - LAG)) {
        empty(number - LAG);
        if constexpr (!has_boxes) fill(number - LAG + STAGES);
      }
      use(turn, step.stage(p), [&] { await(lesser(number + 1, steps - 1)); });
      if constexpr (has_boxes && Stores) publish_shared();
      sync_warp();
      if (lane_index() == 0) arrive(step.used());
      if (++number == steps) break;
    }
  }
#pragma unroll 1
  for (number = greater(steps - LAG, 0); Stores && number < steps; ++number) {
    if (tends(number)) empty(number);
  }
  if constexpr (has_boxes && Stores) wait_stores<0>();
}

}  // namespace chanwise::depthwise::last
