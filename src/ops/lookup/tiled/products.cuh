// A warp's product of ROWS x 32 results, on tensor cores or in ordinary arithmetic.
//
// The left factor waits in shared memory, already dealt out to the lanes. The right one comes straight from global
// memory, as no other warp of the block needs it. Sums do not care for the order of their terms, nor results for that
// of their columns, so both are chosen to let a lane move whole vectors.
#pragma once

#include "device/split.cuh"
#include "device/vector.cuh"
#include "ops/lookup/pixel.cuh"
#include "ops/lookup/tiled/tiled_parameters.h"

namespace chanwise::lookup::tiled {

constexpr int threads = 32 * WARPS;
constexpr int bands = ROWS / 16;
constexpr int own_rows = 2 * bands;

__device__ inline int lane_index() { return thread_index() % 32; }
__device__ inline int warp_index() { return thread_index() / 32; }
/// A warp is 8 quads of 4 lanes.
__device__ inline int quad_index() { return lane_index() / 4; }
__device__ inline int place_in_quad() { return lane_index() % 4; }

/// A lane has the rows quad + 8 * row, and the columns 8 * place + column. For the tensor cores, column n of the right
/// factor's block j is the warp's column 4 * n + j.
struct Sums {
  Sum blocks[bands][4][4] = {};

  __device__ Sum& at(int row, int column) { return blocks[row / 2][column % 4][2 * (row % 2) + column / 4]; }
};

__device__ inline void set_bits(u32& word, u32 bits) { word = bits; }
__device__ inline void set_bits(float& word, u32 bits) { word = float_of_bits(bits); }

/// Neighbouring channels, with zeros past the last. Unless `Whole` promises aligned vectors, they may have any stride.
template <int Count, bool Whole>
__device__ inline Vector<Element, Count> load_channels(const Element* pixel, i64 stride, int channel, int channels) {
  Vector<Element, Count> vector{};
  if constexpr (Whole) {
    const auto packet = load_global_if<Count * sizeof(Element) / 2>(channel < channels, pixel + channel);
#pragma unroll
    for (int word = 0; word < vector.word_count; ++word) set_bits(vector.words[word], packet.words[word]);
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const auto word = Vector<Element, 1>::load(pixel + (channel + i) * stride, channel + i < channels).words[0];
      vector.words[i / vector.per_word] += i % vector.per_word == 0 ? word : word * 0x10000;
    }
  }
  return vector;
}

/// A lane's four terms of a row or column in ordinary arithmetic.
using Terms = Vector<Sum, 4>;
/// For the tensor cores: eight 16-bit terms, or the leading parts of four floats and then their remainders.
using Words = Vector<u32, 4>;

template <class T>
__device__ inline Terms terms_of(Vector<T, 4> vector) {
  return {{vector.widened(0), vector.widened(1), vector.widened(2), vector.widened(3)}};
}

template <class T>
__device__ inline Words words_of(Vector<T, 8> vector) {
  return {{vector.words[0], vector.words[1], vector.words[2], vector.words[3]}};
}
template <class T>
__device__ inline Words words_of(Vector<T, 4> vector) {
  Packet<8> floats;
#pragma unroll
  for (int i = 0; i < 4; ++i) floats.words[i] = bits_of_float(vector.widened(i));
  Packet<4> parts[2];
  Split<float>::split<false, 4>(floats, parts);
  return {{parts[0].words[0], parts[0].words[1], parts[1].words[0], parts[1].words[1]}};
}

/// A *step* of the left factor has two pieces for each band of 16 rows and each lane.
__device__ inline int piece_offset(int step, int band, int piece, int lane) {
  return (((step * bands + band) * 2 + piece) * 32 + lane) * int{sizeof(Terms)};
}

/// Stores this lane's terms of the rows quad and quad + 8 of a band.
template <bool TensorCores, class Row>
__device__ inline void store_left(int step, int band, Row upper, Row lower) {
  if constexpr (TensorCores) {
    const Words a = words_of(upper), b = words_of(lower);
    store_shared(piece_offset(step, band, 0, lane_index()), Words{{a.words[0], b.words[0], a.words[1], b.words[1]}});
    store_shared(piece_offset(step, band, 1, lane_index()), Words{{a.words[2], b.words[2], a.words[3], b.words[3]}});
  } else {
    store_shared(piece_offset(step, band, 0, lane_index()), terms_of(upper));
    store_shared(piece_offset(step, band, 1, lane_index()), terms_of(lower));
  }
}

/// What the words of the factors hold.
enum class Parts : u8 { whole, left_split, both_split };

/// One step on the tensor cores. `right[j]` is this lane's terms of the column 4 * quad + j.
template <Parts Kind, class Part, class Total>
__device__ inline void multiply_words(Total& sums, int step, const Words (&right)[4]) {
#pragma unroll
  for (int band = 0; band < bands; ++band) {
    const Words left[2] = {load_shared<Words>(piece_offset(step, band, 0, lane_index())),
                           load_shared<Words>(piece_offset(step, band, 1, lane_index()))};
    const auto add = [&](int left_piece, int right_piece) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        multiply_16<Part>(sums.blocks[band][j], left[left_piece].words, right[j].words[2 * right_piece],
                          right[j].words[2 * right_piece + 1]);
      }
    };
    add(1, Kind == Parts::whole ? 1 : 0);
    if (Kind == Parts::both_split) add(0, 1);
    add(0, 0);
  }
}

/// A term of the left factor that is not there, and so must not meet a NaN of the right one.
constexpr Sum absent = -Sum{0};

__device__ inline bool is_absent(Sum value) {
  return (sizeof(Sum) == 4 || value == 0) && bits_of_float(static_cast<float>(value)) == 0x80000000;
}

/// A quarter of a step in ordinary arithmetic: the terms that lane `place` of each quad stored.
template <bool SkipsAbsent>
__device__ inline void multiply_terms(Sums& sums, int step, int place, const Terms (&right)[own_columns]) {
#pragma unroll
  for (int row = 0; row < own_rows; ++row) {
    const auto left = load_shared<Terms>(piece_offset(step, row / 2, row % 2, 4 * quad_index() + place));
#pragma unroll
    for (int term = 0; term < 4; ++term) {
      if (SkipsAbsent && is_absent(left[term])) continue;
#pragma unroll
      for (int column = 0; column < own_columns; ++column) sums.at(row, column) += left[term] * right[column][term];
    }
  }
}

/// The smallest box that holds those of all lanes.
__device__ inline Box joined_over_warp(Box box) {
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) {
    box = box.joined({exchange_lanes(box.left, mask), exchange_lanes(box.top, mask), exchange_lanes(box.right, mask),
                      exchange_lanes(box.bottom, mask)});
  }
  return box;
}

}  // namespace chanwise::lookup::tiled
