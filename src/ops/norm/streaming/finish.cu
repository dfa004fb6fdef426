// Adds up the parts of each channel in a fixed order, and works out what follows from the totals.
// Tiles:  block = a few channels; thread = every few parts of one of them. These kernels are a chain of latencies, so
//         all of a thread's loads start before it waits for any, and nothing is divided.
// Limits: a block has at most one channel for each team.
#include "ops/norm/definition.h"
#include "ops/norm/streaming/block_sums.cuh"

namespace chanwise::norm {

class Finisher {
 public:
  __device__ explicit Finisher(const Finish& finish)
      : finish_(finish),
        group_(finish.tiles.quotient(static_cast<int>(block_index()))),
        first_((static_cast<int>(block_index()) - group_ * finish.tiles.value) * finish.block.lanes),
        channel_(lesser(first_ + finish.block.team.quotient(thread_index()), finish.channels - 1)) {}

  [[nodiscard]] __device__ int group() const { return group_; }
  /// The one whose total this thread may get.
  [[nodiscard]] __device__ int channel() const { return channel_; }

  /// That channel's element of a vector, by the vector's number among the kernel's.
  [[nodiscard]] __device__ Parameter read(int number, const Parameter* vector) const {
    return finish_.present[number] ? load_global(vector + channel_ * finish_.steps[number]) : Parameter{};
  }
  __device__ void write(int number, Parameter* vector, double value) const {
    if (!finish_.present[number]) return;
    store_global(vector + channel_ * finish_.steps[number], narrow<Parameter>(static_cast<Sum>(value)));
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
    const i64 field_step = finish_.groups * finish_.parts * finish_.channels;
    const Sum* const own = parts + group_ * finish_.parts * finish_.channels + first_ + place.lane;
    Sums total[1] = {};
#pragma unroll 1
    for (i64 first = place.level; first < finish_.parts && first_ + place.lane < finish_.channels;
         first += finish_batch * block.depth) {
      Sums terms[finish_batch] = {};
#pragma unroll
      for (int i = 0; i < finish_batch; ++i) {
        const i64 part = first + i64{i} * block.depth;
        each_field(terms[i], [&](int field, Sum& value) {
          if (part < finish_.parts) value = load_global(own + field * field_step + part * finish_.channels);
        });
      }
#pragma unroll
      for (int apart = 1; apart < finish_batch; apart *= 2) {
#pragma unroll
        for (int i = 0; i < finish_batch; i += 2 * apart) terms[i].merge(terms[i + apart]);
      }
      total[0].merge(terms[0]);
    }
    add_up_block(block, total, [&](int slot, const Sums& sums) {
      if (first_ + slot < finish_.channels) use(sums);
    });
  }

 private:
  const Finish& finish_;
  int group_, first_, channel_;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    norm_finish_statistics(const __grid_constant__ Finish finish, const Sum* parts, Sum* moments,
                           const Parameter* weights, const Parameter* biases, Parameter* means, Parameter* variances) {
  follow_earlier_kernels();
  const Finisher finisher(finish);
  const Parameter weight = finisher.read(0, weights), bias = finisher.read(1, biases);
  const Parameter running_mean = finisher.read(2, means), running_variance = finisher.read(3, variances);
  finisher.add_up<Moments<Sum>>(parts, [&](const Moments<Sum>& batch) {
    const auto [count, batch_mean, squares] = batch;
    const Sum mean = finish.frozen ? widen(running_mean) : batch_mean;
    const Sum variance = finish.frozen ? widen(running_variance) : squares * reciprocal(greater<Sum>(count, 1));
    const Sum inverse = reciprocal_root(variance + static_cast<Sum>(finish.epsilon));
    finisher.write_rows(moments,
                        ChannelMoments<Sum>::of(mean, inverse, finish.present[0] ? widen(weight) : 1, widen(bias)));
    if (count == 0) return;
    finisher.write(2, means, moved_towards(widen(running_mean), mean, finish.momentum));
    finisher.write(3, variances,
                   moved_towards(widen(running_variance), squares * reciprocal(count - 1), finish.momentum));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    norm_finish_sums(const __grid_constant__ Finish finish, const Sum* parts, const Sum* moments, Sum* correction,
                     Parameter* of_weights, Parameter* of_biases) {
  follow_earlier_kernels();
  const Finisher finisher(finish);
  ChannelMoments<Sum> own{};
#pragma unroll
  for (int row = 0; row < shift_row; ++row) {
    own.rows[row] = load_global(moments + i64{row} * finish.channels + finisher.channel());
  }
  finisher.add_up<GradientSums<Sum>>(parts, [&](const GradientSums<Sum>& sums) {
    finisher.write(0, of_weights, sums.centered * own.rows[inverse_row]);
    finisher.write(1, of_biases, sums.sum);
    if (finish.frozen) return;
    finisher.write_rows(correction, ChannelCorrection<Sum>::of(own, sums.sum, sums.centered, finish.per_value));
  });
}

extern "C" __global__ void __launch_bounds__(THREADS)
    norm_finish_mean(const __grid_constant__ Finish finish, const Sum* parts, Element* means) {
  follow_earlier_kernels();
  const Finisher finisher(finish);
  finisher.add_up<PlainSum>(parts, [&](const PlainSum& total) {
    store_global(means + finisher.group() * finish.steps[0] + finisher.channel() * finish.steps[1],
                 narrow<Element>(static_cast<Sum>(total.sum * finish.per_value)));
  });
}

}  // namespace chanwise::norm
