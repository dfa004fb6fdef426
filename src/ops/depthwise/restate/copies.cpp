// The restatements that run the same filters on other views or on copies.
#include <utility>

#include "chanwise/pad.h"
#include "ops/depthwise/restate/restatements.h"

namespace chanwise::depthwise::restate {
namespace {

// Each operand that `dense_for` gives another view is copied there, or from there if it is the result.
void run_on_copies(Convolution pass, Composer& composer, auto dense_for) {
  const Located result = pass.result();
  const Located* const written = pass.pass == Pass::grad_weight ? nullptr : &pass.result();
  for (Located* operand :
       {&pass.input, &pass.output, written != nullptr ? &pass.weight : nullptr,
        pass.bias && written != nullptr ? &*pass.bias : nullptr, pass.residual ? &*pass.residual : nullptr}) {
    const std::optional<View> dense = operand != nullptr ? dense_for(*operand, operand == &pass.weight) : std::nullopt;
    if (!dense) continue;
    const Located given = std::exchange(*operand, composer.scratch(*dense));
    if (operand != written) composer.copy(given, *operand);
  }
  composer.run(pass);
  if (pass.result().slot != result.slot && written != nullptr) composer.copy(pass.result(), result);
}

bool has_channels_last(const Located& image) { return layout_like(image.view) == Layout::channels_last; }

}  // namespace

void pad_by_copy(Convolution pass, Composer& composer) {
  const bool folds = pass.pass == Pass::grad_input;
  const DType dtype = folds ? sum_type(pass.dtype()) : pass.dtype();
  if (pass.padding_mode == PaddingMode::zeros) return;
  const Located given = pass.input;
  Pad pad{.backward = folds, .input = given.view, .before = {0, 0}, .after = {0, 0}, .mode = pass.padding_mode};
  for (std::size_t axis = 0; axis < pass.rank(); ++axis) {
    pad.before.push_back(std::exchange(pass.window.pad_before[axis], 0));
    pad.after.push_back(std::exchange(pass.window.pad_after[axis], 0));
  }
  // A few more columns, which no window reaches, make each row whole vectors.
  const std::size_t last = pass.rank() + 1;
  const i64 width = pad.before[last] + given.view.sizes[last] + pad.after[last];
  const i64 after = pad.after[last] + round_up<i64>(width, max_alignment / size_of(pass.dtype())) - width;
  if (!has_channels_last(given) && after < given.view.sizes[last]) pad.after[last] = after;
  pad.output = View::dense(dtype, pad_output_sizes(given.view.sizes, pad.before, pad.after), layout_like(given.view));

  pass.input = composer.scratch(pad.output);
  pass.padding_mode = PaddingMode::zeros;
  if (folds) composer.run(pass);
  composer.run(pad, {&given, &pass.input});
  if (!folds) composer.run(pass);
}

void broadcast_channels(Convolution pass, Composer& composer) {
  constexpr i64 most_launches = 32;
  const i64 channels = pass.input.view.sizes[1];
  const i64 multiplier = pass.multiplier();
  if (multiplier == 1 || channels > most_launches || pass.pass == Pass::grad_input) return;
  for (i64 channel = 0; channel < channels; ++channel) {
    Convolution bank = channels_of(pass, channel, 1);
    Dims sizes = bank.input.view.sizes;
    sizes[1] = multiplier;
    bank.input.view = broadcast_to(bank.input.view, sizes);
    composer.run(bank);
  }
}

void move_channels_first(Convolution pass, Composer& composer) {
  if (!has_channels_last(pass.input) && !has_channels_last(pass.output)) return;
  run_on_copies(pass, composer, [](const Located& operand, bool is_weight) {
    const bool moves = !is_weight && has_channels_last(operand);
    return moves ? std::optional(View::dense(operand.view.dtype, operand.view.sizes)) : std::nullopt;
  });
}

void widen_operands(Convolution pass, Composer& composer) {
  const DType wide = sum_type(pass.dtype());
  if (wide == pass.dtype() || pass.pass == Pass::grad_weight) return;
  run_on_copies(pass, composer, [&](const Located& operand, bool /*is_weight*/) {
    const View& view = operand.view;
    return view.dtype != wide ? std::optional(View::dense(wide, view.sizes, layout_like(view))) : std::nullopt;
  });
}

}  // namespace chanwise::depthwise::restate
