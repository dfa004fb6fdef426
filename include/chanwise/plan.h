// Plan once, run often: Problem -> Plan -> run. Everything here is thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "chanwise/causal.h"
#include "chanwise/correlation.h"
#include "chanwise/depthwise.h"
#include "chanwise/depthwise_block.h"
#include "chanwise/device.h"
#include "chanwise/error.h"
#include "chanwise/fused_wgrad.h"
#include "chanwise/gate.h"
#include "chanwise/layer_norm.h"
#include "chanwise/local_share.h"
#include "chanwise/lookup.h"
#include "chanwise/norm.h"
#include "chanwise/pad.h"
#include "chanwise/quantized_conv.h"
#include "chanwise/sliding_window.h"
#include "chanwise/threads.h"

namespace chanwise {

/// One pass of one operator. This list is the registry of operators, and later releases add to it.
using Problem = std::variant<Depthwise, Causal, CausalUpdate, Correlation, SlidingWindow, Pad, LocalShare, FusedWgrad,
                             Norm, DepthwiseBlock, LayerNorm, Gate, Glu, Pyramid, Lookup, VolumeLookup, QuantizedConv>;

/// The problem as one line of text, such as "depthwise input=8x96x56x56 filter=13x13 padding=6 dtype=bfloat16".
std::string to_string(const Problem& problem);

/// The inverse of `to_string`.
Problem parse_problem(std::string_view line);

/// The entrance of every front end. `call` is a problem line that need not say what the views do, such as "depthwise
/// padding=same". Operands that have no view there, as a rule the results, are dense, in the input's layout.
Problem make_problem(std::string_view call, std::span<const NamedView> views);

struct OperandInfo {
  std::string_view name;
  std::optional<View> view;  ///< Empty if the problem lacks it.
  bool written = false;
  Axes axes;
};

/// All that the operator can have, in the order of `Plan::run`. Given just its name, only names and axes count.
std::vector<OperandInfo> describe_operands(const Problem& problem);
std::vector<OperandInfo> describe_operands(std::string_view operator_name);

/// What a caller asks of the algorithm. Every algorithm gives the same bits on every run.
struct Options {
  /// The name of the algorithm to use. If empty, the tuning file decides, or else the lowest estimate.
  std::string algorithm;
  std::size_t workspace_limit = std::numeric_limits<std::size_t>::max();
  /// An image's results must have the same bits in a batch of any size. docs/limits.md gives the cost.
  bool batch_invariant = false;
  /// Lets float32 run on tensor cores, with an error of up to 2^-15 of the sum of the products' magnitudes.
  bool allow_split = false;

  bool operator==(const Options&) const = default;
};

/// A problem with its algorithm chosen and its kernels loaded. Copies are cheap.
class Plan {
 public:
  /// Validates, chooses and compiles, or finds all that done in the plan cache.
  Plan(const Problem& problem, Device device, const Options& options = {});

  [[nodiscard]] std::string_view algorithm() const;
  [[nodiscard]] std::size_t workspace_bytes() const;

  /// On a GPU this only launches kernels on `stream`, a CUstream or a hipStream_t, so a graph can capture it.
  /// `workspace` is memory on the plan's device, aligned to `max_alignment`; it may be null if none is needed.
  void run(const Operands& operands, void* workspace = nullptr, void* stream = nullptr) const;

  /// The same for a plan for the CPU, on the caller's threads instead of OpenMP's.
  void run(const Operands& operands, void* workspace, ThreadPool& threads) const;

 private:
  struct Prepared;
  std::shared_ptr<const Prepared> prepared_;
};

/// What one algorithm says of a problem.
struct Candidate {
  std::string algorithm;
  /// Why it declines; empty if it accepts.
  std::string refusal;
  double estimate_us = 0;
  std::size_t workspace_bytes = 0;
};

/// Every algorithm for the device, the chosen one first. Compiles nothing.
std::vector<Candidate> explain(const Problem& problem, Device device, const Options& options = {});

/// How often each algorithm has run in this process.
std::map<std::string, std::uint64_t> counters();

}  // namespace chanwise
