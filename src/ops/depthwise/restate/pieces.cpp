// The restatements that take a long sum in parts.
#include <algorithm>
#include <limits>
#include <utility>

#include "core/window.h"
#include "ops/depthwise/restate/restatements.h"

namespace chanwise::depthwise::restate {
namespace {

constexpr i64 most_pieces = 512;

// The taps of a piece on each axis: at most `columns` on the last, which a thread holds, and `all` in all. Pieces whose
// columns are a multiple of 4 have their windows aligned alike, and so share a kernel.
Dims piece_of(const Convolution& pass, int columns, i64 all) {
  constexpr int most_rows = 1024;
  Dims piece = sizes_from(pass.weight.view.sizes, 2);
  for (std::size_t axis = piece.size(); axis-- > 0;) {
    const bool last = axis + 1 == piece.size();
    const i64 even = even_part(piece[axis], last ? columns : static_cast<int>(std::clamp<i64>(all, 1, most_rows)));
    piece[axis] = std::min<i64>(piece[axis], last ? round_up<i64>(even, 4) : even);
    all /= piece[axis];
  }
  return piece;
}

i64 count_of(const Convolution& pass, const Dims& piece) {
  i64 count = 1;
  for (std::size_t axis = 0; axis < piece.size(); ++axis)
    count *= ceil_div(pass.weight.view.sizes[axis + 2], piece[axis]);
  return count;
}

Convolution piece_at(Convolution pass, const Dims& piece, i64 number) {
  for (std::size_t axis = 0; axis < piece.size(); ++axis) {
    const i64 taps = pass.weight.view.sizes[axis + 2];
    const i64 first = take_from(number, ceil_div(taps, piece[axis])) * piece[axis];
    pass = taps_of(pass, axis, first, std::min<i64>(piece[axis], taps - first));
  }
  return pass;
}

// None, if the planner takes no piece.
Dims best_piece(Convolution pass, const Composer& composer) {
  const i64 summands = pass.pass == Pass::grad_input ? pass.multiplier() : 1;
  if (pass.pass != Pass::grad_weight) pass.residual = pass.result();
  Dims best;
  Dims tried;
  double best_us = std::numeric_limits<double>::infinity();
  for (const int columns : {1024, 48, 32, 16}) {
    const Dims piece = piece_of(pass, columns, std::min(i64{256} * columns, i64{1} << 15) / summands);
    const i64 count = count_of(pass, piece);
    if (count == 1 || count > most_pieces || std::exchange(tried, piece) == piece) continue;
    const std::optional<double> each_us = composer.estimate_us(piece_at(pass, piece, 0));
    if (!each_us || *each_us * static_cast<double>(count) >= best_us) continue;
    best_us = *each_us * static_cast<double>(count);
    best = piece;
  }
  return best;
}

}  // namespace

// They are the summands of a filter that is all ones.
void finish_sums(Convolution pass, const Located& sums, Composer& composer) {
  const DType wide = sums.view.dtype;
  const Dims& sizes = sums.view.sizes;
  Dims ones{sizes[1]};
  while (ones.size() < sizes.size()) ones.push_back(1);
  pass.weight = composer.scratch(View::dense(wide, ones));
  composer.fill(pass.weight, 1);
  pass.output = sums;
  pass.window = expanded({}, pass.rank());
  for (std::optional<Located>* addend : {&pass.bias, &pass.residual}) {
    std::optional<Located>& given = *addend;
    if (!given || given->view.dtype == wide) continue;
    const Located copy = composer.scratch(View::dense(wide, given->view.sizes));
    composer.copy(*given, copy);
    given = copy;
  }
  composer.run(pass);
}

void group_summands(Convolution pass, Composer& composer) {
  constexpr i64 enough_results = 1 << 21;  // to keep a card busy
  constexpr i64 least_summands = 4;
  const i64 summands = pass.pass == Pass::grad_input ? pass.multiplier() : 1;
  Dims sizes = pass.input.view.sizes;
  i64 groups = std::min({enough_results / element_count(sizes), summands / least_summands, i64{64}});
  while (groups > 1 && summands % groups != 0) --groups;
  if (groups <= 1) return;
  const DType wide = sum_type(pass.dtype());
  sizes[1] *= groups;
  const Convolution parts{.pass = Pass::grad_input,
                          .input = composer.scratch(View::dense(wide, sizes)),
                          .weight = pass.weight,
                          .output = pass.output,
                          .window = pass.window};
  composer.run(parts);
  finish_sums(pass, parts.input, composer);
}

void cut_filter(Convolution pass, Composer& composer) {
  const bool adds_up = pass.pass != Pass::grad_weight;
  if (adds_up && (sum_type(pass.dtype()) != pass.dtype() || pass.result().view.dtype != pass.dtype())) return;
  const Dims piece = best_piece(pass, composer);
  if (piece.empty()) return;
  const i64 count = count_of(pass, piece);
  // The sums go to and fro, so that no kernel writes what it reads.
  const Located result = pass.result();
  const Located spare =
      adds_up ? composer.scratch(View::dense(result.view.dtype, result.view.sizes, layout_like(result.view))) : result;
  const Epilogue epilogue = pass.epilogue;
  for (i64 number = 0; number < count; ++number) {
    Convolution part = piece_at(pass, piece, number);
    if (number > 0) part.bias.reset();
    if (adds_up) {
      const bool is_even = (count - 1 - number) % 2 == 0;
      part.result() = is_even ? result : spare;
      if (number > 0) part.residual = is_even ? spare : result;
      part.epilogue.gamma = number > 0 ? 1 : epilogue.gamma;
      part.epilogue.activation = number + 1 < count ? Activation::identity : epilogue.activation;
      part.epilogue.derivative = number + 1 == count && epilogue.derivative;
    }
    composer.run(part);
  }
}

}  // namespace chanwise::depthwise::restate
