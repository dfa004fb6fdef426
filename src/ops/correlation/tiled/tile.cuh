// An image's pixels on their way to shared memory. They lie there with their channels innermost whatever the layout, so
// that any pixel can be a row of a matrix. One load moves CHANNEL_GRAIN channels or COLUMN_GRAIN columns.
// With COPIES_TILES they are copied as they are instead, without registers, and transposed as matrices are loaded.
#pragma once

#include "device/split.cuh"
#include "ops/correlation/definition.cuh"
#include "ops/correlation/tiled/tiled_parameters.h"

namespace chanwise::correlation::tiled {

constexpr Shape shape{BACKWARD, TENSOR_CORES, WINDOWED,    LAYERS_INNER, sizeof(Element), ROWS,
                      COLUMNS,  PHASES,       ROW_SLOPE,   COLUMN_SLOPE, SECTION_ROWS,    SECTION_COLUMNS,
                      LEAD,     CHANNELS,     THREAD_ROWS, TEAM_ROWS,    COPIES_TILES,    COPIES_VOLUME};
constexpr int threads = shape.threads();
constexpr int width = shape.width();
constexpr int groups = shape.groups();
constexpr int group_planes = shape.group_planes();

/// Two groups alternate, which makes 16 channels of one part a pair of planes.
constexpr int plane_of(int group, int part) { return group / 2 * 2 * group_planes + part * 2 + group % 2; }

/// What a pixel has in one plane of the direct kernels.
constexpr int plane_channels = pixel_bytes / sizeof(Sum);
struct alignas(pixel_bytes) Channels {
  Sum at[plane_channels];
};

/// What follows from this is worked out where it is needed. Kept across a loop, it would take a third of the registers.
__device__ inline u32 fresh_thread_index() { return opaque(static_cast<u32>(thread_index())) & 1023; }

/// A block's place along one axis.
struct Stretch {
  int first;  // of its results

  /// Takes the phase and the tile out of `block`.
  __device__ Stretch(const Cut& cut, int length, int& block) : first(cut.phases.take_from(block)) {
    first += cut.tiles.take_from(block) * length * cut.phases.value;
  }

  [[nodiscard]] __device__ int result(const Cut& cut, int index) const { return first + index * cut.phases.value; }
};

/// Where a tile comes from.
struct Box {
  const Element* image;
  const ImageStrides& strides;
  int row;
  int column;
  int row_step;
  int column_step;
  int channel;
};

/// The other tile of an own one that starts at `corner`, for the section that starts at the entry `first`.
__device__ inline Box other_box(const Parameters& p, const Side& side, const Element* other, int image,
                                const int (&corner)[2], const int (&first)[2], int chunk) {
  return {other + side.other.image.offset_of(image),
          side.other,
          corner[0] + static_cast<int>(side.first_shift[0]) + first[0] * p.rows.other_step,
          corner[1] + static_cast<int>(side.first_shift[1]) + (first[1] - LEAD) * PHASES * p.columns.other_step,
          p.rows.other_step,
          p.columns.other_step,
          chunk * CHANNELS};
}

/// A group of channels for COLUMN_GRAIN pixels, as it came from memory.
class Fetched {
 public:
  __device__ __forceinline__ void fetch(bool inside, const Element* address, int channel_stride, int channels_left) {
#pragma unroll
    for (int channel = 0; channel < group_channels; channel += CHANNEL_GRAIN) {
      accesses_[channel / CHANNEL_GRAIN] =
          load_global_if<access_halves>(inside && (RAGGED ? channel : 0) < channels_left, address);
      address = opaque(address + (CHANNEL_GRAIN > 1 ? CHANNEL_GRAIN : channel_stride));
    }
  }

  /// Gives `put` what each plane holds of one of the pixels.
  template <class T = Element, class Put>
  __device__ __forceinline__ void unpack(int column, const Put& put) const {
    Packet<group_channels * halves> elements{};
#pragma unroll
    for (int half = 0; half < group_channels * halves; ++half) {
      const int channel = half / halves;
      const auto& access = accesses_[channel / CHANNEL_GRAIN];
      const int from = (channel % CHANNEL_GRAIN + column) * halves + half % halves;
      if constexpr (CHANNEL_GRAIN * sizeof(T) > 2) {
        if (half % 2 == 0) elements.put_pair(half, word_of(access, from));
      } else {
        elements.put(half, access.get(from));
      }
    }
    if constexpr (TENSOR_CORES && sizeof(T) <= 4) {
      Packet<group_channels> parts[Split<T>::parts];
      Split<T>::split(Packet<group_channels * sizeof(T) / 2>(elements), parts);
#pragma unroll
      for (int part = 0; part < group_planes; ++part) put(part, parts[part]);
    } else {
#pragma unroll
      for (int part = 0; part < group_planes; ++part) {
        Packet<pixel_bytes / 2> sums;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const int at = part * 4 + word;
          if constexpr (sizeof(T) == 2) {
            sums.words[word] = bits_of_float(widen_field<T>(elements.words[at / 2], at % 2));
          } else {
            sums.words[word] = elements.words[at];
          }
        }
        put(part, sums);
      }
    }
  }

 private:
  static constexpr int halves = sizeof(Element) / 2;
  static constexpr int access_halves = CHANNEL_GRAIN * COLUMN_GRAIN * halves;

  template <int Count>
  static __device__ u32 word_of(const Packet<Count>& access, int half) {
    return access.words[half / 2];
  }

  Packet<access_halves> accesses_[group_channels / CHANNEL_GRAIN];
};

/// `Columns` counts those of one phase. A thread holds its share of the tile between `fetch` and `store`, so that the
/// loads are in flight while the block does other work.
template <int Rows, int Columns, int Offset>
class Tile {
 public:
  static constexpr int plane_bytes = shape.plane_bytes(Rows * PHASES * Columns);

  /// Between the eight lines of a matrix, which are channels or else columns.
  static constexpr int line_bytes = COPIES_TILES ? plane_bytes / group_channels : pixel_bytes;

  static constexpr int offset_of(int plane, int row, int phase, int column) {
    constexpr int column_bytes = COPIES_TILES ? sizeof(Element) : pixel_bytes;
    return Offset + plane * plane_bytes + ((row * PHASES + phase) * Columns + column) * column_bytes;
  }

  /// Copies go to `place` bytes beyond the tile's own offset.
  __device__ __forceinline__ void fetch(const Parameters& p, const Box& box, int place = 0) {
    const auto channel_stride = static_cast<int>(box.strides.channel);
    const Element* const origin = opaque(box.image + box.channel * channel_stride);
    const int channels_left = static_cast<int>(p.sides.geometry.channels) - box.channel;
    const u32 thread = fresh_thread_index();
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const Copy job(thread, turn);
      const u32 row = box.row + job.row * box.row_step;
      const u32 column = box.column + job.column * box.column_step;
      const int channel = job.group * group_channels;
      // Outside the image this may wrap around, and is not used.
      const auto offset = static_cast<int>(row * static_cast<u32>(box.strides.spatial[0]) +
                                           column * static_cast<u32>(box.strides.spatial[1]) +
                                           channel * static_cast<u32>(channel_stride));
      const bool inside = job.exists && row < p.rows.input && column < p.columns.input;
      if constexpr (!COPIES_TILES) {
        fetched_[turn].fetch(inside, opaque(origin + offset), channel_stride, channels_left - channel);
      } else if (job.exists) {
        copy_group(place + offset_of(job.group, job.row, 0, job.column), opaque(origin + offset), channel_stride,
                   inside ? channels_left - channel : 0);
      }
    }
  }

  __device__ __forceinline__ void store() const {
    if constexpr (COPIES_TILES) return;
    const u32 thread = fresh_thread_index();
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      const Copy job(thread, turn);
      if (!job.exists) continue;
#pragma unroll
      for (int pixel = 0; pixel < COLUMN_GRAIN; ++pixel) {
        const u32 column = job.column + pixel;
        fetched_[turn].unpack(pixel, [&](int part, Packet<pixel_bytes / 2> packet) {
          store_shared(offset_of(plane_of(job.group, part), job.row, column % PHASES, column / PHASES), packet);
        });
      }
    }
  }

 private:
  static constexpr u32 row_spots = Columns * PHASES / COLUMN_GRAIN;
  static constexpr u32 spots = Rows * row_spots;
  static constexpr int turns = ceil_div<int>(spots * groups, threads);

  struct Copy {
    bool exists;
    int group;
    int row;
    int column;

    __device__ explicit Copy(u32 thread, int turn) {
      const u32 number = thread + turn * threads;
      const u32 spot = CHANNELS_INNER ? number / groups : number % spots;
      exists = (turn + 1) * threads <= spots * groups || number < spots * groups;
      group = CHANNELS_INNER ? number % groups : number / spots;
      row = spot / row_spots;
      column = spot % row_spots * COLUMN_GRAIN;
    }
  };

  __device__ __forceinline__ static void copy_group(int offset, const Element* address, int stride, int channels) {
#pragma unroll
    for (int channel = 0; channel < group_channels; ++channel) {
      copy_async<copied_columns * 2>(offset + channel * line_bytes, address, (RAGGED ? channel : 0) < channels);
      address = opaque(address + stride);
    }
  }

  Fetched fetched_[turns];
};

/// Waits until all that this block has fetched is in shared memory.
__device__ __forceinline__ void finish_fetching() {
  if constexpr (COPIES_TILES || COPIES_VOLUME) {
    commit_copies();
    wait_copies<0>();
  }
  sync_block();
}

using OtherTile = Tile<shape.other_rows(), shape.other_columns(), 0>;
using OwnTile = Tile<ROWS, COLUMNS, shape.other_bytes()>;

/// The own pixels of a thread, or on tensor cores of its lane, are THREAD_ROWS below each other from this one.
struct ThreadPosition {
  int team;
  int row;
  int phase;
  int column;

  __device__ ThreadPosition() {
    u32 number = fresh_thread_index() / (TENSOR_CORES ? 4 : 1);
    column = take_from(number, COLUMNS);
    phase = take_from(number, PHASES);
    row = take_from(number, ROWS / THREAD_ROWS) * THREAD_ROWS;
    team = shape.teams() > 1 ? number : 0;
  }

  /// Counted in the order of the image.
  [[nodiscard]] __device__ int pixel(int below) const { return (row + below) * width + column * PHASES + phase; }
};

}  // namespace chanwise::correlation::tiled
