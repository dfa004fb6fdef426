// The text form of the causal problems. docs/causal.md lists its keys.
#include "core/checked.h"
#include "ops/depthwise/causal/problem.h"

namespace chanwise {
namespace {

std::string flag_word(std::string_view key, bool present) { return present ? " " + std::string(key) + "=yes" : ""; }

// The words that both problems have, around those of one.
std::string words_of(const auto& problem, const std::string& own_words) {
  const DType dtype = problem.input.dtype;
  const Layout layout = layout_of(problem.input);
  std::string words = " input=" + join(problem.input.sizes) + " filter=" + std::to_string(problem.weight.sizes[1]);
  words += flag_word("bias", problem.bias.has_value());
  if (problem.activation != Activation::identity)
    words += " activation=" + name_of(problem.activation, activation_names);
  words += own_words + " dtype=" + name_of(dtype, dtype_names);
  if (problem.weight.dtype != dtype) words += " weight.dtype=" + name_of(problem.weight.dtype, dtype_names);
  if (const DType state = depthwise::causal::state_dtype_of(problem); state != dtype) {
    words += " state.dtype=" + name_of(state, dtype_names);
  }
  if (layout == Layout::channels_last) words += " layout=last";
  for (const auto& [name, view, written] : operands_of(problem)) {
    if (view == &absent_view()) continue;
    if (view->dtype == DType::int64) words += " " + std::string(name) + ".dtype=int64";
    words += view_words(name, *view, View::dense(view->dtype, view->sizes, layout));
  }
  return words;
}

// Takes the operands out of a line.
class Reader {
 public:
  explicit Reader(Line& line) : line_(line), layout_(line.take_layout()) {}

  View view(std::string_view name, DType dtype, const Dims& sizes) {
    return line_.take_view(name, View::dense(dtype, sizes, layout_));
  }

  View indices(std::string_view name, const Dims& sizes) {
    return view(name, line_.take_choice(std::string(name) + ".dtype", dtype_names, DType::int32), sizes);
  }

  /// The view, if the line says NAME=yes.
  std::optional<View> flagged(std::string_view name, DType dtype, const Dims& sizes) {
    if (!line_.take_flag(name)) return std::nullopt;
    return view(name, dtype, sizes);
  }

  template <class Problem>
  Problem filtering() {
    const Word input = line_.take_required("input");
    const Dims sizes = input.integers();
    if (sizes.size() != 3) input.fail("expected batch x channels x steps");
    const DType dtype = line_.take_dtype();
    const DType weight_dtype = line_.take_choice("weight.dtype", dtype_names, dtype);
    return {.input = view("input", dtype, sizes),
            .weight = view("weight", weight_dtype, {sizes[1], count(line_.take_required("filter"), 1)}),
            .output = view("output", dtype, sizes),
            .bias = flagged("bias", weight_dtype, {sizes[1]}),
            .activation = line_.take_choice("activation", activation_names, Activation::identity)};
  }

  static i64 count(const Word& word, i64 least) {
    if (word.integer() < least) word.fail("must be at least " + std::to_string(least));
    if (word.integer() > size_limit) word.fail("the number is too large");
    return word.integer();
  }

 private:
  Line& line_;
  Layout layout_;
};

}  // namespace

std::string line_of(const Causal& problem) {
  std::string words = flag_word("seq_idx", problem.seq_idx.has_value());
  if (problem.cu_seqlens) words += " sequences=" + std::to_string(problem.cu_seqlens->sizes[0] - 1);
  words += flag_word("initial_states", problem.initial_states.has_value());
  words += flag_word("final_states", problem.final_states.has_value());
  words += flag_word("grad_initial_states", problem.gradients && problem.gradients->initial_states);
  return (problem.gradients ? "causal pass=backward" : "causal") + words_of(problem, words);
}

std::string line_of(const CausalUpdate& problem) {
  std::string words = " slots=" + std::to_string(problem.state.sizes[2]);
  words += flag_word("cache_seqlens", problem.cache_seqlens.has_value());
  if (problem.state_indices) words += " rows=" + std::to_string(problem.state.sizes[0]);
  return "causal_update" + words_of(problem, words);
}

Causal depthwise::causal::parse_convolution(Line& line) {
  line.expect_keys(
      "input filter pass bias activation initial_states final_states grad_initial_states seq_idx sequences dtype "
      "layout");
  Reader reader(line);
  auto problem = reader.filtering<Causal>();
  const View& input = problem.input;
  const View& weight = problem.weight;
  const DType state_dtype = line.take_choice("state.dtype", dtype_names, input.dtype);
  Dims states{input.sizes[0], input.sizes[1], weight.sizes[1] - 1};
  if (const auto sequences = line.take("sequences")) {
    states[0] = Reader::count(*sequences, 0);
    problem.cu_seqlens = reader.indices("cu_seqlens", {states[0] + 1});
  }
  if (line.take_flag("seq_idx")) problem.seq_idx = reader.indices("seq_idx", {input.sizes[0], input.sizes[2]});
  problem.initial_states = reader.flagged("initial_states", state_dtype, states);
  problem.final_states = reader.flagged("final_states", state_dtype, states);
  if (line.take_choice("pass", direction_names, false)) {
    CausalGradients gradients{.input = reader.view("grad_input", input.dtype, input.sizes),
                              .weight = reader.view("grad_weight", weight.dtype, weight.sizes),
                              .initial_states = reader.flagged("grad_initial_states", state_dtype, states)};
    if (problem.bias) gradients.bias = reader.view("grad_bias", weight.dtype, problem.bias->sizes);
    problem.gradients = gradients;
  }
  return problem;
}

CausalUpdate depthwise::causal::parse_update(Line& line) {
  line.expect_keys("input filter slots rows cache_seqlens bias activation dtype layout");
  Reader reader(line);
  auto problem = reader.filtering<CausalUpdate>();
  const Dims& input = problem.input.sizes;
  Dims state{input[0], input[1], Reader::count(line.take_required("slots"), 0)};
  if (const auto rows = line.take("rows")) {
    state[0] = Reader::count(*rows, 0);
    problem.state_indices = reader.indices("state_indices", {input[0]});
  }
  problem.state = reader.view("state", line.take_choice("state.dtype", dtype_names, problem.input.dtype), state);
  if (line.take_flag("cache_seqlens")) problem.cache_seqlens = reader.indices("cache_seqlens", {input[0]});
  return problem;
}

}  // namespace chanwise
