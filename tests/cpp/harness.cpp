#include "harness.h"

#include "emulator/emulator.h"
#include "plan/problem.h"
#include "runtime/cards.h"

namespace chanwise::testing {
namespace {

void run_emulated(const Problem& problem, const Schedule& schedule, Executor executor,
                  std::vector<HostTensor>& tensors) {
  const auto target = executor == Executor::amd_wave32   ? emulator::Target::amd_wave32
                      : executor == Executor::amd_wave64 ? emulator::Target::amd_wave64
                                                         : emulator::Target::nvidia;
  std::vector<std::byte> workspace(schedule.workspace_bytes, std::byte{0xff});
  std::vector<emulator::Buffer> buffers{{workspace.data(), workspace.size(), true}};
  Operands operands{};
  for (std::size_t slot = 0; const Operand& role : operands_in(problem)) {
    HostTensor& tensor = tensors[slot];
    operands[slot++] = tensor.first_in(tensor.bytes().data());
    buffers.push_back({tensor.spanned().data(), tensor.spanned().size(), role.written});
  }
  for (const Launch& launch : schedule.launches) {
    if (launch.blocks > 0) emulator::run(launch, operands, workspace.data(), buffers, target);
  }
}

std::vector<HostTensor> after_running(const Problem& problem, const Schedule& schedule, Executor executor,
                                      std::vector<HostTensor> tensors) {
  if (executor != Executor::gpu && executor != Executor::cpu) {
    run_emulated(problem, schedule, executor, tensors);
    return tensors;
  }
  OperandCopies copies(executor == Executor::gpu ? Device::cuda() : Device::cpu(), std::move(tensors),
                       schedule.workspace_bytes);
  if (executor == Executor::gpu) {
    gpu::Program(Device::cuda(), schedule.launches).run(copies.addresses(), copies.workspace(), nullptr);
  } else {
    schedule.on_host(copies.addresses());
  }
  return copies.fetch();
}

::testing::AssertionResult passes(const Trial& trial, const Problem& problem, const Schedule& schedule,
                                  Executor executor, Precision precision) {
  const Finding finding = trial.judge(after_running(problem, schedule, executor, trial.operands()), precision);
  if (finding.fault.empty()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << to_string(problem) << " [" << schedule.label << "]: " << finding.fault;
}

}  // namespace

bool is_present(Executor executor) { return executor != Executor::gpu || gpu::device_count(Device::Kind::cuda) > 0; }

const Gpu* card_of(Executor executor) {
  switch (executor) {
    case Executor::cpu:
      return nullptr;
    case Executor::gpu:
      return &gpu::describe(Device::cuda());
    case Executor::amd_wave32:
      return &*std::ranges::find(known_cards(), "rx7900", &Gpu::name);
    case Executor::amd_wave64:
      return &*std::ranges::find(known_cards(), "mi300x", &Gpu::name);
    default:
      return &h100;
  }
}

Depthwise parse_depthwise(const std::string& line) { return std::get<Depthwise>(parse_problem("depthwise " + line)); }

Values make_values(const View& view, Data data, bool activation, std::mt19937& random) {
  Filling filling{.dtype = view.dtype, .data = data, .random = random, .values = Values(element_count(view.sizes))};
  filling.draw(activation);
  return HostTensor(view, filling.values).read(all_places(view));
}

std::vector<Values> results_of(const Problem& problem, const Schedule& schedule, Executor executor,
                               const std::vector<Values>& given) {
  const std::vector<Operand> roles = operands_in(problem);
  std::vector<Values> results;
  for (const HostTensor& tensor : after_running(problem, schedule, executor, Trial(problem, given, {}).operands())) {
    results.push_back(tensor.read(all_places(*roles[results.size()].view)));
  }
  return results;
}

::testing::AssertionResult turns_into(const Problem& problem, const Schedule& schedule, Executor executor,
                                      const std::vector<Values>& given, const std::vector<Values>& wanted,
                                      const std::function<Leeway(std::size_t, std::size_t)>& leeway,
                                      Precision precision) {
  Expected expected{wanted};
  for (std::size_t slot = 0; const Operand& role : operands_in(problem)) {
    for (std::size_t i = 0; role.written && i < wanted[slot].size(); ++i) {
      const auto [magnitude, may_be_nan] = leeway(slot, i);
      expected.magnitudes[slot].push_back(magnitude);
      expected.may_be_nan[slot].push_back(may_be_nan);
    }
    ++slot;
  }
  return passes(Trial(problem, given, expected), problem, schedule, executor, precision);
}

::testing::AssertionResult matches_reference(const Problem& problem, const Schedule& schedule, Data data,
                                             Executor executor, Precision precision) {
  return passes(Trial(problem, data), problem, schedule, executor, precision);
}

}  // namespace chanwise::testing
