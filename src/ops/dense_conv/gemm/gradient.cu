// The weight gradient. With TRANSFORMS, the input gets its scale, bias and ReLU in shared memory.
// Tiles:  block = features x output channels of one tile's filter, or with FEATURE_COLUMNS the other way round.
//         The depth is the tile's pixels, through which each line steps without a division.
// Limits: see gemm.cpp.
#include "ops/dense_conv/gemm/results.cuh"

namespace chanwise::dense_conv::gemm {

constexpr int feature_panels = FEATURE_COLUMNS ? COLUMN_PANELS : row_panels;
constexpr int output_panels = panels - feature_panels;
constexpr int first_feature_panel = FEATURE_COLUMNS ? row_panels : 0;
constexpr int first_output_panel = FEATURE_COLUMNS ? 0 : row_panels;
static_assert(feature_panels * turns <= 32, "a note has a bit for each piece of the input");

struct Feature {
  int channel, taps[2];
  bool present;
};

struct Tile {
  const Correlating& p;
  int first_feature, first_output, places[2], group;

  __device__ Tile(const Correlating& p, int number) : p(p) {
    const int first_column = p.division.column_tiles.take_from(number) * tile_columns;
    const int first_row = p.division.row_tiles.take_from(number) * tile_rows;
    first_feature = FEATURE_COLUMNS ? first_column : first_row;
    first_output = FEATURE_COLUMNS ? first_row : first_column;
    places[1] = p.sweeps[1].tiles.take_from(number);
    places[0] = p.sweeps[0].tiles.take_from(number);
    group = number;
  }

  [[nodiscard]] __device__ Feature feature(int index) const {
    int number = first_feature + index;
    const int channel = p.inputs.take_from(number);
    const int across = p.sweeps[1].taps.take_from(number);
    return {channel, {number, across}, first_feature + index < p.features};
  }

  [[nodiscard]] __device__ Spot row(int row) const {
    Spot spot = spot_of<!FEATURE_COLUMNS>(row, static_cast<Index>(p.row_stride));
    spot.offset += static_cast<Index>(p.first_tap + group * p.weight_group + places[0] * p.sweeps[0].tile_stride +
                                      places[1] * p.sweeps[1].tile_stride);
    return spot;
  }
  [[nodiscard]] __device__ Spot column(int column) const { return spot_of<FEATURE_COLUMNS>(column, 1); }

 private:
  template <bool IsFeature>
  [[nodiscard]] __device__ Spot spot_of(int index, Index channel_stride) const {
    if (!IsFeature) return {(first_output + index) * channel_stride, first_output + index < p.outputs};
    const Feature at = feature(index);
    return {at.channel * channel_stride + at.taps[0] * static_cast<Index>(p.sweeps[0].tap_stride) +
                at.taps[1] * static_cast<Index>(p.sweeps[1].tap_stride),
            at.present};
  }
};

/// The scales and biases of a piece's channels.
class Affine {
 public:
  __device__ void load(const Correlating& p, int channel, const Factor* scales, const Factor* biases) {
    float scale[piece_elements], bias[piece_elements];
#pragma unroll
    for (int i = 0; i < piece_elements; ++i) {
      scale[i] = Vector<Factor, 1>::load(scales + (channel + i) * p.scale_stride, channel + i < p.factors).widened(0);
      bias[i] = Vector<Factor, 1>::load(biases + (channel + i) * p.bias_stride, channel + i < p.factors).widened(0);
    }
    scale_ = Factors::rounded(scale);
    bias_ = Factors::rounded(bias);
  }

  /// Padding stays zero.
  [[nodiscard]] __device__ __forceinline__ Piece apply(Piece piece, bool present) const {
    float values[piece_elements];
#pragma unroll
    for (int i = 0; i < piece_elements; ++i) values[i] = fma(piece.widened(i), scale_.widened(i), bias_.widened(i));
#pragma unroll
    for (int word = 0; word < Piece::word_count; ++word) {
      piece.words[word] = present ? rectified(piece, values, word) : 0;
    }
    return piece;
  }

 private:
  using Factors = Vector<Factor, piece_elements>;

  template <class T>
  [[nodiscard]] __device__ Choose<(Piece::per_word == 2), u32, float> rectified(const Vector<T, piece_elements>& piece,
                                                                                const float* values, int word) const {
    if constexpr (sizeof(T) == 4) {
      return greater(values[word], 0.0F);
    } else if constexpr (sizeof(Factor) == 4) {
      return narrow_rectified_pair<T>(values[2 * word], values[2 * word + 1]);
    } else {
      return multiply_add_rectified<T>(piece.words[word], scale_.words[word], bias_.words[word]);
    }
  }

  Factors scale_, bias_;
};

class Loader : public Copier {
 public:
  static constexpr bool row_lines = false;
  static constexpr bool column_lines = false;
  int steps;

  __device__ Loader(const Tile& tile, WorkRange share, const Element* input, const Element* output,
                    const Factor* scales, const Factor* biases)
      : steps(share.end - share.begin),
        p_(tile.p),
        pixels_(p_.pixels - share.begin * panel_side - first_line),
        outputs_(p_.outputs - tile.first_output - element()),
        input_(opaque(input + tile.group * p_.group.input)),
        output_(opaque(output + (tile.group * p_.group.output + tile.first_output + element()))) {
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) lines_[turn] = line_at(tile, share.begin * panel_side + line(turn));
#pragma unroll
    for (int panel = 0; panel < feature_panels; ++panel) {
      const Feature feature = tile.feature(panel * panel_side + element());
      Tap& tap = taps_[panel];
      tap.offset = feature.channel;
#pragma unroll
      for (int axis = 0; axis < 2; ++axis) {
        const Sweep& sweep = p_.sweeps[axis];
        const int shift = tile.places[axis] * span_of(sweep) + feature.taps[axis] * sweep.dilation - sweep.pad;
        tap.offset += shift * static_cast<Index>(sweep.strides.input);
        tap.shifts[axis] = opaque(feature.present ? shift : nowhere);
      }
      tap.offset = opaque(tap.offset);
      if constexpr (TRANSFORMS) affines_[panel].load(p_, feature.channel, scales, biases);
    }
  }

  __device__ __forceinline__ u32 fetch(int stage) {
    u32 note = 0;
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) {
      Line& at = lines_[turn];
      const bool is_pixel = turn * turn_lines < pixels_;
#pragma unroll
      for (int panel = 0; panel < feature_panels; ++panel) {
        const Tap& tap = taps_[panel];
        const bool present =
            is_pixel && (!PADDED ? tap.shifts[0] != nowhere : is_inside(at, tap, 0) && is_inside(at, tap, 1));
        copy(stage, first_feature_panel + panel, turn, input_ + (at.input + tap.offset), present);
        note |= u32{present} << (panel * turns + turn);
      }
#pragma unroll
      for (int panel = 0; panel < output_panels; ++panel) {
        copy(stage, first_output_panel + panel, turn, output_ + at.output + panel * panel_side,
             is_pixel && panel * panel_side < outputs_);
      }
      advance(at);
    }
    pixels_ -= panel_side;
    return note;
  }

  static constexpr bool transforms(int panel) {
    return TRANSFORMS && panel >= first_feature_panel && panel < first_feature_panel + feature_panels;
  }
  [[nodiscard]] __device__ __forceinline__ Piece transform(Piece piece, int panel, int turn, u32 note) const {
    const int own = panel - first_feature_panel;
    return transforms(panel) ? affines_[own].apply(piece, (note >> (own * turns + turn) & 1) != 0) : piece;
  }

 private:
  static constexpr int nowhere = -(1 << 30);

  /// A pixel of the tile. Its coordinates and its offset in the input count from the tile's first window.
  struct Line {
    int coordinates[2];
    Index input, output;
  };
  struct Tap {
    int shifts[2];
    Index offset;
  };

  __device__ static int span_of(const Sweep& sweep) { return sweep.tile_length.value * sweep.stride; }

  [[nodiscard]] __device__ Line line_at(const Tile& tile, int pixel) const {
    Line at{};
#pragma unroll
    for (int axis = 1; axis >= 0; --axis) {
      const Sweep& sweep = p_.sweeps[axis];
      const int place = sweep.tile_length.take_from(pixel);
      at.coordinates[axis] = place * sweep.stride;
      at.input += at.coordinates[axis] * static_cast<Index>(sweep.strides.input);
      at.output += (tile.places[axis] * sweep.tile_length.value + place) * static_cast<Index>(sweep.strides.output);
    }
    at.input += pixel * static_cast<Index>(p_.image.input);
    at.output += pixel * static_cast<Index>(p_.image.output);
    return at;
  }

  [[nodiscard]] __device__ bool is_inside(const Line& at, const Tap& tap, int axis) const {
    return static_cast<u32>(at.coordinates[axis] + tap.shifts[axis]) < static_cast<u32>(p_.sweeps[axis].inputs);
  }

  __device__ __forceinline__ void advance(Line& at) const {
    at.input += static_cast<Index>(p_.advance.input);
    at.output += static_cast<Index>(p_.advance.output);
    bool carries = false;
#pragma unroll
    for (int axis = 1; axis >= 0; --axis) {
      const Sweep& sweep = p_.sweeps[axis];
      at.coordinates[axis] += sweep.advance + (carries ? sweep.stride : 0);
      carries = at.coordinates[axis] >= span_of(sweep);
      if (carries) at.coordinates[axis] -= span_of(sweep);
      if (carries && !GAPLESS) at.input += static_cast<Index>(sweep.carry.input);
      if (carries && !GAPLESS) at.output += static_cast<Index>(sweep.carry.output);
    }
  }

  const Correlating& p_;
  int pixels_;   // from the thread's first line on
  int outputs_;  // from its first piece on
  const Element* input_;
  const Element* output_;
  Line lines_[turns];
  Tap taps_[feature_panels];
  Affine affines_[feature_panels];
};

extern "C" __global__ void __launch_bounds__(threads, RESIDENT_BLOCKS)
    gemm_gradient(const __grid_constant__ Correlating p, const Element* input, const Element* output,
                  const Factor* scales, const Factor* biases, Result* weight, Quad* partial) {
  auto number = static_cast<int>(block_index());
  const WorkRange share = take_share(p.division, number);
  const Tile tile(p, number);
  Loader loader(tile, share, input, output, scales, biases);
  run(p.division, tile, loader, weight, partial);
}

extern "C" __global__ void gemm_gradient_parts(const __grid_constant__ Correlating p, Result* weight,
                                               const Quad* partial) {
  if constexpr (IN_PARTS) add_parts<Tile>(p, weight, partial);
}

}  // namespace chanwise::dense_conv::gemm
