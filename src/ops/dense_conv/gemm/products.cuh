// The products of one step, on each of the three engines. All leave the sums in the tensor cores' arrangement.
//
// `RowLines` says that the lines of the first operand are rows, and `ColumnLines` that those of the second are columns.
// Otherwise they are places in the depth.
#pragma once

#include "device/warpgroup.cuh"
#include "ops/dense_conv/gemm/stage.cuh"

namespace chanwise::dense_conv::gemm {

using Part = Split<Element>::Part;
constexpr int terms = Split<Element>::terms;
constexpr int column_blocks = tile_columns / 8;

/// For each of the team's panels, the warp's 16 rows as blocks of 8 columns, which `multiply_16` describes.
using Sum = Choose<is_same<Element, i8>, int, float>;
using Sums = Sum[TEAM_PANELS][column_blocks][4];

/// A thread's place among the results.
struct ThreadPosition {
  int lane = thread_index() % 32;
  int team = first_lane(thread_index() / team_threads);
  int first_row = team * TEAM_PANELS * panel_side + thread_index() % team_threads / 32 * patch_side;  // of its warp
};

/// The offset of the piece that starts at this row or column and this depth.
template <bool AlongLines>
__device__ inline int operand_offset(int side, int depth) {
  return AlongLines ? piece_offset(side, depth / 8)
                    : side / panel_side * panel_bytes + piece_offset(depth, side % panel_side / 8);
}

template <bool RowLines, bool ColumnLines>
__device__ __forceinline__ void multiply_by_warpgroup(Sums& sums, const ThreadPosition& position, int stage) {
  const int rows = stage + position.team * TEAM_PANELS * panel_bytes;
  const int columns = stage + row_panels * panel_bytes;
  begin_products();
#pragma unroll
  for (int depth = 0; depth < panel_side; depth += 16) {
#pragma unroll
    for (int term = 0; term < terms; ++term) {
#pragma unroll
      for (int panel = 0; panel < TEAM_PANELS; ++panel) {
        multiply_async<Part, !RowLines, !ColumnLines>(
            sums[panel],
            Matrix(rows) +
                (left_part<Element>(term) * plane_bytes + panel * panel_bytes + depth * (RowLines ? 2 : line_bytes)),
            Matrix(columns) + (right_part<Element>(term) * plane_bytes + depth * (ColumnLines ? 2 : line_bytes)));
      }
    }
  }
  commit_products();
}

template <bool RowLines, bool ColumnLines>
__device__ __forceinline__ void multiply_by_warp(Sums& sums, const ThreadPosition& position, int stage) {
  constexpr int parts = Split<Element>::parts;
  const int line = position.lane % 8;
  const int odd = position.lane / 8 % 2 * 8;
  const int late = position.lane / 16 * 8;
#pragma unroll
  for (int depth = 0; depth < panel_side; depth += 16) {
    u32 a[TEAM_PANELS][parts][4];
    const int rows = operand_offset<RowLines>(position.first_row + odd + (RowLines ? line : 0),
                                              depth + late + (RowLines ? 0 : line));
#pragma unroll
    for (int i = 0; i < TEAM_PANELS * parts; ++i) {
      load_matrices<!RowLines>(a[i / parts][i % parts],
                               stage + rows + i / parts * panel_bytes + i % parts * plane_bytes);
    }
#pragma unroll
    for (int block = 0; block < column_blocks; block += 2) {
      u32 b[parts][4];
      const int columns = operand_offset<ColumnLines>(tile_rows + 8 * block + late + (ColumnLines ? line : 0),
                                                      depth + odd + (ColumnLines ? 0 : line));
#pragma unroll
      for (int part = 0; part < parts; ++part)
        load_matrices<!ColumnLines>(b[part], stage + columns + part * plane_bytes);
#pragma unroll
      for (int term = 0; term < terms; ++term) {
        const u32(&right)[4] = b[right_part<Element>(term)];
#pragma unroll
        for (int i = 0; i < 2 * TEAM_PANELS; ++i) {
          multiply_16<Part>(sums[i / 2][block + i % 2], a[i / 2][left_part<Element>(term)], right[i % 2 * 2],
                            right[i % 2 * 2 + 1]);
        }
      }
    }
  }
}

/// Four places in the depth of `Count` neighbouring rows or columns, widened.
template <bool AlongLines, int Count>
__device__ __forceinline__ void load_floats(float (&values)[Count][4], int stage, int side, int depth) {
  constexpr int in_plane = line_bytes / sizeof(Element);
#pragma unroll
  for (int i = 0; i < (AlongLines ? Count : 4); ++i) {
    const int along = AlongLines ? depth : side % panel_side;
    const int line = AlongLines ? side + i : side - along + depth + i;
    const int offset = stage + along / in_plane * plane_bytes + piece_offset(line, along % in_plane / piece_elements) +
                       along % piece_elements * int{sizeof(Element)};
    if constexpr (AlongLines || Count > 1) {
      const auto loaded = load_shared<Vector<Element, AlongLines ? 4 : Count>>(offset);
#pragma unroll
      for (int j = 0; j < loaded.count; ++j) values[AlongLines ? i : j][AlongLines ? j : i] = loaded.widened(j);
    } else {
      values[0][i] = widen(load_shared<Element>(offset));
    }
  }
}

template <bool RowLines, bool ColumnLines>
__device__ __forceinline__ void multiply_by_thread(Sums& sums, const ThreadPosition& position, int stage) {
#pragma unroll 2
  for (u32 depth = 0; depth < panel_side; depth += 4) {
    float a[2 * TEAM_PANELS][1][4];
#pragma unroll
    for (int row = 0; row < 2 * TEAM_PANELS; ++row) {
      load_floats<RowLines>(a[row], stage + row / 2 * panel_bytes, position.first_row + position.lane / 4 + row % 2 * 8,
                            depth);
    }
#pragma unroll
    for (int block = 0; block < column_blocks; ++block) {
      float b[2][4];
      load_floats<ColumnLines>(b, stage + (row_panels + block / 8) * panel_bytes, block % 8 * 8 + position.lane % 4 * 2,
                               depth);
#pragma unroll
      for (int i = 0; i < 16 * TEAM_PANELS; ++i) {
        const int at = i / (4 * TEAM_PANELS), row = i / 2 % (2 * TEAM_PANELS), column = i % 2;
        sums[row / 2][block][row % 2 * 2 + column] += a[row][0][at] * b[column][at];
      }
    }
  }
}

/// The same for int8, where the lines are rows and columns.
template <class Total>
__device__ __forceinline__ void multiply_bytes(Total (&sums)[TEAM_PANELS][column_blocks][4],
                                               const ThreadPosition& position, int stage) {
#pragma unroll 1
  for (int piece = 0; piece < line_pieces; ++piece) {
    Piece a[2 * TEAM_PANELS];
#pragma unroll
    for (int row = 0; row < 2 * TEAM_PANELS; ++row) {
      const int line = position.first_row + row / 2 * panel_side + row % 2 * 8 + position.lane / 4;
      a[row] = load_shared<Piece>(stage + piece_offset(line, piece));
    }
#pragma unroll
    for (int column = 0; column < 2 * column_blocks; ++column) {
      const int line = tile_rows + column / 2 * 8 + position.lane % 4 * 2 + column % 2;
      const auto b = load_shared<Piece>(stage + piece_offset(line, piece));
#pragma unroll
      for (int i = 0; i < 2 * TEAM_PANELS * Piece::word_count; ++i) {
        const int row = i / Piece::word_count, word = i % Piece::word_count;
        Total& sum = sums[row / 2][column / 2][row % 2 * 2 + column % 2];
        sum = add_byte_products(sum, a[row].words[word], b.words[word]);
      }
    }
  }
}

template <bool RowLines, bool ColumnLines>
__device__ __forceinline__ void multiply(Sums& sums, const ThreadPosition& position, int stage) {
  if constexpr (engine == Engine::warpgroup) {
    multiply_by_warpgroup<RowLines, ColumnLines>(sums, position, stage);
  } else if constexpr (engine == Engine::warp) {
    multiply_by_warp<RowLines, ColumnLines>(sums, position, stage);
  } else if constexpr (sizeof(Element) == 1) {
    static_assert(RowLines && ColumnLines);
    multiply_bytes(sums, position, stage);
  } else {
    multiply_by_thread<RowLines, ColumnLines>(sums, position, stage);
  }
}

/// The compiler moves no access to the sums past this. So their zeroing stays ahead of the fence that begins the
/// first products, and their reading behind the wait for the last.
__device__ __forceinline__ void pin(Sums& sums) {
  if constexpr (engine == Engine::warpgroup) {
#pragma unroll
    for (auto& panel : sums) claim_sums(panel);
  }
}

/// Waits until the sums can be read.
__device__ __forceinline__ void settle(Sums& sums) {
  if constexpr (engine == Engine::warpgroup) wait_products<0>();
  pin(sums);
}

}  // namespace chanwise::dense_conv::gemm
