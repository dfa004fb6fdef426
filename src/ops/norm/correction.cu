// Adds value * slope + offset to a gradient. The two terms nearly cancel where a channel's mean is large, so the
// factors are not narrowed to the images' type.
// Tiles:  thread = GRAIN columns of a few rows.
// Limits: GRAIN divides the columns, and the images are aligned to it.
#include "device/vector.cuh"
#include "ops/norm/definition.h"

namespace chanwise::norm {

using Sum = decltype(widen(Element{}));
using Piece = Vector<Element, GRAIN>;

extern "C" __global__ void norm_correction(const __grid_constant__ Matrix matrix, Element* gradient,
                                           const Element* values, const Sum* slopes, const Sum* offsets) {
  i64 number = i64{block_index()} * thread_count() + thread_index();
  const i64 column = take_from(number, matrix.columns / GRAIN) * GRAIN;
  const i64 rows = matrix.rows - number * thread_rows, first = number * thread_rows * matrix.columns + column;
  if (rows <= 0) return;
  Piece given[thread_rows], seen[thread_rows];
#pragma unroll
  for (int row = 0; row < thread_rows; ++row) {
    given[row] = Piece::load(gradient + first + row * matrix.columns, row < rows);
    seen[row] = Piece::load(values + first + row * matrix.columns, row < rows);
  }
  Sum sums[thread_rows][GRAIN];
  i64 channel = column, place = take_from(channel, matrix.run);
#pragma unroll
  for (int i = 0; i < GRAIN; ++i) {
    const Sum slope = load_global(slopes + channel), offset = load_global(offsets + channel);
#pragma unroll
    for (int row = 0; row < thread_rows; ++row)
      sums[row][i] = given[row].widened(i) + (seen[row].widened(i) * slope + offset);
    if (++place == matrix.run) place = 0, ++channel;
  }
#pragma unroll
  for (int row = 0; row < thread_rows; ++row) {
    if (row < rows) Piece::rounded(sums[row]).store(gradient + first + row * matrix.columns);
  }
}

}  // namespace chanwise::norm
