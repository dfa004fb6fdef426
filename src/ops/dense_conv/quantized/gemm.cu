// A quantised convolution as an implicit matrix product, on the pipeline and the engines of ../gemm/.
// Tiles:  block = successive pixels x filters of one group. The depth is taps x channels without a gap, so a step may
//         hold several taps. It is copied in runs of GRAIN channels, which go through registers if under four bytes.
//         The filters are shuffled as they are copied, so that a lane ends up with eight neighbouring ones.
// Limits: see planners.cpp.
#include "ops/dense_conv/gemm/pipeline.cuh"
#include "ops/dense_conv/quantized/finish.cuh"

namespace chanwise::dense_conv::quantized {

using namespace gemm;

constexpr int lane_filters = 8;
constexpr int quad_filters = 4 * lane_filters;

/// The tile's filter that a column of the product stands for.
__device__ inline int filter_in(int column) {
  return column / quad_filters * quad_filters + column % 8 / 2 * lane_filters + column % quad_filters / 8 * 2 +
         column % 2;
}

/// Where all pixels are evenly spaced, they count as one long row.
__device__ inline Pixel pixel_at(const GemmParameters& p, int number) {
  return ONE_ROW ? Pixel{0, 0, number} : Pixel::take(p.places, number);
}

struct Tile {
  int first_filter, first_pixel, group;  // the first within its group

  __device__ Tile(const GemmParameters& p, int number) {
    first_filter = p.column_tiles.take_from(number) * tile_columns;
    first_pixel = p.row_tiles.take_from(number) * tile_rows;
    group = number;
  }
};

class Loader : public Copier {
 public:
  static constexpr bool row_lines = true;
  static constexpr bool column_lines = true;
  int steps;

  __device__ Loader(const GemmParameters& p, const Tile& tile, const Element* input, const Element* weight,
                    const Element* padding)
      : steps(ceil_div(p.depth, step_depth)),
        p_(p),
        g_(p.geometry),
        filters_(static_cast<int>(g_.outputs) - tile.first_filter),
        input_(input + tile.group * g_.inputs * g_.input.channel),
        weight_(weight + (tile.group * g_.outputs + tile.first_filter) * g_.weight.outer),
        padding_(padding + tile.group * g_.inputs * g_.padding_stride) {
#pragma unroll
    for (int i = 0; i < row_panels * turns; ++i) {
      // Rows beyond the last repeat it, and are never stored.
      Pixel at = pixel_at(p, lesser(tile.first_pixel + line(i), p.pixels - 1));
      if constexpr (!ONE_ROW) {
        at.row = at.row * static_cast<int>(g_.axes[0].stride) - static_cast<int>(g_.axes[0].pad);
        at.column = at.column * static_cast<int>(g_.axes[1].stride) - static_cast<int>(g_.axes[1].pad);
      }
      lines_[i] = {opaque(is_shifted ? at.offset(g_.input) : Pixel{at.image, 0, 0}.offset(g_.input)), at.row,
                   at.column};
    }
  }

  template <int RunBytes = GRAIN * sizeof(Element)>
  __device__ __forceinline__ u32 fetch(int stage) {
    if constexpr (RunBytes < 4) {
#pragma unroll 1
      for (int first = 0; first < line_pieces * Piece::word_count; first += line_pieces) gather_words(stage, first);
    } else {
#pragma unroll
      for (int at = 0; at < piece_elements; at += GRAIN) {
        fetch_run(depth_ + element() + at, [&](int turn, const Element* source, bool present) {
          copy_async<RunBytes>(stage + offset(0, turn) + at * int{sizeof(Element)}, source, present);
        });
      }
    }
    depth_ += step_depth;
    return 0;
  }

  static constexpr bool transforms(int /*panel*/) { return false; }
  __device__ static Piece transform(Piece piece, int /*panel*/, int /*turn*/, u32 /*note*/) { return piece; }

 private:
  static constexpr bool is_shifted = OUTSIDE == 0;  // whether a tap only adds a distance to a line's offset

  /// A row of the tile, at the first tap.
  struct Line {
    Index offset;
    int row, column;
  };

  /// The threads of a line each take one of its words from `first` on, so that all skip those beyond the depth.
  __device__ __forceinline__ void gather_words(int stage, int first) const {
    const int word = first + piece;
    u32 words[panels * turns] = {};
    if (depth_ + first * Piece::per_word < p_.depth) {
#pragma unroll
      for (int at = 0; at < Piece::per_word; at += GRAIN) {
        fetch_run(depth_ + word * Piece::per_word + at, [&](int turn, const Element* source, bool present) {
          const auto run = Vector<Element, GRAIN>::load(source, present);
          words[turn] |= static_cast<u32>(run.words[0]) << at * (32 / Piece::per_word);
        });
      }
    }
    const int place = stage + piece_offset(first_line, word / Piece::word_count) + word % Piece::word_count * 4;
#pragma unroll
    for (int turn = 0; turn < panels * turns; ++turn) store_shared(place + turn * turn_lines * line_bytes, words[turn]);
  }

  /// Calls `take(turn, source, present)` for the run of each line that starts at this depth.
  template <class Take>
  __device__ __forceinline__ void fetch_run(int depth, const Take& take) const {
    const bool exists = depth < p_.depth;
    Pixel tap{0, POINTWISE ? 0 : depth, 0};
    const int channel = POINTWISE ? depth : p_.inputs.take_from(tap.row);
    if constexpr (!POINTWISE) tap.column = p_.column_taps.take_from(tap.row);
    const auto along = [&](i64 stride) { return channel * static_cast<Index>(GRAIN > 1 ? 1 : stride); };

    const Pixel shift{0, tap.row * static_cast<int>(g_.axes[0].dilation),
                      tap.column * static_cast<int>(g_.axes[1].dilation)};
    const Element* const input = input_ + (along(g_.input.channel) + (is_shifted ? shift.offset(g_.input) : 0));
#pragma unroll
    for (int i = 0; i < row_panels * turns; ++i) {
      const Line& line = lines_[i];
      const Pixel from{0, source_on(g_.axes[0], line.row + shift.row),
                       source_on(g_.axes[1], line.column + shift.column)};
      const bool inside = POINTWISE || (from.row | from.column) >= 0;
      const Element* const source = input + (line.offset + (is_shifted ? 0 : from.offset(g_.input)));
      take(i, inside || !PADDING_VALUES ? source : padding_ + along(g_.padding_stride),
           exists && (inside || PADDING_VALUES));
    }

    const Element* const weight = weight_ + (along(g_.weight.channel) + tap.offset(g_.weight));
#pragma unroll
    for (int i = 0; i < COLUMN_PANELS * turns; ++i) {
      const int filter = filter_in(line(i));
      take(row_panels * turns + i, weight + filter * static_cast<Index>(g_.weight.outer), exists && filter < filters_);
    }
  }

  const GemmParameters& p_;
  const Geometry& g_;
  int depth_ = 0;  // of the next step
  int filters_;
  const Element *input_, *weight_, *padding_;
  Line lines_[row_panels * turns] = {};
};

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    quantized_gemm(const __grid_constant__ GemmParameters p, const Element* input, const Element* weight,
                   Result* output, const Addend* residual, const Element* padding, const float* affine,
                   const float* rounded_affine, const float* output_affine) {
  follow_earlier_kernels();
  const Geometry& g = p.geometry;
  const Tile tile(p, static_cast<int>(block_index()));
  const ThreadPosition position;
  Loader loader(p, tile, input, weight, padding);
  Sums sums = {};
  sum_steps(loader, position, sums);

  constexpr int pixels = 2 * TEAM_PANELS;
  Destination destinations[pixels];
#pragma unroll
  for (int i = 0; i < pixels; ++i) {
    const int pixel = tile.first_pixel + position.first_row + i / 2 * panel_side + i % 2 * 8 + position.lane / 4;
    destinations[i] = Destination::of(g, pixel_at(p, pixel), pixel < p.pixels);
  }
  const Finisher finish{g, output, residual, affine, rounded_affine, output_affine};
  const auto filters = static_cast<int>(g.outputs);
#pragma unroll
  for (int quad = 0; quad < tile_columns / quad_filters; ++quad) {
    const int filter = tile.first_filter + quad * quad_filters + position.lane % 4 * lane_filters;
    if (filter >= filters) break;
    Sum own[pixels][lane_filters];
#pragma unroll
    for (int at = 0; at < pixels * lane_filters; ++at) {
      const int pixel = at / lane_filters, i = at % lane_filters;
      own[pixel][i] = sums[pixel / 2][4 * quad + i / 2][pixel % 2 * 2 + i % 2];
    }
    finish(own, destinations, tile.group * filters + filter, WHOLE_LANES ? lane_filters : filters - filter);
  }
}

}  // namespace chanwise::dense_conv::quantized
