// The restatements that copy windows of the input: a stride's phases, and the columns of a matrix product.
#include <algorithm>
#include <utility>

#include "chanwise/local_share.h"
#include "chanwise/sliding_window.h"
#include "core/window.h"
#include "ops/depthwise/restate/restatements.h"

namespace chanwise::depthwise::restate {
namespace {

Dims joined(Dims first, const Dims& second) {
  for (const i64 value : second) first.push_back(value);
  return first;
}

// `first`, and every `step` after it, `count` in all.
Dims sequence(i64 first, std::size_t count, i64 step = 1) {
  Dims values;
  for (; values.size() < count; first += step) values.push_back(first);
  return values;
}

Located seen_as(Located tensor, const View& view) {
  tensor.view = view;
  return tensor;
}

// Tap j * W + r of the filter is tap j of phase r, where W is the stride. If that does not divide the taps, each tap
// is a phase of its own, and the windows overlap.
struct Phases {
  Window window;  // that cuts the input
  Layout layout;
  Dims phases;
  Dims taps;       // of each phase
  Dims dilation;   // of those
  Dims positions;  // of each phase
  bool cover_once = true;
  bool are_in_place = true;  // whether a dense input is its own phases

  Phases(const Convolution& pass, Layout order) : window(pass.window), layout(order) {
    bool has_positions = false;
    for (std::size_t axis = 0; axis < pass.rank(); ++axis) {
      const i64 size = pass.input.view.sizes[axis + 2];
      const i64 all_taps = pass.weight.view.sizes[axis + 2];
      const i64 outputs = pass.output.view.sizes[axis + 2];
      std::int64_t& stride = window.stride[axis];
      // A single window has any stride.
      if (outputs == 1 && window.dilation[axis] == 1 && all_taps > 1) stride = all_taps;
      const bool divides = stride == 1 || (window.dilation[axis] == 1 && all_taps % stride == 0);
      cover_once = cover_once && divides;
      phases.push_back(divides ? stride : all_taps);
      taps.push_back(all_taps / phases[axis]);
      dilation.push_back(divides ? std::exchange(window.dilation[axis], 1) : 1);
      positions.push_back(outputs + (taps[axis] - 1) * dilation[axis]);
      // A bias also goes to inputs that no window reaches.
      if (divides && pass.pass == Pass::grad_input)
        positions[axis] = std::max(positions[axis], ceil_div<std::int64_t>(size + window.pad_before[axis], stride));
      are_in_place = are_in_place && divides && window.pad_before[axis] == 0 && positions[axis] * stride == size &&
                     (stride == 1 || (positions[axis] == 1 && !has_positions));
      has_positions = has_positions || positions[axis] > 1;
    }
  }

  [[nodiscard]] i64 count() const { return element_count(phases); }

  // The phases of an image, as its channels: the image itself, or scratch memory that it `fills`.
  Located of(const Located& image, DType dtype, bool fills, Composer& composer) const {
    const Dims& sizes = image.view.sizes;
    View dense = View::dense(dtype, joined({sizes[0], sizes[1] * count()}, positions));
    if (are_in_place && lie_alike(image.view, View::dense(dtype, sizes))) {
      dense.alignment = image.view.alignment;
      return seen_as(image, dense);
    }
    const Located copy = composer.scratch(View::dense(dtype, dense.sizes, layout));
    if (fills) move(image, copy, false, composer);
    return copy;
  }

  void move(const Located& image, const Located& copy, bool back, Composer& composer) const {
    const std::size_t rank = phases.size();
    const View split = split_axis(copy.view, 1, joined({image.view.sizes[1]}, phases));
    const Dims order = joined(joined({0, 1}, sequence(2 + static_cast<i64>(rank), rank)), sequence(2, rank));
    composer.run(SlidingWindow{back, image.view, rearranged(split, order), window}, {&image, &copy});
  }

  // A weight as (filters, phases..., taps...).
  [[nodiscard]] Located by_phase(Located weight) const {
    const std::size_t rank = phases.size();
    weight.view = rearranged(weight.view, joined({0}, sequence(2, rank)));
    for (std::size_t axis = rank; axis-- > 0;)
      weight.view = split_axis(weight.view, axis + 1, {taps[axis], phases[axis]});
    weight.view = rearranged(weight.view, joined(joined({0}, sequence(2, rank, 2)), sequence(1, rank, 2)));
    return weight;
  }
};

// It comes with a weight gradient of one tap, which is thrown away.
void sum_bias(const Convolution& pass, Composer& composer) {
  const Dims sizes = joined({pass.output.view.sizes[1], 1}, sequence(1, pass.rank(), 0));
  composer.run(Convolution{.pass = Pass::grad_weight,
                           .input = pass.output,
                           .weight = composer.scratch(View::dense(pass.dtype(), sizes)),
                           .output = pass.output,
                           .bias = pass.bias,
                           .window = expanded({}, pass.rank())});
}

bool is_fused(const Convolution& pass) { return pass.epilogue != Epilogue{} || pass.residual || pass.has_full_bias(); }

}  // namespace

// A new filtering pass runs the other way, from the output to the phases. The weight gradient must not, or an Inf in
// the input would meet padding that the given pass does not have.
template <Layout Order>
void split_phases(Convolution pass, Composer& composer) {
  const Phases phases(pass, Order);
  const bool spreads = pass.pass == Pass::grad_input;
  if (pass.multiplier() > 1 || std::ranges::max(phases.window.stride) == 1) return;
  // A thread sums a channel's phases one by one, so with those innermost its neighbours would read far from it.
  if (Order == Layout::channels_last && pass.pass == Pass::forward) return;
  if (spreads && !phases.cover_once && (pass.bias || is_fused(pass))) {
    const View& image = pass.input.view;
    const Located sums = composer.scratch(View::dense(sum_type(pass.dtype()), image.sizes, layout_like(image)));
    split_phases<Order>(
        {.pass = pass.pass, .input = sums, .weight = pass.weight, .output = pass.output, .window = pass.window},
        composer);
    return finish_sums(pass, sums, composer);
  }
  // Rather than copy the input many times over, take the taps that the stride leaves over by themselves.
  for (std::size_t axis = 0; pass.pass == Pass::grad_weight && axis < pass.rank(); ++axis) {
    const i64 taps = phases.phases[axis];
    const i64 left_over = taps % phases.window.stride[axis];
    if (taps < 2 * phases.window.stride[axis] || pass.window.dilation[axis] > 1) continue;
    Convolution rest = taps_of(pass, axis, taps - left_over, left_over);
    rest.bias.reset();
    split_phases<Order>(taps_of(pass, axis, 0, taps - left_over), composer);
    return split_phases<Order>(rest, composer);
  }

  const Located given = phases.by_phase(pass.weight);
  const Located filters = composer.scratch(View::dense(pass.dtype(), given.view.sizes));
  const View weight = View::dense(pass.dtype(), joined({pass.filters() * phases.count(), 1}, phases.taps));
  const DType dtype = spreads && !phases.cover_once ? sum_type(pass.dtype()) : pass.input.view.dtype;
  Convolution plain = pass;
  plain.input = phases.of(pass.input, dtype, !spreads, composer);
  plain.weight = seen_as(filters, weight);
  plain.window = expanded({.dilation = phases.dilation}, pass.rank());
  if (pass.pass == Pass::grad_weight) {
    plain.bias.reset();
    composer.run(plain);
    composer.copy(filters, given);
    if (pass.bias) sum_bias(pass, composer);
    return;
  }

  plain.pass = spreads ? Pass::forward : Pass::grad_input;
  std::swap(plain.input, plain.output);
  plain.weight = mirrored(plain.weight);
  for (std::size_t axis = 0; axis < pass.rank(); ++axis) {
    plain.window.pad_before[axis] = (phases.taps[axis] - 1) * phases.dilation[axis];
  }
  composer.copy(given, filters);
  if (spreads && pass.residual) plain.residual = phases.of(*pass.residual, dtype, true, composer);
  if (spreads && pass.bias && pass.has_full_bias()) {
    plain.bias = phases.of(*pass.bias, dtype, true, composer);
  } else if (spreads && pass.bias) {
    const Dims sizes{pass.filters(), phases.count()};
    plain.bias = composer.scratch(View::dense(dtype, {element_count(sizes)}));
    composer.copy(seen_as(*pass.bias, broadcast_to(rearranged(pass.bias->view, {0, -1}), sizes)),
                  seen_as(*plain.bias, View::dense(dtype, sizes)));
  }
  composer.run(plain);
  if (spreads && plain.output.slot != pass.input.slot) phases.move(pass.input, plain.output, true, composer);
}

// The product is a pointwise local-share convolution. Its depth is the taps, rounded up to whole vectors. There the
// windows hold ones, and the matrix the bias and zeros.
template <Precision Products>
void multiply_windows(Convolution pass, Composer& composer) {
  const std::size_t rank = pass.rank();
  const bool folds = pass.pass == Pass::grad_input;
  const Dims outputs = pass.output.view.sizes;
  const Dims filter = sizes_from(pass.weight.view.sizes, 2);
  const i64 channels = pass.input.view.sizes[1];
  const i64 taps = element_count(filter);
  const i64 depth = round_up<i64>(taps + (pass.bias ? 1 : 0), 8);
  bool overlap = false;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    overlap = overlap || span_of(filter[axis], pass.window.dilation[axis]) > pass.window.stride[axis];
  }
  const DType dtype = folds && overlap ? sum_type(pass.dtype()) : pass.dtype();
  if (dtype != pass.dtype()) {
    const Located given =
        std::exchange(pass.output, composer.scratch(View::dense(dtype, outputs, Layout::channels_last)));
    composer.copy(given, pass.output);
  }

  const Located matrix = composer.scratch(View::dense(dtype, {channels, depth, pass.multiplier()}));
  const auto move = [&](const Located& own, i64 first, const Dims& rows) {
    Located part = narrowed(matrix, 1, first, element_count(rows));
    part.view = split_axis(rearranged(part.view, {0, 2, 1}), 2, rows);
    const Located given = seen_as(own, split_axis(own.view, 0, {channels, pass.multiplier()}));
    composer.copy(pass.pass == Pass::grad_weight ? part : given, pass.pass == Pass::grad_weight ? given : part);
  };
  const auto move_filters = [&] {
    move(seen_as(pass.weight, rearranged(pass.weight.view, joined({0}, sequence(2, rank)))), 0, filter);
    if (pass.bias) move(seen_as(*pass.bias, rearranged(pass.bias->view, {0, -1})), taps, {1});
  };

  const Dims image_sizes = joined({outputs[0], channels * depth}, sizes_from(outputs, 2));
  const Located columns = composer.scratch(View::dense(dtype, image_sizes, Layout::channels_last));
  const Dims taps_last = joined(joined({0, 1}, sequence(3, rank)), {2});
  const Located by_channel = seen_as(columns, rearranged(split_axis(columns.view, 1, {channels, depth}), taps_last));
  const View windows = split_axis(narrowed(by_channel, rank + 2, 0, taps).view, rank + 2, filter);
  const SlidingWindow cut{folds, pass.input.view, windows, pass.window};
  const auto planar = [&](const View& view) { return rank == 1 ? rearranged(view, {0, 1, -1, 2}) : view; };

  if (pass.pass != Pass::grad_weight) {
    if (depth > taps) composer.fill(narrowed(matrix, 1, taps, depth - taps), 0);
    move_filters();
  }
  if (!folds) composer.run(cut, {&pass.input, &columns});
  if (!folds && depth > taps) composer.fill(narrowed(by_channel, rank + 2, taps, depth - taps), 1);
  composer.run(LocalShare{pass.pass, planar(columns.view), rearranged(matrix.view, {0, -1, -1, 1, -1, -1, 2}),
                          planar(pass.output.view)},
               {&columns, &matrix, &pass.output}, Products);
  if (folds) composer.run(cut, {&pass.input, &columns});
  if (pass.pass == Pass::grad_weight) move_filters();
}

template void split_phases<Layout::channels_first>(Convolution, Composer&);
template void split_phases<Layout::channels_last>(Convolution, Composer&);
template void multiply_windows<Precision::standard>(Convolution, Composer&);
template void multiply_windows<Precision::split>(Convolution, Composer&);

}  // namespace chanwise::depthwise::restate
