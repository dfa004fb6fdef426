// Compares what an algorithm makes of made-up operands with the float64 reference, for the commands and the tests. It
// names no operator: each says what is particular to it in the terms of ops/checking.h.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "chanwise/plan.h"
#include "plan/host_tensor.h"
#include "runtime/gpu/tools.h"

namespace chanwise {

struct Finding {
  /// The worst error, as a share of one unit in the last place plus the error allowed to its sum.
  double share_of_bound = 0;
  std::string fault;  // the first, or empty if all is right
};

/// By slot. The problem decides which.
std::vector<Values> made_up(const Problem& problem, Data data);

inline Precision precision_of(std::string_view algorithm) {
  return algorithm.ends_with("_split") ? Precision::split : Precision::standard;
}

/// A problem's operands, and what must become of them.
class Trial {
 public:
  /// One that `is_timed` may be large, so it is judged only at a few places along each of its shared axes.
  Trial(const Problem& problem, Data data, bool is_timed = false);
  Trial(const Problem& problem, const std::vector<Values>& given, Expected expected);

  [[nodiscard]] const std::vector<HostTensor>& operands() const { return operands_; }

  /// Takes a copy of the operands, after a run. All but the results' elements must be as they were.
  [[nodiscard]] Finding judge(const std::vector<HostTensor>& after, Precision precision) const;

 private:
  Problem problem_;
  bool is_timed_ = false;
  std::vector<HostTensor> operands_;
  std::vector<Places> places_;
  Expected expected_;
};

/// Copies of some operands in a device's memory, and one workspace.
class OperandCopies {
 public:
  OperandCopies(Device device, std::vector<HostTensor> operands, std::size_t workspace_bytes, int count = 1);
  OperandCopies(OperandCopies&&) = default;

  /// Calls take turns with the copies.
  [[nodiscard]] const Operands& addresses(std::size_t call = 0) const { return addresses_[call % addresses_.size()]; }
  [[nodiscard]] void* workspace() const { return memories_.empty() ? nullptr : memories_.back().data(); }

  /// The first copy, once the default stream has finished with it.
  const std::vector<HostTensor>& fetch();

 private:
  std::vector<HostTensor> operands_;  // which are the CPU's only copy
  std::vector<gpu::Memory> memories_;
  std::vector<Operands> addresses_;
};

}  // namespace chanwise
