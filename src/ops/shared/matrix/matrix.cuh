// A thread's accesses to operands that are matrices. Each moves a run of neighbours along the innermost axis.
//
// Constants: Element                the first operand's type, which settles that of the sums
//            ROW_MAJOR              whether the innermost axis counts columns
//            ROW_AXES, COLUMN_AXES  the ranks of the two groups
//            WIDTH                  the length of a run, which divides that axis
//            SCATTERED              a bit for each operand whose runs take an access for each element
#pragma once

#include "device/index.cuh"
#include "device/vector.cuh"
#include "ops/shared/matrix/matrix_parameters.h"

namespace chanwise::matrix {

using Sum = decltype(widen(Element{}));

// The shape of a run, and where its element `i` lies in that.
inline constexpr int run_rows = ROW_MAJOR ? 1 : WIDTH;
inline constexpr int run_columns = ROW_MAJOR ? WIDTH : 1;
constexpr int row_in_run(int i) { return ROW_MAJOR ? 0 : i; }
constexpr int column_in_run(int i) { return ROW_MAJOR ? i : 0; }

/// One of the rows or columns.
template <int Rank>
struct Position {
  const AxisGroup& group;
  bool present;
  Index coordinates[Rank];

  __device__ Position(const AxisGroup& group, Index index)
      : group(group), present(index < static_cast<Index>(group.count)) {
#pragma unroll
    for (int axis = 0; axis < Rank - 1; ++axis) coordinates[axis] = take(index, axis);
    coordinates[Rank - 1] = index;
  }

  [[nodiscard]] __device__ Index offset(int operand) const {
    Index offset = 0;
#pragma unroll
    for (int axis = 0; axis < Rank; ++axis)
      offset += coordinates[axis] * static_cast<Index>(group.strides[operand][axis]);
    return offset;
  }

 private:
  __device__ int take(int& index, int axis) const { return group.divisors[axis].take_from(index); }
  __device__ i64 take(i64& index, int axis) const { return take_from(index, group.sizes[axis]); }
};
using Row = Position<ROW_AXES>;
using Column = Position<COLUMN_AXES>;

/// Elements of an operand. One that is broadcast over the rows has runs of `run_columns`.
template <int Operand, class T, int Count = WIDTH>
struct Run {
  static constexpr bool scattered = (SCATTERED >> Operand & 1) != 0;
  static constexpr int grain = scattered ? 1 : lesser<int>(Count, 16 / sizeof(T));

  Vector<T, grain> accesses[Count / grain];

  __device__ Sum operator[](int i) const { return accesses[i / grain].widened(i % grain); }

  /// Zeros, unless `present`.
  __device__ void load(const Matrix& matrix, const T* address, bool present) {
#pragma unroll
    for (int i = 0; i < Count; i += grain) {
      accesses[i / grain] = Vector<T, grain>::load(address + i * step(matrix), present);
    }
  }

  __device__ static void store(const Matrix& matrix, T* address, const Sum (&values)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; i += grain) Vector<T, grain>::rounded(values + i).store(address + i * step(matrix));
  }

 private:
  __device__ static Index step(const Matrix& matrix) {
    return scattered ? static_cast<Index>((ROW_MAJOR ? matrix.columns : matrix.rows).strides[Operand][0]) : 1;
  }
};

/// A block is a rectangle of `across` by `down` threads. Neighbouring lanes lie along the innermost axis.
struct Thread {
  int across;
  int down;
  int x = ROW_MAJOR ? thread_index() % across : thread_index() / down;
  int y = ROW_MAJOR ? thread_index() / across : thread_index() % down;
};

}  // namespace chanwise::matrix
