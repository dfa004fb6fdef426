// Schedules a block's threads. Warps take turns, each running to its next barrier; within a warp, lanes take turns,
// each running to its next warp-wide instruction. A barrier and leaving the kernel are such instructions too, so
// whatever would deadlock a GPU shows up as lanes that disagree, or as warps that all wait.
//
// With the twin lanes of device/amd/twins.h a warp has 64 lanes. A card runs twins in step, so here they meet before
// either writes, and count as one thread.
#pragma once

#include <array>
#include <exception>
#include <functional>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "device/amd/twins.h"
#include "device/tensor_map.h"
#include "emulator/barrier.h"
#include "emulator/fiber.h"
#include "emulator/instructions.h"
#include "emulator/memory.h"

namespace chanwise::emulator {

struct Thread {
  struct Copy {
    SharedMemory::Range destination;
    int group;
  };

  int index = 0;
  int twin = 0;
  Context context = nullptr;
  Site site{};               // of its latest instruction
  std::vector<Copy> copies;  // in flight
  int committed_groups = 0;
  std::vector<AsyncProduct> products;  // in flight
  int committed_products = 0;
  std::vector<std::vector<SharedMemory::Range>> stores;  // the boxes that the copy engine may still read

  [[nodiscard]] int warp() const { return index / warp_size; }
  [[nodiscard]] int lane() const { return index % warp_size; }
  [[nodiscard]] Actor actor() const { return {static_cast<u16>(warp()), static_cast<u16>(lane())}; }
};

/// What each lane of a warp brings to an instruction.
template <class Registers>
class Lanes {
 public:
  explicit Lanes(void* const* registers) : registers_(registers) {}
  Registers& operator[](int lane) const { return *static_cast<Registers*>(registers_[lane]); }

 private:
  void* const* registers_;
};

class Block {
 public:
  /// Every thread calls `kernel`. `mapped` has those of the launch's pointers that a tensor map names.
  Block(const Launch& launch, std::span<const Buffer> buffers, std::span<void* const> mapped, int wavefront_size,
        std::function<void()> kernel);

  /// Runs block `index` of the launch to its end.
  void run(u32 index);

  // The rest is for the running thread.

  static Block& current() { return *current_; }
  /// Also notes the thread's place in the source.
  static Block& at(Site site) {
    current_->thread_->site = site;
    return *current_;
  }

  [[nodiscard]] const Launch& launch() const { return launch_; }
  [[nodiscard]] u32 index() const { return index_; }
  [[nodiscard]] int wavefront_size() const { return wavefront_size_; }
  Thread& thread() { return *thread_; }
  GlobalMemory& global() { return global_; }
  SharedMemory& shared() { return shared_; }
  /// By their offsets in shared memory, or by their names, negated.
  std::map<int, Barrier>& barriers() { return barriers_; }
  [[nodiscard]] bool has_twins() const { return twins_ == 2; }
  /// The running lane's number in its warp, as the card counts.
  [[nodiscard]] int hardware_lane() const {
    return has_twins() ? twin_lane(thread_->lane(), thread_->twin) : thread_->lane();
  }
  [[nodiscard]] bool is_last_lane() const;
  [[nodiscard]] std::byte* tensor_of(const TensorMap& map) const;

  void sync_block();
  void sync_warp();
  /// The warp gives up its turn, and has no other before the phase has ended.
  void wait(std::string_view instruction, const Barrier& barrier, int phase);

  /// Waits for the thread's other twin, and returns the note that it brought. The first twin goes on first.
  u64 meet_twin(std::string_view instruction, u64 note);
  /// Whether this lane is the one to carry out what a thread does once, at a place on which its twins must agree.
  bool acts_at(std::string_view instruction, u64 place);

  /// Waits for all the warp's lanes. The last to arrive calls `execute` for them all.
  template <class Registers>
  void together(std::string_view instruction, Registers& registers, void (*execute)(Lanes<Registers>)) {
    registers_[hardware_lane()] = &registers;
    if (arrive(instruction)) {
      require_full_warp();
      execute(Lanes<Registers>(registers_.data()));
    }
    run_next_lane();
  }

 private:
  /// A warp that has not exited, and what it waits for.
  struct Warp {
    Thread* first_lane;
    std::string_view instruction;
    const Barrier* barrier = nullptr;
    int phase = 0;
  };

  static void thread_main();

  /// Gives a turn to each warp that can go on, and tells whether there was one. `late_warp` stays at a `wait_barrier`.
  bool take_turns(int late_warp);
  /// For when none can.
  void pass_block_barrier();
  void require_whole_wavefronts() const;

  /// Whether this lane is the last of its warp to reach the instruction.
  bool arrive(std::string_view instruction);
  void require_full_warp() const;
  void run_next_lane();
  /// Waits for the rest of the warp, which then gives up its turn.
  void suspend_warp(std::string_view instruction);

  static inline thread_local Block* current_ = nullptr;

  const Launch& launch_;
  std::span<void* const> mapped_;
  int wavefront_size_;
  int twins_;  // lanes for each thread
  std::function<void()> kernel_;
  GlobalMemory global_;
  SharedMemory shared_;
  std::vector<Thread> threads_;

  u32 index_ = 0;
  std::map<int, Barrier> barriers_;
  std::vector<Warp> warps_;
  Warp* warp_ = nullptr;
  Context scheduler_ = nullptr;
  Thread* thread_ = nullptr;
  std::string_view instruction_;  // at which the earlier lanes of the running warp wait
  std::array<void*, 2 * warp_size> registers_{};
  std::string_view meeting_;  // at which a first twin waits
  std::array<u64, 2> notes_{};
  std::exception_ptr fault_;
};

}  // namespace chanwise::emulator
