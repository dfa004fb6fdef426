#include "plan/random_problem.h"

#include <algorithm>
#include <array>
#include <random>
#include <set>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "core/line.h"
#include "plan/problem.h"

namespace chanwise {
namespace {

constexpr double most_multiply_adds = 8e6;
constexpr double most_bytes = 1 << 20;

// Only smooth activations are differentiated: beside a kink, one rounding would change the result altogether.
bool is_smooth(Activation activation) { return traits_of(activation).is_smooth; }

// The standard's distributions differ between libraries, but its engines do not.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

// Writes a line, which need not be valid. `form_` decides what kernels compile in, and `size_` the rest.
class Writer {
 public:
  Writer(Dice form, Dice size) : form_(form), size_(size) {}

  std::string line() {
    (this->*form_.among({&Writer::depthwise, &Writer::depthwise, &Writer::depthwise, &Writer::depthwise,
                         &Writer::depthwise, &Writer::depthwise, &Writer::quantized, &Writer::regions, &Writer::causal,
                         &Writer::causal_update, &Writer::correlation, &Writer::correlation, &Writer::sliding_window,
                         &Writer::pad, &Writer::local_share, &Writer::fused_wgrad}))();
    maybe(2, "layout=last");
    const Problem dense = parse_problem(text_.str());
    std::set<const View*> seen{&absent_view()};
    for (const Operand& operand : operands_in(dense)) {
      if (seen.insert(operand.view).second && form_.one_in(6)) rearrange(operand, dense);
    }
    return text_.str();
  }

 private:
  bool maybe(int one_in, std::string_view words) {
    const bool wanted = form_.one_in(one_in);
    if (wanted) text_ << ' ' << words;
    return wanted;
  }

  std::string_view pick(std::string_view key, std::initializer_list<std::string_view> values) {
    const std::string_view value = form_.among(values);
    text_ << ' ' << key << '=' << value;
    return value;
  }

  Activation pick_activation(bool (*fits)(Activation)) {
    std::vector<Activation> choices;
    for (std::size_t index = 0; index < activation_names.size(); ++index) {
      if (fits(static_cast<Activation>(index))) choices.push_back(static_cast<Activation>(index));
    }
    const Activation activation = choices[form_.between(0, std::ssize(choices) - 1)];
    text_ << " activation=" << name_of(activation, activation_names);
    return activation;
  }

  // One value for all axes, or one for each.
  Dims per_axis(std::string_view key, int rank, std::initializer_list<std::int64_t> choices) {
    const bool alike = !form_.one_in(3);
    Dims values;
    for (int axis = 0; axis < rank; ++axis) values.push_back(alike && axis > 0 ? values[0] : form_.among(choices));
    text_ << ' ' << key << '=' << join(values);
    return values;
  }

  // Extents that allow whole vectors are as likely as any others together.
  std::int64_t extent(std::int64_t most) {
    return size_.one_in(2) ? 4 * size_.between(1, most / 4) : size_.between(1, size_.one_in(4) ? 4 : most);
  }

  std::int64_t channels() { return form_.among({1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 40, 67}); }
  std::int64_t images() { return size_.one_in(50) ? 0 : size_.among({1, 1, 2, 3, 5, 17}); }

  void input(int rank) {
    text_ << " input=" << images() << 'x' << channels();
    for (int axis = 0; axis < rank; ++axis) text_ << 'x' << extent(rank == 1 ? 700 : rank == 2 ? 72 : 16);
  }

  void floating_type() {
    pick("dtype", {"float16", "float16", "bfloat16", "bfloat16", "float32", "float32", "float64"});
  }

  void padding(const Dims& taps) {
    const bool centred = form_.one_in(2);
    for (const char* separator = " padding="; const std::int64_t count : taps) {
      text_ << std::exchange(separator, "x") << (centred ? count / 2 : form_.between(0, count)) << ':'
            << (centred ? count / 2 : form_.between(0, count));
    }
  }

  void steps(std::string_view key, int rank) {
    if (form_.one_in(3)) per_axis(key, rank, {1, 2, 2, 3, 4, 9});
  }

  void filtering(int rank) {
    text_ << "depthwise";
    input(rank);
    padding(rank == 3 ? per_axis("filter", rank, {1, 2, 3, 3, 5, 7})
                      : per_axis("filter", rank, {1, 2, 3, 3, 4, 5, 7, 7, 9, 13, 16, 21, 31, 51}));
    steps("dilation", rank);
    if (form_.one_in(5)) pick("multiplier", {"2", "3", "9"});
    maybe(6, "mode=convolution");
  }

  void strided_filtering() {
    const int rank = form_.among({1, 2, 2, 2, 3});
    filtering(rank);
    steps("stride", rank);
    if (maybe(6, "transposed=yes")) {
      maybe(4, "output_padding=1");
    } else if (form_.one_in(5)) {
      pick("padding_mode", {"reflect", "replicate", "circular"});
    }
  }

  void pass_and_epilogue() {
    floating_type();
    const std::string_view pass = pick("pass", {"forward", "forward", "grad_input", "grad_weight", "backward"});
    if (pass != "forward" || form_.one_in(2)) {
      if (pass != "grad_input") maybe(2, "bias=yes");
      return;
    }
    pick("bias", {"no", "yes", "full"});
    maybe(2, "residual=yes");
    maybe(3, "alpha=0.5 beta=-2 gamma=1.25");
    if (is_smooth(pick_activation([](Activation) { return true; }))) maybe(3, "derivative=yes");
  }

  void depthwise() {
    strided_filtering();
    pass_and_epilogue();
  }

  void regions() {
    filtering(2);
    pick("labels", {"uint8", "int32"});
    pass_and_epilogue();
  }

  void quantized() {
    strided_filtering();
    text_ << " dtype=int8";
    maybe(2, "bias=yes");
    if (maybe(4, "output.dtype=int32")) return;
    text_ << " input_scale=0.0625 weight_scale=0.015625";
    pick("output_scale", {"0.25", "1"});
    pick_activation(takes_int8);
    maybe(2, "weight_scales=yes");
    maybe(3, "residual=yes residual_scale=0.125");
  }

  // Returns the taps.
  std::int64_t causal_filter() {
    floating_type();
    maybe(4, "weight.dtype=float32");
    maybe(2, "bias=yes");
    pick_activation(is_smooth);
    return per_axis("filter", 1, {1, 2, 3, 4, 4, 4, 7, 16, 19})[0];
  }

  void causal() {
    const bool packed = form_.one_in(4);
    text_ << "causal input=" << (packed ? 1 : images()) << 'x' << channels() << 'x' << extent(700);
    if (packed) text_ << " sequences=" << size_.between(1, 12);
    causal_filter();
    const bool backward = maybe(2, "pass=backward");
    const bool has_ids = !packed && maybe(4, "seq_idx=yes");
    if (has_ids || packed) maybe(3, has_ids ? "seq_idx.dtype=int64" : "cu_seqlens.dtype=int64");
    if (maybe(2, "initial_states=yes")) {
      if (backward) maybe(2, "grad_initial_states=yes");
      maybe(4, "state.dtype=float32");
    }
    if (!has_ids) maybe(2, "final_states=yes");
  }

  void causal_update() {
    const std::int64_t batch = images();
    text_ << "causal_update input=" << batch << 'x' << channels() << 'x' << size_.among({1, 1, 2, 7});
    const std::int64_t taps = causal_filter();
    text_ << " slots=" << taps + form_.between(-1, 3);
    maybe(4, "state.dtype=float32");
    if (maybe(2, "cache_seqlens=yes")) maybe(3, "cache_seqlens.dtype=int64");
    if (form_.one_in(2)) {
      text_ << " rows=" << batch + size_.between(0, 9);
      maybe(3, "state_indices.dtype=int64");
    }
  }

  void correlation() {
    text_ << "correlation";
    input(2);
    floating_type();
    pick("pass", {"forward", "forward", "grad_first", "grad_second", "backward"});
    per_axis("patch", 2, {1, 2, 3, 5, 7, 9, 9, 21});
    for (const char* key : {"patch_dilation", "window", "stride", "dilation"}) {
      if (form_.one_in(4)) per_axis(key, 2, {1, 2, 2, 3});
    }
    if (form_.one_in(3)) per_axis("padding", 2, {-2, -1, 1, 4});
    maybe(4, "measure=difference");
    maybe(2, "mean=yes");
  }

  void moved_type() {
    if (maybe(2, "pass=backward") || form_.one_in(2)) return floating_type();
    pick("dtype", {"int8", "uint8", "int16", "int32", "int64"});
  }

  void sliding_window() {
    text_ << "sliding_window";
    input(2);
    moved_type();
    padding(per_axis("window", 2, {1, 2, 3, 3, 4, 7}));
    steps("stride", 2);
    steps("dilation", 2);
    maybe(2, "innermost=positions");
  }

  void pad() {
    const auto rank = static_cast<int>(form_.between(1, 7));
    text_ << "pad input=";
    for (int axis = 1; axis < rank; ++axis) text_ << size_.between(1, rank < 5 ? 9 : 4) << 'x';
    text_ << extent(72);
    const auto amount = [&] { return form_.among({0, 0, 0, 0, 1, 1, 2, 3, -1}); };
    for (int axis = 0; axis < rank; ++axis) text_ << (axis == 0 ? " padding=" : "x") << amount() << ':' << amount();
    moved_type();
    if (pick("mode", {"constant", "reflect", "replicate", "circular"}) == "constant") maybe(2, "value=3");
  }

  void local_share() {
    const std::int64_t groups = form_.among({1, 1, 2, 3});
    text_ << "local_share outputs=" << groups * channels();
    if (groups > 1) text_ << " groups=" << groups;
    const Dims tiles = per_axis("tiles", 2, {1, 2, 3, 3, 4});
    const Dims stride = per_axis("stride", 2, {1, 1, 2, 3});
    const Dims taps = per_axis("filter", 2, {1, 2, 3, 3, 5, 7});
    const std::int64_t pad = form_.between(0, 2);
    text_ << " padding=" << pad << " input=" << images() << 'x' << groups * channels();
    for (int axis = 0; axis < 2; ++axis) {
      const std::int64_t outputs = tiles[axis] * size_.between(1, 6);
      text_ << 'x' << (outputs - 1) * stride[axis] + taps[axis] - 2 * pad + size_.between(0, stride[axis] - 1);
    }
    floating_type();
    pick("pass", {"forward", "grad_input", "grad_weight"});
    maybe(5, "mode=convolution");
  }

  void fused_wgrad() {
    text_ << "fused_wgrad outputs=" << channels();
    input(2);
    floating_type();
    padding(per_axis("filter", 2, {1, 1, 2, 3, 3, 5}));
    steps("stride", 2);
    steps("dilation", 2);
    maybe(4, "weight.dtype=float32");
    maybe(4, "scale.dtype=float32");
    if (maybe(3, "alpha=0.5 beta=2")) maybe(2, "previous=yes");
  }

  // Makes the operand what slicing, flipping, permuting or broadcasting would.
  void rearrange(const Operand& operand, const Problem& problem) {
    const View& view = *operand.view;
    const auto any_axis = [&] { return form_.between(0, std::ssize(view.sizes) - 1); };
    std::vector<std::int64_t> order;
    for (std::int64_t axis = 0; axis < std::ssize(view.sizes); ++axis) order.push_back(axis);
    std::ranges::stable_sort(order, std::greater(), [&](std::int64_t axis) { return view.strides[axis]; });
    if (form_.one_in(4)) std::swap(order.back(), order[any_axis()]);

    Dims whole = view.sizes;
    if (const std::int64_t axis = any_axis(); form_.one_in(2)) whole[axis] += form_.among({1, 3, 8});
    Dims strides = dense_in_order(view.dtype, whole, Dims(order)).strides;
    if (form_.one_in(6)) {
      for (std::size_t axis = 0; axis < strides.size(); ++axis) strides[axis] *= 2;
    }
    if (form_.one_in(4)) strides[any_axis()] *= -1;
    // A broadcast would repeat indices, and a backward pass writes gradients that lie like its operands.
    const auto* depthwise = std::get_if<Depthwise>(&problem);
    const bool shapes_result = operand.written || (depthwise != nullptr && depthwise->pass == Pass::backward);
    if (form_.one_in(4) && !shapes_result && view.dtype != DType::int32) strides[any_axis()] = 0;
    text_ << ' ' << operand.name << ".strides=" << join(strides, ',');
    if (form_.one_in(2)) text_ << ' ' << operand.name << ".alignment=" << size_of(view.dtype);
  }

  Dice form_;
  Dice size_;
  std::ostringstream text_;
};

}  // namespace

// Validation decides what is a problem. Where a form admits no sizes, or hardly any, the family takes the next one.
Problem random_problem(std::uint64_t number) {
  constexpr int sizes_per_form = 40;
  std::mt19937_64 forms(number / random_family_size);
  std::mt19937_64 sizes(~number);
  for (;;) {
    const Dice form(forms());
    for (int attempt = 0; attempt < sizes_per_form; ++attempt) {
      try {
        const Problem problem = parse_problem(Writer(form, Dice(sizes())).line());
        const Work work = least_work(problem);
        if (work.multiply_adds <= most_multiply_adds && work.bytes <= most_bytes) return problem;
      } catch (const InvalidArgument&) {
        continue;
      }
    }
  }
}

}  // namespace chanwise
