// A step's operands in shared memory, and who copies what.
//
// A line's eight pieces are permuted by its number, so that neither a line nor a column of pieces meets a bank twice.
// That is the 128-byte swizzle of wgmma. A line of float32 has its first 32 elements in one plane and the rest in the
// other; once it is split, it has the leading parts of all 64 in the first and the remainders in the second.
// A line of int8 has 128 elements, and the tensor cores take each pair of them like one element of 16 bits.
#pragma once

#include "device/index.cuh"
#include "device/split.cuh"
#include "device/vector.cuh"
#include "ops/dense_conv/gemm/gemm_parameters.h"

namespace chanwise::dense_conv::gemm {

constexpr Shape shape{TEAMS, TEAM_PANELS, COLUMN_PANELS, AHEAD, LAG, sizeof(Element) == 4 ? 2 : 1};
constexpr auto engine = static_cast<Engine>(ENGINE);
constexpr bool splits = sizeof(Element) == 4 && engine != Engine::scalar;

// Code on the card cannot take the address of `shape`, as a call of its members would.
constexpr int threads = shape.threads();
constexpr int row_panels = shape.row_panels();
constexpr int panels = shape.panels();
constexpr int tile_rows = shape.rows();
constexpr int tile_columns = shape.columns();
constexpr int tile_patches = shape.patches();
constexpr int plane_bytes = shape.plane_bytes();
constexpr int stage_bytes = shape.stage_bytes();
constexpr int ring_bytes = shape.stages() * stage_bytes;
constexpr int turns = shape.turns();

constexpr int piece_elements = piece_bytes / sizeof(Element);
constexpr int step_depth = sizeof(Element) == 1 ? 2 * panel_side : panel_side;
constexpr int line_pieces = step_depth / piece_elements;
constexpr int turn_lines = threads / line_pieces;
static_assert(turn_lines % 8 == 0, "all of a thread's lines are permuted alike");

using Piece = Vector<Element, piece_elements>;

/// Lines go on from one panel to the next.
__device__ inline int piece_offset(int line, int piece) { return line * line_bytes + (piece ^ line % 8) * piece_bytes; }

/// A thread copies the same piece of every `turn_lines`th line.
struct Copier {
  int first_line = thread_index() / line_pieces;
  int piece = thread_index() % line_pieces;
  int first_offset = piece / 8 * plane_bytes + piece_offset(first_line, piece % 8);

  [[nodiscard]] __device__ int line(int turn) const { return first_line + turn * turn_lines; }
  [[nodiscard]] __device__ int element() const { return piece * piece_elements; }
  [[nodiscard]] __device__ int offset(int panel, int turn) const {
    return first_offset + panel * panel_bytes + turn * turn_lines * line_bytes;
  }

  __device__ void copy(int stage, int panel, int turn, const Element* source, bool present) const {
    copy_async<piece_bytes>(stage + offset(panel, turn), source, present);
  }

  /// Replaces this thread's pieces of a panel, which have arrived, with `change(piece, turn)`, split if need be.
  template <class Change>
  __device__ __forceinline__ void rewrite(int stage, int panel, const Change& change) const {
    Piece pieces[turns];
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) pieces[turn] = load_shared<Piece>(stage + offset(panel, turn));
    if constexpr (splits) sync_warp();  // the parts go where a neighbour's piece was
#pragma unroll
    for (int turn = 0; turn < turns; ++turn) put(stage, panel, turn, change(pieces[turn], turn));
  }

 private:
  template <class T>
  __device__ __forceinline__ void put(int stage, int panel, int turn, const Vector<T, piece_elements>& values) const {
    if constexpr (splits) {
      Packet<8> bits;
#pragma unroll
      for (int word = 0; word < 4; ++word) bits.words[word] = bits_of_float(values.widened(word));
      Packet<4> parts[Split<T>::parts];
      Split<T>::template split<false, 4, true>(bits, parts);
      const int place = piece_offset(first_line, piece / 2) + piece % 2 * sizeof parts[0];
#pragma unroll
      for (int part = 0; part < Split<T>::parts; ++part) {
        store_shared(stage + place + part * plane_bytes + offset(panel, turn) - first_offset, parts[part]);
      }
    } else {
      store_shared(stage + offset(panel, turn), values);
    }
  }
};

}  // namespace chanwise::dense_conv::gemm
