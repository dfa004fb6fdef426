#include "emulator/block.h"

#include <algorithm>
#include <string>
#include <utility>

#include "runtime/matrix_cores.h"

namespace chanwise::emulator {
namespace {

constexpr std::string_view kernel_end = "the kernel's end";
constexpr std::string_view block_barrier = "sync_block";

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

Block::Block(const Launch& launch, std::span<const Buffer> buffers, std::span<void* const> mapped, int wavefront_size,
             std::function<void()> kernel)
    : launch_(launch),
      mapped_(mapped),
      wavefront_size_(wavefront_size),
      twins_(has_twin_lanes(launch.kernel) ? 2 : 1),
      kernel_(std::move(kernel)),
      global_(buffers),
      shared_(launch.shared_bytes),
      threads_(static_cast<std::size_t>(launch.threads) * twins_) {}

void Block::run(u32 index) {
  static thread_local Stacks stacks(max_block_threads);
  current_ = this;
  index_ = index;
  shared_.start_block();
  barriers_.clear();
  for (int at = 0; at < std::ssize(threads_); ++at) {
    threads_[at] = {.index = at / twins_, .twin = at % twins_, .context = stacks.start(at, thread_main)};
    if (at % (twins_ * warp_size) == 0) warps_.push_back({.first_lane = &threads_[at]});
  }

  // In most blocks one warp leaves each `wait_barrier` as late as can be, so the others get as far ahead as they may.
  const int late = static_cast<int>(index % (warps_.size() + 1)) - 1;
  while (!warps_.empty()) {
    if (!take_turns(late) && !take_turns(-1)) pass_block_barrier();
  }

  for (const Thread& thread : threads_) {
    for (const Thread::Copy& copy : thread.copies) shared_.finish_copy(copy.destination);
  }
}

bool Block::take_turns(int late_warp) {
  bool any = false;
  for (Warp& warp : warps_) {
    if (warp.instruction == block_barrier || (warp.barrier && !warp.barrier->has_ended(warp.phase))) continue;
    if (warp.instruction == "wait_barrier" && warp.first_lane->warp() == late_warp) continue;
    if (warp.barrier) shared_.acquire(warp.first_lane->warp(), std::exchange(warp.barrier, nullptr)->ended());
    warp_ = &warp;
    thread_ = warp.first_lane;
    chanwise_switch_context(&scheduler_, thread_->context);
    if (fault_) std::rethrow_exception(fault_);
    warp.instruction = instruction_;
    any = true;
  }
  std::erase_if(warps_, [](const Warp& warp) { return warp.instruction == kernel_end; });
  return any;
}

void Block::pass_block_barrier() {
  if (std::ranges::any_of(warps_, &Warp::barrier)) {
    std::string message = std::string(launch_.kernel.entry) + ", block " + std::to_string(index_) + ": deadlock";
    for (const Warp& warp : warps_) {
      message += "\n  warp " + std::to_string(warp.first_lane->warp()) + " is at " +
                 with_site(warp.instruction, warp.first_lane->site);
      if (warp.barrier) message += " for phase " + std::to_string(warp.phase) + ", and " + warp.barrier->state();
    }
    throw Fault(message);
  }
  require_whole_wavefronts();
  shared_.sync_block();
  for (Warp& warp : warps_) warp.instruction = {};
}

// A wavefront whose warps are in different branches runs one after the other, and would count at the barrier twice.
void Block::require_whole_wavefronts() const {
  for (std::size_t at = 1; at < warps_.size(); ++at) {
    const Thread& lower = *warps_[at - 1].first_lane;
    const Thread& upper = *warps_[at].first_lane;
    if (twins_ * lower.index / wavefront_size_ != twins_ * upper.index / wavefront_size_) continue;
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
    if (!thread.stores.empty()) throw Fault("missing wait: the copy engine may still read shared memory at the end");
    block.suspend_warp(kernel_end);
  } catch (const Fault& fault) {
    // An exception cannot leave its fiber, so the scheduler throws it again.
    block.fault_ = std::make_exception_ptr(Fault(with_site(block.launch_.kernel.entry, thread.site) + ", block " +
                                                 std::to_string(block.index_) + ", thread " +
                                                 std::to_string(thread.index) + ": " + fault.what()));
  }
  chanwise_switch_context(&thread.context, block.scheduler_);
}

void Block::sync_block() { suspend_warp(block_barrier); }

void Block::wait(std::string_view instruction, const Barrier& barrier, int phase) {
  if (thread_->lane() > 0 && instruction == instruction_ && (warp_->barrier != &barrier || warp_->phase != phase)) {
    throw Fault("divergence: a warp's lanes wait for different barriers or phases");
  }
  warp_->barrier = &barrier;
  warp_->phase = phase;
  suspend_warp(instruction);
}

std::byte* Block::tensor_of(const TensorMap& map) const {
  if (std::cmp_greater_equal(map.pointer, mapped_.size()) || !mapped_[map.pointer]) {
    throw Fault("a tensor map that the constant tensor_maps does not count");
  }
  return static_cast<std::byte*>(mapped_[map.pointer]);
}

void Block::sync_warp() {
  if (arrive("sync_warp")) shared_.sync_warp(thread_->warp());
  run_next_lane();
}

u64 Block::meet_twin(std::string_view instruction, u64 note) {
  Thread* const own = thread_;
  if (own->twin == 0) {
    meeting_ = instruction;
    notes_[0] = note;
    chanwise_switch_context(&own->context, (++thread_)->context);
    return notes_[1];
  }
  if (instruction.data() != meeting_.data() || own->site.line != own[-1].site.line)
    report_divergence(instruction, meeting_.empty() ? instruction_ : meeting_, own[-1]);
  meeting_ = {};
  const u64 other = notes_[0];
  notes_[1] = note;
  chanwise_switch_context(&own->context, (--thread_)->context);
  return other;
}

bool Block::acts_at(std::string_view instruction, u64 place) {
  if (has_twins() && meet_twin(instruction, place) != place)
    throw Fault("divergence: a thread's twins give " + std::string(instruction) + " different places");
  return thread_->twin == 0;
}

bool Block::arrive(std::string_view instruction) {
  if (!meeting_.empty()) report_divergence(instruction, meeting_, thread_[-1]);
  // Each name is spelled once, so its address identifies it.
  if (thread_->lane() == 0 && thread_->twin == 0) {
    instruction_ = instruction;
  } else if (instruction.data() != instruction_.data() || thread_->site.line != thread_[-1].site.line) {
    report_divergence(instruction, instruction_, thread_[-1]);
  }
  return is_last_lane();
}

bool Block::is_last_lane() const {
  return (thread_->lane() == warp_size - 1 && thread_->twin == twins_ - 1) || thread_ == &threads_.back();
}

void Block::require_full_warp() const {
  if (thread_->lane() != warp_size - 1) throw Fault(std::string(instruction_) + " in a partial warp");
}

void Block::run_next_lane() {
  Thread* from = thread_;
  thread_ = is_last_lane() ? from - (from->lane() * twins_ + from->twin) : from + 1;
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
