#include "emulator/block.h"

#include <string>
#include <utility>

namespace chanwise::emulator {
namespace {

constexpr std::string_view kernel_end = "the kernel's end";

std::string with_site(std::string_view name, Site site) {
  if (!site.file) return std::string(name);
  const std::string_view path = site.file;
  const std::string_view file = path.substr(path.rfind('/') + 1);
  return std::string(name) + " (" + std::string(file) + ":" + std::to_string(site.line) + ")";
}

[[noreturn, gnu::cold]] void report_divergence(std::string_view instruction, std::string_view other_instruction,
                                               const Thread& other) {
  throw Fault("divergence: at " + std::string(instruction) + " while thread " + std::to_string(other.index) +
              " is at " + with_site(other_instruction, other.site));
}

}  // namespace

Block::Block(const Launch& launch, std::span<const Buffer> buffers, int wavefront_size, std::function<void()> kernel)
    : launch_(launch),
      wavefront_size_(wavefront_size),
      kernel_(std::move(kernel)),
      global_(buffers),
      shared_(launch.shared_bytes),
      threads_(launch.threads) {}

void Block::run(u32 index) {
  static thread_local Stacks stacks(max_block_threads);
  current_ = this;
  index_ = index;
  shared_.start_block();
  std::vector<Thread*> warps;  // the first lane of each that has not exited
  for (int at = 0; at < launch_.threads; ++at) {
    threads_[at] = {.index = at, .context = stacks.start(at, thread_main)};
    if (at % warp_size == 0) warps.push_back(&threads_[at]);
  }

  while (!warps.empty()) {
    for (Thread* first_lane : std::exchange(warps, {})) {
      thread_ = first_lane;
      chanwise_switch_context(&scheduler_, thread_->context);
      if (fault_) std::rethrow_exception(fault_);
      if (instruction_ != kernel_end) warps.push_back(first_lane);
    }
    require_whole_wavefronts(warps);
    shared_.sync_block();
  }

  for (const Thread& thread : threads_) {
    for (const Thread::Copy& copy : thread.copies) shared_.finish_copy(copy.destination);
  }
}

// A wavefront whose warps are in different branches runs one after the other, and would count at the barrier twice.
void Block::require_whole_wavefronts(const std::vector<Thread*>& warps) const {
  for (std::size_t at = 1; at < warps.size(); ++at) {
    const Thread& lower = *warps[at - 1];
    const Thread& upper = *warps[at];
    if (lower.index / wavefront_size_ != upper.index / wavefront_size_) continue;
    if (lower.site.line != upper.site.line || std::string_view(lower.site.file) != upper.site.file) {
      report_divergence(with_site("sync_block", upper.site), "sync_block", lower);
    }
  }
}

void Block::thread_main() {
  Block& block = current();
  Thread& thread = block.thread();
  try {
    block.kernel_();
    thread.site = {};
    block.suspend_warp(kernel_end);
  } catch (const Fault& fault) {
    // An exception cannot leave its fiber, so the scheduler throws it again.
    block.fault_ = std::make_exception_ptr(Fault(with_site(block.launch_.kernel.entry, thread.site) + ", block " +
                                                 std::to_string(block.index_) + ", thread " +
                                                 std::to_string(thread.index) + ": " + fault.what()));
  }
  chanwise_switch_context(&thread.context, block.scheduler_);
}

void Block::sync_block() { suspend_warp("sync_block"); }

void Block::sync_warp() {
  if (arrive("sync_warp")) shared_.sync_warp(thread_->warp());
  run_next_lane();
}

bool Block::arrive(std::string_view instruction) {
  // Each name is spelled once, so its address identifies it.
  if (thread_->lane() == 0) {
    instruction_ = instruction;
  } else if (instruction.data() != instruction_.data() || thread_->site.line != thread_[-1].site.line) {
    report_divergence(instruction, instruction_, thread_[-1]);
  }
  return is_last_lane();
}

bool Block::is_last_lane() const { return thread_->lane() == warp_size - 1 || thread_ == &threads_.back(); }

void Block::require_full_warp() const {
  if (thread_->lane() != warp_size - 1) throw Fault(std::string(instruction_) + " in a partial warp");
}

void Block::run_next_lane() {
  Thread* from = thread_;
  thread_ = is_last_lane() ? from - from->lane() : from + 1;
  if (thread_ != from) chanwise_switch_context(&from->context, thread_->context);
}

void Block::suspend_warp(std::string_view instruction) {
  if (arrive(instruction)) {
    chanwise_switch_context(&thread_->context, scheduler_);
  } else {
    run_next_lane();
  }
}

}  // namespace chanwise::emulator
