// The causal problems on the vector kernels.
//
// Lanes:   a group of neighbouring channels.
// Pieces:  a few steps of one sequence, packed behind their history. In an update, one row.
// Tasks:   a range of groups, for a part of the pieces. Neither depends on the number of threads.
#include <algorithm>
#include <cstring>
#include <vector>

#include "ops/causal/vector/packer.h"
#include "ops/causal/vector/vector.h"
#include "runtime/cpu/threads.h"

namespace chanwise::causal::vector {
namespace {

constexpr i64 most_packed_steps = 1 << 16;  // of a filter, or of an update and its state

struct Piece {
  i64 sequence;  // negative for steps that are in none
  i64 image;
  i64 origin;  // where the sequence starts in its image
  i64 length;  // of the sequence
  i64 begin;   // in the sequence
  i64 count;

  [[nodiscard]] i64 first() const { return origin + begin; }  // in the image
};

// They never overlap, whatever `cu_seqlens` holds. An empty sequence has one, for its states.
std::vector<Piece> pieces_of(const Convolution& shape, i64 piece_steps, const Operands& operands) {
  std::vector<Piece> pieces;
  const auto cut = [&](i64 sequence, i64 image, i64 origin, i64 length) {
    for (i64 begin = 0; begin == 0 || begin < length; begin += piece_steps) {
      pieces.push_back({sequence, image, origin, length, begin, std::min(piece_steps, length - begin)});
    }
  };
  if (!shape.cu_seqlens.present) {
    for (i64 image = 0; image < shape.images; ++image) cut(image, image, 0, shape.steps);
    return pieces;
  }
  i64 begin = 0;
  for (i64 entry = 0; entry <= shape.sequences; ++entry) {
    const i64 end =
        std::clamp(index_at(operands[cu_seqlens_slot], shape.cu_seqlens.is_int64, entry * shape.cu_seqlens.step), begin,
                   shape.steps);
    cut(entry - 1, 0, begin, end - begin);
    begin = end;
  }
  cut(-1, 0, begin, shape.steps - begin);
  return pieces;
}

class Convolver : public Packer {
 public:
  Convolver(const Division& division, const Convolution& shape, const Operands& operands)
      : Packer(division, shape, convolution_gates, operands, division.piece_steps), all_(shape) {}

  void convolve(const Piece& piece) {
    if (piece.sequence < 0) {
      clear(outputs_, piece.count);
    } else {
      kernels_.filter_steps(pack_signal(piece, 0));
    }
    write_outputs(piece.image, piece.first(), piece.count);
    if (all_.final_states.present && piece.sequence >= 0 && piece.begin + piece.count == piece.length) {
      unpack({final_states_slot, all_.final_states, piece.sequence}, 0, history_, after(signal_, piece.count));
    }
  }

  // Adds to the present group's filter gradient, which is among `sums` at a distance of `pitch` vectors per group.
  void differentiate(const Piece& piece, std::byte* sums, i64 pitch) {
    if (piece.sequence < 0) {
      clear(outputs_, piece.count);
      if (all_.output_gate.present) write_output_gate_gradient(piece);
      clear(signal_, piece.count);
      return write_input_gradients(piece, signal_);
    }
    const i64 left = piece.length - piece.begin;
    Steps steps = pack_signal(piece, std::min(history_, left - piece.count));
    steps.sums = after(sums, group_ * pitch);
    if (all_.output_gate.present) {
      kernels_.filter_steps(steps);
      write_output_gate_gradient(piece);
    }
    clear(after(outputs_, -history_), history_);
    pack({output_slot, all_.output, piece.image}, piece.first(), piece.count + steps.ahead, outputs_);
    if (all_.output_gate.present) {
      multiply(outputs_, {gates_.output_gate, all_.output_gate, piece.image}, piece.first(), piece.count + steps.ahead);
    }
    clear(after(outputs_, piece.count + steps.ahead), history_ - steps.ahead);
    kernels_.differentiate_steps(steps);

    // The final states are the signal's vectors from `left` on.
    if (const i64 count = history_ + piece.count - left; all_.final_states.present && count > 0) {
      add(after(signal_, left), {final_states_slot, all_.final_states, piece.sequence}, 0, count);
    }
    write_input_gradients(piece, after(signal_, history_));
    if (all_.grad_initial_states.present && piece.begin == 0) {
      unpack({grad_initial_states_slot, all_.grad_initial_states, piece.sequence}, 0, history_, signal_);
    }
  }

  void store_gradients(i64 group, const Filters& strides, std::byte* sums, i64 parts) {
    group_ = group;
    kernels_.total(sums, all_.taps + 1, parts, kernels_.lanes);
    move_filter(&Convolver::unpack, grad_weight_slot, grad_bias_slot, strides, sums);
  }

 private:
  // From the activation's results.
  void write_output_gate_gradient(const Piece& piece) const {
    multiply(outputs_, {output_slot, all_.output, piece.image}, piece.first(), piece.count);
    unpack({grad_output_gate_slot, all_.grad_output_gate, piece.image}, piece.first(), piece.count, outputs_);
  }

  // From the gradient of what the filter meets.
  void write_input_gradients(const Piece& piece, std::byte* changes) const {
    if (all_.input_gate.present) {
      pack({input_slot, all_.input, piece.image}, piece.first(), piece.count, outputs_);
      kernels_.multiply(outputs_, changes, piece.count);
      unpack({grad_input_gate_slot, all_.grad_input_gate, piece.image}, piece.first(), piece.count, outputs_);
      multiply(changes, {gates_.input_gate, all_.input_gate, piece.image}, piece.first(), piece.count);
    }
    if (all_.adds_input) add(changes, {output_slot, all_.output, piece.image}, piece.first(), piece.count);
    unpack({grad_input_slot, all_.grad_input, piece.image}, piece.first(), piece.count, changes);
  }

  // Only a sequence's first piece reaches into its initial states, because the others begin a filter's length in.
  Steps pack_signal(const Piece& piece, i64 ahead) {
    Steps steps = steps_of(signal_, piece.count);
    steps.ahead = ahead;
    const i64 before = piece.begin == 0 ? history_ : 0;
    if (all_.initial_states.present) {
      pack({initial_states_slot, all_.initial_states, piece.sequence}, 0, before, signal_);
    } else {
      clear(signal_, steps.padding = before);
    }
    const i64 first = piece.first() - history_;
    const i64 end = history_ + piece.count + ahead;
    pack_input(piece.image, first + before, end - before, after(signal_, before));
    if (all_.seq_idx.present && piece.count > 0) steps.ids = pack_ids(piece, end);
    return steps;
  }

  // The kernels compare ids only within a window, and in 32 bits. So a step takes the number of the nearest one in its
  // window that has its id, or else a new number. The initial states have the id of step 0.
  const int* pack_ids(const Piece& piece, i64 count) {
    const auto id_of = [&](i64 step) {
      const i64 offset = all_.seq_idx.offset(piece.image, 0, std::max<i64>(piece.begin - history_ + step, 0));
      return index_at(operands_[seq_idx_slot], all_.seq_idx.is_int64, offset);
    };
    ids_.assign(piece.count + 2 * history_, -1);
    for (i64 step = 0; step < count; ++step) {
      const i64 id = id_of(step);
      if (id < 0) continue;
      const i64 oldest = std::max<i64>(step - history_, 0);
      i64 earlier = step - 1;
      while (earlier >= oldest && id_of(earlier) != id) --earlier;
      ids_[step] = earlier >= oldest ? ids_[earlier] : static_cast<int>(step);
    }
    return ids_.data();
  }

  const Convolution& all_;
  std::vector<int> ids_;
};

class Updater : public Packer {
 public:
  Updater(const Division& division, const Update& shape, const Operands& operands)
      : Packer(division, shape, update_gates, operands, shape.slots + shape.steps), all_(shape) {}

  void update(i64 image) {
    const Optional& rows = all_.state_indices;
    const Row state{state_slot, all_.state,
                    rows.present ? index_at(operands_[state_indices_slot], rows.is_int64, image * rows.step) : image};
    if (state.image < 0 || state.image >= all_.rows) {
      clear(outputs_, all_.steps);
      return write_outputs(image, 0, all_.steps);
    }
    // A ring gives only the history and takes only the new steps. Any other state moves as a whole.
    const Optional& positions = all_.cache_seqlens;
    const bool ring = positions.present && all_.slots > 0;
    const i64 position =
        ring ? index_at(operands_[cache_seqlens_slot], positions.is_int64, image * positions.step) % all_.slots : 0;
    const i64 read = ring ? history_ : all_.slots;
    const i64 written = ring ? std::min(all_.steps, all_.slots) : all_.slots;
    move_slots(&Updater::pack, state, position - read, read, signal_);
    pack_input(image, 0, all_.steps, after(signal_, read));
    kernels_.filter_steps(steps_of(after(signal_, read - history_), all_.steps));
    write_outputs(image, 0, all_.steps);
    move_slots(&Updater::unpack, state, ring ? position + all_.steps - written : 0, written,
               after(signal_, read + all_.steps - written));
  }

 private:
  void move_slots(Move move, const Row& state, i64 position, i64 count, std::byte* packed) const {
    if (count == 0) return;
    const i64 first = slot_of(position, all_.slots);
    const i64 straight = std::min(count, all_.slots - first);
    (this->*move)(state, first, straight, packed);
    if (straight < count) (this->*move)(state, 0, count - straight, after(packed, straight));
  }

  const Update& all_;
};

template <class Kind>
void for_each_task(const Division& division, const auto& shape, const Operands& operands, i64 count, double cycles,
                   auto visit) {
  cpu::share_out(count, cycles, [&](cpu::Tasks& tasks) {
    Kind worker(division, shape, operands);
    while (const auto task = tasks.next()) visit(worker, *task);
  });
}

void convolve(const Division& division, const Convolution& shape, const Filters& gradient, const Operands& operands) {
  const std::vector<Piece> pieces = pieces_of(shape, division.piece_steps, operands);
  const i64 parts = division.parts(std::ssize(pieces));
  const i64 tasks = division.ranges() * parts;
  if (!shape.grad_input.present) {
    return for_each_task<Convolver>(
        division, shape, operands, tasks, division.cycles, [&](Convolver& worker, i64 task) {
          worker.for_each_piece(task, std::ssize(pieces), [&](i64 piece) { worker.convolve(pieces[piece]); });
        });
  }

  // The sums of the filters' gradients: by group, then by part.
  thread_local cpu::Scratch scratch;
  const i64 part_bytes = (shape.taps + 1) * division.kernels->vector_bytes;
  std::byte* const sums = scratch.reserve(division.groups * parts * part_bytes);
  std::memset(sums, 0, division.groups * parts * part_bytes);
  for_each_task<Convolver>(division, shape, operands, tasks, division.cycles, [&](Convolver& worker, i64 task) {
    worker.for_each_piece(task, std::ssize(pieces), [&](i64 piece) {
      worker.differentiate(pieces[piece], sums + task % parts * part_bytes, parts * (shape.taps + 1));
    });
  });
  const auto cycles = static_cast<double>(division.groups * parts * part_bytes) / 4;
  for_each_task<Convolver>(division, shape, operands, division.groups, cycles, [&](Convolver& worker, i64 group) {
    worker.store_gradients(group, gradient, sums + group * parts * part_bytes, parts);
  });
}

void update(const Division& division, const Update& shape, const Operands& operands) {
  constexpr double cycles_per_row = 500;  // Its steps move element by element.
  const double cycles = division.cycles + cycles_per_row * static_cast<double>(division.groups * shape.images);
  const i64 tasks = division.ranges() * division.parts(shape.images);
  for_each_task<Updater>(division, shape, operands, tasks, cycles, [&](Updater& worker, i64 task) {
    worker.for_each_piece(task, shape.images, [&](i64 image) { worker.update(image); });
  });
}

Verdict plan_with(const Target& target, const auto& problem, i64 packed_steps, auto run) {
  const Kernels* kernels = kernels_of(target, problem.input.dtype);
  if (kernels == nullptr) return lacks_instructions;
  if (packed_steps > most_packed_steps) return needs_much_scratch;
  const auto shape = shape_of(problem);
  const Division division = Division::of(problem, shape, *kernels);
  return verdict_of(*kernels, work_of(problem), [=](const Operands& operands) {
    if (division.groups > 0) run(division, shape, operands);
  });
}

}  // namespace

Verdict plan(const Target& target, const Causal& problem) {
  const auto& gradients = problem.gradients;
  const Filters gradient = gradients ? filters_of(gradients->weight, gradients->bias) : Filters{};
  return plan_with(target, problem, history_of(problem.weight.sizes[1], problem.dilation) + 1,
                   [gradient](const Division& division, const Convolution& shape, const Operands& operands) {
                     convolve(division, shape, gradient, operands);
                   });
}

Verdict plan(const Target& target, const CausalUpdate& problem) {
  return plan_with(target, problem, problem.state.sizes[2] + problem.input.sizes[2], update);
}

}  // namespace chanwise::causal::vector
