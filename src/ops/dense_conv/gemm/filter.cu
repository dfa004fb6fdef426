// The forward pass or, with GRAD_INPUT, the input gradient.
// Tiles:  block = pixels of one cell and phase x channels of the results. The depth is visits x the source's channels,
//         and a visit is a tap of one tile's filter. Taps that meet only padding are left out.
// Limits: see gemm.cpp.
#include "ops/dense_conv/gemm/results.cuh"

namespace chanwise::dense_conv::gemm {

/// A block's cell and phase along one axis.
struct Stretch {
  int cell, phase, first, length;  // the last two count places

  __device__ static Stretch take(const Course& course, int& number) {
    const int phase = GRAD_INPUT ? course.phases.take_from(number) : 0;
    const int cell = course.cells.take_from(number);
    const int places = course.phases.quotient(course.results - phase + course.phases.value - 1);
    const int first = cell * course.cell_length;
    return {cell, phase, first, greater(lesser(places - first, course.cell_length), 0)};
  }
};

struct Pixel {
  int image, places[2];
};

struct Tile {
  const Filtering& p;
  int first_column, first_row, rows;  // the last in the whole cell
  Stretch stretches[2];
  int group;

  __device__ Tile(const Filtering& p, int number) : p(p) {
    first_column = p.division.column_tiles.take_from(number) * tile_columns;
    first_row = p.division.row_tiles.take_from(number) * tile_rows;
    stretches[1] = Stretch::take(p.courses[1], number);
    stretches[0] = Stretch::take(p.courses[0], number);
    group = number;
    rows = stretches[0].length * stretches[1].length * p.images.value;
  }

  [[nodiscard]] __device__ bool has(int row) const { return first_row + row < rows; }

  [[nodiscard]] __device__ Pixel pixel(int row) const {
    int number = first_row + row;
    const int image = p.images.take_from(number);
    const u32 width = greater(stretches[1].length, 1);
    const auto down = static_cast<int>(number / width);
    return {image, {stretches[0].first + down, stretches[1].first + number - down * static_cast<int>(width)}};
  }

  [[nodiscard]] __device__ Spot row(int row) const {
    const Pixel at = pixel(row);
    Index offset = group * static_cast<Index>(p.group.result) + at.image * static_cast<Index>(p.image.result);
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      const Course& course = p.courses[axis];
      offset +=
          (at.places[axis] * course.phases.value + stretches[axis].phase) * static_cast<Index>(course.result_stride);
    }
    return {offset, has(row)};
  }
  [[nodiscard]] __device__ Spot column(int column) const {
    return {first_column + column, first_column + column < p.result_channels};
  }
};

/// Goes through the tiles and shifts, along one axis, with which any of a block's places reads the source.
/// In the input gradient, a place near a cell's edge takes some of its taps from the next tile's filter.
class Walk {
 public:
  int tile = 0, shift = 0;
  int visits = 0;

  __device__ Walk(const Course& course, const Stretch& stretch, int first_place, int last_place)
      : course_(course),
        lead_(stretch.phase + course.pad),
        nearest_(first_place * course.source_step),
        farthest_(last_place * course.source_step),
        least_shift_(-course.pad),
        most_shift_(course.taps - 1 - course.pad),
        first_tile_(stretch.cell),
        last_tile_(stretch.cell) {
    if constexpr (GRAD_INPUT) {
      int first_tap = lead_;
      const int phase = course.phases.take_from(first_tap);
      most_shift_ = first_tap;
      least_shift_ = most_shift_ + 1 - course.phases.quotient(course.taps - phase + course.phases.value - 1);
      first_tile_ = course.tile_length.quotient(greater(nearest_ + least_shift_, 0));
      last_tile_ = course.tile_length.quotient(lesser(farthest_ + most_shift_, course.sources - 1));
    }
    for (tile = first_tile_; tile <= last_tile_; ++tile) visits += greater(last_shift() + 1 - first_shift(), 0);
    enter(first_tile_);
  }

  /// The visit may read the sources from `low` on, and `extent` of them.
  [[nodiscard]] __device__ int low() const { return GRAD_INPUT ? tile * extent() : 0; }
  [[nodiscard]] __device__ int extent() const { return GRAD_INPUT ? course_.tile_length.value : course_.sources; }

  [[nodiscard]] __device__ Index source_offset() const { return shift * static_cast<Index>(course_.source_stride); }
  [[nodiscard]] __device__ Index weight_offset() const {
    const int tap = GRAD_INPUT ? lead_ - shift * course_.phases.value : lead_ + shift;
    return tile * static_cast<Index>(course_.tile_stride) + tap * static_cast<Index>(course_.tap_stride);
  }

  /// Whether it has begun again.
  __device__ bool advance() {
    if (++shift <= last_shift()) return false;
    const bool again = tile == last_tile_;
    enter(again ? first_tile_ : tile + 1);
    return again;
  }

 private:
  [[nodiscard]] __device__ int first_shift() const { return greater(least_shift_, low() - farthest_); }
  [[nodiscard]] __device__ int last_shift() const { return lesser(most_shift_, low() + extent() - 1 - nearest_); }
  __device__ void enter(int next) {
    tile = next;
    shift = first_shift();
  }

  const Course& course_;
  int lead_, nearest_, farthest_, least_shift_, most_shift_, first_tile_, last_tile_;
};

class Loader : public Copier {
 public:
  static constexpr bool row_lines = true;
  static constexpr bool column_lines = GRAD_INPUT;
  int steps;

  __device__ Loader(const Tile& tile, WorkRange share, const Element* source, const Element* weight)
      : Loader(tile, share, tile.pixel(0), tile.pixel(greater(lesser(tile_rows, tile.rows - tile.first_row) - 1, 0))) {
    const Filtering& p = tile.p;
    source_ = opaque(source + (tile.group * p.group.source + element()));
    weight_ = opaque(weight + (p.first_tap + tile.group * p.group.weight + first_line * p.line_stride + element() +
                               tile.first_column * (GRAD_INPUT ? p.line_stride : 1)));
#pragma unroll
    for (int i = 0; i < row_panels * turns; ++i) {
      const Pixel at = tile.pixel(line(i));
      const int down = at.places[0] * p.courses[0].source_step, across = at.places[1] * p.courses[1].source_step;
      const Index offset = at.image * static_cast<Index>(p.image.source) +
                           down * static_cast<Index>(p.courses[0].source_stride) +
                           across * static_cast<Index>(p.courses[1].source_stride);
      lines_[i] = {opaque(offset), opaque(tile.has(line(i)) ? down : nowhere), opaque(across)};
    }
  }

  __device__ __forceinline__ u32 fetch(int stage) {
    const int channels = p_.source_channels - channel_;  // that are left
    const Element* const source = opaque(source_ + (down_.source_offset() + across_.source_offset() + channel_));
    const int down = down_.shift - down_.low(), across = across_.shift - across_.low();
    const u32 height = element() < channels ? down_.extent() : 0, width = across_.extent();
#pragma unroll
    for (int i = 0; i < row_panels * turns; ++i) {
      const Line& at = lines_[i];
      copy(stage, i / turns, i % turns, source + at.offset,
           static_cast<u32>(at.down + down) < height && static_cast<u32>(at.across + across) < width);
    }

    const auto stride = static_cast<Index>(p_.line_stride);
    const Element* const weight =
        opaque(weight_ + (down_.weight_offset() + across_.weight_offset() + channel_ * (GRAD_INPUT ? 1 : stride)));
    const int lines = (GRAD_INPUT ? columns_ : channels) - first_line;
    const int elements = (GRAD_INPUT ? channels : columns_) - element();
#pragma unroll
    for (int i = 0; i < COLUMN_PANELS * turns; ++i) {
      const int line = (GRAD_INPUT ? i : i % turns) * turn_lines, along = GRAD_INPUT ? 0 : i / turns * panel_side;
      copy(stage, row_panels + i / turns, i % turns, weight + line * stride + along, line < lines && along < elements);
    }

    channel_ += panel_side;
    if (channel_ == share_.end * panel_side) {
      channel_ = share_.begin * panel_side;
      if (across_.advance()) down_.advance();
    }
    return 0;
  }

  static constexpr bool transforms(int /*panel*/) { return false; }
  __device__ static Piece transform(Piece piece, int /*panel*/, int /*turn*/, u32 /*note*/) { return piece; }

 private:
  static constexpr int nowhere = -(1 << 30);

  /// A row of the tile, in the source before any shift.
  struct Line {
    Index offset;
    int down, across;
  };

  __device__ Loader(const Tile& tile, WorkRange share, const Pixel& first, const Pixel& last)
      : p_(tile.p),
        share_(share),
        channel_(share.begin * panel_side),
        columns_(p_.result_channels - tile.first_column),
        down_(p_.courses[0], tile.stretches[0], first.places[0], last.places[0]),
        across_(first.places[0] == last.places[0]
                    ? Walk(p_.courses[1], tile.stretches[1], first.places[1], last.places[1])
                    : Walk(p_.courses[1], tile.stretches[1], tile.stretches[1].first,
                           tile.stretches[1].first + tile.stretches[1].length - 1)) {
    steps = tile.has(0) ? down_.visits * across_.visits * (share.end - share.begin) : 0;
  }

  const Filtering& p_;
  WorkRange share_;
  int channel_, columns_;
  Walk down_, across_;
  const Element* source_ = nullptr;
  const Element* weight_ = nullptr;
  Line lines_[row_panels * turns] = {};
};

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    gemm_filter(const __grid_constant__ Filtering p, const Element* source, const Element* weight, Result* results,
                Quad* partial) {
  auto number = static_cast<int>(block_index());
  const WorkRange share = take_share(p.division, number);
  const Tile tile(p, number);
  Loader loader(tile, share, source, weight);
  run(p.division, tile, loader, results, partial);
}

extern "C" __global__ void gemm_filter_parts(const __grid_constant__ Filtering p, Result* results,
                                             const Quad* partial) {
  if constexpr (IN_PARTS) add_parts<Tile>(p, results, partial);
}

}  // namespace chanwise::dense_conv::gemm
