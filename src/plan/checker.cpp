#include "plan/checker.h"

#include <cmath>
#include <limits>

#include "core/line.h"
#include "plan/problem.h"

namespace chanwise {
namespace {

// Drawing every element of a large operand would take longer than timing it, so this many repeat. It is a prime, so
// that no two images or channels come out equal.
constexpr std::int64_t most_drawn = 1'000'003;

decltype(auto) with_checking(const Problem& problem, auto action) {
  return std::visit([&]<class Kind>(const Kind& own) { return action(checking_of<Kind>(), own); }, problem);
}

std::vector<HostTensor> made_up_tensors(const Problem& problem, Data data, bool is_timed) {
  std::mt19937 random(std::hash<std::string>{}(to_string(problem)));
  std::vector<HostTensor> tensors;
  for (const OperandInfo& operand : describe_operands(problem)) {
    const View& view = operand.view ? *operand.view : absent_view();
    const std::int64_t count = element_count(view.sizes);
    Filling filling{.slot = static_cast<Slot>(tensors.size()),
                    .dtype = view.dtype,
                    .data = data,
                    .is_timed = is_timed,
                    .random = random,
                    .values = Values(is_timed ? std::min(count, most_drawn) : count, std::nan(""))};
    if (!operand.written) filling.draw(/*with_non_finite=*/operand.axes.batch);
    with_checking(problem, [&](const auto& checking, const auto& own) { checking.fill(own, filling); });
    tensors.emplace_back(view, filling.values);
  }
  return tensors;
}

std::vector<SharedAxis> shared_axes_of(const Problem& problem) {
  SharedAxes axes;
  for (Slot slot = 0; const OperandInfo& operand : describe_operands(problem)) {
    if (operand.axes.batch) axes.batch.push_back({slot, 0});
    if (operand.axes.channel) axes.channel.push_back({slot, operand.axes.batch ? 1U : 0U});
    ++slot;
  }
  with_checking(problem, [&](const auto& checking, const auto& own) { checking.share(own, axes); });
  axes.others.insert(axes.others.end(), {axes.batch, axes.channel});
  return axes.others;
}

// Keeps the first, the middle and the last place, unless a result sums over this axis.
void thin_out(SharedAxis shared, const std::vector<Operand>& operands, std::vector<Places>& places) {
  std::erase_if(shared, [&](const OperandAxis& one) { return operands[one.slot].view == &absent_view(); });
  for (Slot slot = 0; slot < std::ssize(operands); ++slot) {
    if (operands[slot].written && std::ranges::count(shared, slot, &OperandAxis::slot) == 0) return;
  }
  const auto size = [&](const OperandAxis& one) { return operands[one.slot].view->sizes[one.axis]; };
  const std::int64_t count = shared.empty() ? 0 : size(std::ranges::min(shared, {}, size));
  if (count == 0) return;
  for (const OperandAxis& one : shared) {
    std::erase_if(places[one.slot][one.axis], [&](std::int64_t own) {
      const std::int64_t place = one.repeats ? own % count : own / (size(one) / count);
      return place != 0 && place != count / 2 && place != count - 1;
    });
  }
}

std::vector<Places> places_in(const Problem& problem, bool few) {
  const std::vector<Operand> operands = operands_in(problem);
  std::vector<Places> places;
  places.reserve(operands.size());
  for (const Operand& operand : operands) places.push_back(all_places(*operand.view));
  if (!few) return places;
  for (const SharedAxis& shared : shared_axes_of(problem)) thin_out(shared, operands, places);
  return places;
}

// The problem that those places make by themselves.
Problem narrowed(Problem problem, const std::vector<Places>& places) {
  for (std::size_t slot = 0; const Operand& operand : operands_in(problem)) {
    Dims sizes;
    for (const auto& kept : places[slot++]) sizes.push_back(std::ssize(kept));
    if (sizes != operand.view->sizes) const_cast<View&>(*operand.view) = View::dense(operand.view->dtype, sizes);
  }
  return problem;
}

std::vector<Values> read_all(const std::vector<HostTensor>& tensors, const std::vector<Places>& places) {
  std::vector<Values> values(tensors.size());
  std::ranges::transform(tensors, places, values.begin(), &HostTensor::read);
  return values;
}

// Rounding is monotonic, so a sum within `slack` of the true one rounds to a value between these two.
bool is_acceptable(DType dtype, double got, double want, double slack) {
  if (!std::isfinite(want)) return got == want || (std::isnan(got) && std::isnan(want));
  return got >= rounded(dtype, want - slack) && got <= rounded(dtype, want + slack);
}

double last_place_of(DType dtype, double value) {
  if (!is_floating(dtype)) return 1;
  constexpr std::array fraction_bits{10, 7, 23, 52};
  constexpr std::array least_exponent{-14, -126, -126, -1022};
  const auto index = static_cast<std::size_t>(dtype);
  return std::ldexp(1, std::max(std::ilogb(value), least_exponent[index]) - fraction_bits[index]);
}

}  // namespace

std::vector<Values> made_up(const Problem& problem, Data data) {
  return read_all(made_up_tensors(problem, data, false), places_in(problem, false));
}

Trial::Trial(const Problem& problem, Data data, bool is_timed)
    : problem_(problem),
      is_timed_(is_timed),
      operands_(made_up_tensors(problem, data, is_timed)),
      places_(places_in(problem, is_timed)),
      expected_(with_checking(narrowed(problem, places_), [&](const auto& checking, const auto& own) {
        return checking.expect(own, data, read_all(operands_, places_));
      })) {}

Trial::Trial(const Problem& problem, const std::vector<Values>& given, Expected expected)
    : problem_(problem), places_(places_in(problem, false)), expected_(std::move(expected)) {
  for (const Operand& operand : operands_in(problem)) operands_.emplace_back(*operand.view, given[operands_.size()]);
}

Finding Trial::judge(const std::vector<HostTensor>& after, Precision precision) const {
  constexpr double infinity = std::numeric_limits<double>::infinity();
  Finding finding;
  const std::vector<Operand> roles = operands_in(problem_);
  for (std::size_t slot = 0; slot < roles.size(); ++slot) {
    const std::string name(roles[slot].name);
    if (!roles[slot].written) {
      if (!after[slot].has_bytes_of(operands_[slot])) return {infinity, name + " was changed"};
      continue;
    }
    if (!is_timed_ && !after[slot].has_surroundings_of(operands_[slot])) {
      return {infinity, name + " has a stray write around its elements"};
    }
    // 32 roundings of the sum's type: the accuracy that the documentation states.
    const DType dtype = roles[slot].view->dtype;
    const bool widens = precision == Precision::split && !expected_.counts_split;
    const double share = widens ? 0x1p-15 : std::ldexp(32, dtype == DType::float64 ? -53 : -24);
    const Values& magnitudes = expected_.magnitudes[slot];
    const std::vector<bool>& may_be_nan = expected_.may_be_nan[slot];
    const Values results = after[slot].read(places_[slot]);
    for (std::size_t i = 0; i < results.size(); ++i) {
      const double got = results[i];
      const double want = expected_.wanted[slot][i];
      if (got == want || (std::isnan(got) && !may_be_nan.empty() && may_be_nan[i])) continue;
      const double slack = magnitudes.empty() || !std::isfinite(magnitudes[i]) ? 0 : share * std::abs(magnitudes[i]);
      const bool is_right = is_acceptable(dtype, got, want, slack);
      if (!is_right && finding.fault.empty()) {
        finding.fault = name + " element " + std::to_string(i) + " is " + real_text(got) + ", not " + real_text(want);
      }
      // A result that rightly overflows or wraps around has no error.
      const double error = std::abs(got - want) / (last_place_of(dtype, want) + slack);
      if (is_right && !(error <= 1)) continue;
      finding.share_of_bound = std::max(finding.share_of_bound, std::isnan(error) ? infinity : error);
    }
  }
  return finding;
}

OperandCopies::OperandCopies(Device device, std::vector<HostTensor> operands, std::size_t workspace_bytes, int count)
    : operands_(std::move(operands)), addresses_(count) {
  for (Operands& addresses : addresses_) {
    for (std::size_t slot = 0; slot < operands_.size(); ++slot) {
      void* copy = operands_[slot].bytes().data();
      if (device.is_gpu()) {
        memories_.emplace_back(device, operands_[slot].bytes().size()).upload(copy);
        copy = memories_.back().data();
      }
      addresses[slot] = operands_[slot].first_in(copy);
    }
  }
  if (device.is_gpu()) memories_.emplace_back(device, workspace_bytes);
}

const std::vector<HostTensor>& OperandCopies::fetch() {
  for (std::size_t slot = 0; !memories_.empty() && slot < operands_.size(); ++slot) {
    memories_[slot].download(operands_[slot].bytes().data());
  }
  return operands_;
}

}  // namespace chanwise
