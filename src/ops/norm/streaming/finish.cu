// Adds up the parts of each channel in a fixed order, and works out what follows from the totals.
// Tiles:  block = a few channels; thread = every few parts of one of them. These kernels are a chain of latencies, so
//         all of a thread's loads start before it waits for any, and nothing is divided.
// Limits: a block has at most one channel for each team.
#include "ops/norm/definition.h"
#include "ops/norm/streaming/block_sums.cuh"

namespace chanwise::norm {

// The compiler would convert a parameter first of all, and so wait for it before it loads any part.
template <class T>
__device__ inline Sum late(T value) {
  return opaque(widen(value));
}

class Finisher {
 public:
  __device__ explicit Finisher(const Finish& finish)
      : finish_(finish),
        group_(finish.tiles.quotient(static_cast<int>(block_index()))),
        is_branch_(group_ == finish.groups),
        first_((static_cast<int>(block_index()) - group_ * finish.tiles.value) * finish.block.lanes),
        channel_(lesser(first_ + finish.block.team.quotient(thread_index()), finish.channels - 1)) {
    if (is_branch_) group_ = 0;
  }

  [[nodiscard]] __device__ int group() const { return group_; }
  [[nodiscard]] __device__ const FinishSide& side() const { return finish_.sides[is_branch_ ? 1 : 0]; }
  /// This block's, of the main norm's operand and the branch's.
  template <class T>
  [[nodiscard]] __device__ T* own(T* main, T* branch) const {
    return is_branch_ ? branch : main;
  }
  /// The one whose total this thread may get.
  [[nodiscard]] __device__ int channel() const { return channel_; }

  /// That channel's element of a vector, by the vector's number among the kernel's.
  [[nodiscard]] __device__ Parameter read(int number, const Parameter* vector) const {
    return side().present[number] ? load_global(vector + channel_ * side().steps[number]) : Parameter{};
  }
  __device__ void write(int number, Parameter* vector, double value) const {
    if (!side().present[number]) return;
    store_global(vector + channel_ * side().steps[number], narrow<Parameter>(static_cast<Sum>(value)));
  }

  template <class Table>
  __device__ void write_rows(Sum* table, const Table& values) const {
#pragma unroll
    for (const Sum value : values.rows) store_global(table + channel_, value), table += finish_.channels;
  }

  template <class Sums, class Use>
  __device__ void add_up(const Sum* parts, const Use& use) const {
    const Block& block = finish_.block;
    const Place place(block);
    const i64 count = side().parts, field_step = finish_.groups * count * finish_.channels;
    const Sum* const mine = parts + group_ * count * finish_.channels + first_ + place.lane;
    Sums total[1] = {};
#pragma unroll 1
    for (i64 first = place.level; first < count && first_ + place.lane < finish_.channels;
         first += finish_batch * block.depth) {
      const auto left = static_cast<int>(lesser<i64>(count - first, finish_batch * block.depth));
      Sums terms[finish_batch] = {};
#pragma unroll
      for (int i = 0; i < finish_batch; ++i) {
        each_field(terms[i], [&](int field, Sum& value) {
          const Sum* const start = opaque(mine + field * field_step + first * finish_.channels);
          if (i * block.depth < left) value = load_global(start + i64{i * block.depth} * finish_.channels);
        });
      }
#pragma unroll
      for (int apart = 1; apart < finish_batch; apart *= 2) {
#pragma unroll
        for (int i = 0; i < finish_batch; i += 2 * apart) terms[i].merge(terms[i + apart]);
      }
      total[0].merge(terms[0]);
    }
    add_up_block<true>(block, total, [&](int slot, const Sums& sums) {
      if (first_ + slot < finish_.channels) use(sums);
    });
  }

 private:
  const Finish& finish_;
  int group_;
  bool is_branch_;
  int first_, channel_;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    norm_finish_statistics(const __grid_constant__ Finish finish, const Sum* parts, Sum* moments,
                           const Parameter* weights, const Parameter* biases, Parameter* means, Parameter* variances,
                           const Sum* branch_parts, Sum* branch_moments, const Parameter* branch_weights,
                           const Parameter* branch_biases, Parameter* branch_means, Parameter* branch_variances,
                           const void* momentum_bits) {
  follow_earlier_kernels();
  const Finisher finisher(finish);
  const FinishSide& side = finisher.side();
  means = finisher.own(means, branch_means), variances = finisher.own(variances, branch_variances);
  const Parameter weight = finisher.read(0, finisher.own(weights, branch_weights));
  const Parameter bias = finisher.read(1, finisher.own(biases, branch_biases));
  const Parameter given_mean = finisher.read(2, means), given_variance = finisher.read(3, variances);
  finisher.add_up<Moments<Sum>>(finisher.own(parts, branch_parts), [&](const Moments<Sum>& batch) {
    const auto [count, batch_mean, squares] = batch;
    const Sum running_mean = late(given_mean), running_variance = late(given_variance);
    const Sum mean = side.frozen ? running_mean : batch_mean;
    const Sum variance = side.frozen ? running_variance : squares * reciprocal(greater<Sum>(count, 1));
    const Sum inverse = reciprocal_root(variance + static_cast<Sum>(side.epsilon));
    finisher.write_rows(finisher.own(moments, branch_moments),
                        ChannelMoments<Sum>::of(mean, inverse, side.present[0] ? late(weight) : 1, late(bias)));
    if (count == 0) return;
    double momentum = 0;
    memcpy(&momentum, static_cast<const void*>(&momentum_bits), sizeof momentum);
    momentum = momentum_of(side.momentum, momentum);
    finisher.write(2, means, moved_towards(running_mean, mean, momentum));
    finisher.write(3, variances, moved_towards(running_variance, squares * reciprocal(count - 1), momentum));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    norm_finish_sums(const __grid_constant__ Finish finish, const Sum* parts, const Sum* moments, Sum* correction,
                     Parameter* of_weights, Parameter* of_biases, const Sum* branch_parts, const Sum* branch_moments,
                     Sum* branch_correction, Parameter* of_branch_weights, Parameter* of_branch_biases) {
  follow_earlier_kernels();
  const Finisher finisher(finish);
  moments = finisher.own(moments, branch_moments);
  ChannelMoments<Sum> own{};
#pragma unroll
  for (int row = 0; row < shift_row; ++row) {
    own.rows[row] = load_global(moments + i64{row} * finish.channels + finisher.channel());
  }
  finisher.add_up<GradientSums<Sum>>(finisher.own(parts, branch_parts), [&](const GradientSums<Sum>& sums) {
#pragma unroll
    for (Sum& value : own.rows) value = late(value);
    finisher.write(0, finisher.own(of_weights, of_branch_weights), sums.centered * own.rows[inverse_row]);
    finisher.write(1, finisher.own(of_biases, of_branch_biases), sums.sum);
    if (finisher.side().frozen) return;
    finisher.write_rows(finisher.own(correction, branch_correction),
                        ChannelCorrection<Sum>::of(own, sums.sum, sums.centered, finish.per_value));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    norm_finish_mean(const __grid_constant__ Finish finish, const Sum* parts, Element* means) {
  follow_earlier_kernels();
  const Finisher finisher(finish);
  finisher.add_up<PlainSum>(parts, [&](const PlainSum& total) {
    store_global(means + finisher.group() * finish.sides[0].steps[0] + finisher.channel() * finish.sides[0].steps[1],
                 narrow<Element>(static_cast<Sum>(total.sum * finish.per_value)));
  });
}

}  // namespace chanwise::norm
