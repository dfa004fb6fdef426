// The CPU's layer norm. A task is a stretch of blocks of pixels. The parameters' gradients are summed for each task,
// and then over the tasks in order, so the number of threads changes no bit.
#include "ops/shared/matrix/vector.h"

#include <algorithm>
#include <vector>

#include "core/element.h"
#include "ops/layer_norm/problem.h"

namespace chanwise::layer_norm {
namespace {

constexpr i64 block_elements = 4096;  // so that three blocks fit the L1 cache
constexpr i64 most_tasks = 256;
constexpr i64 most_terms = 64;  // of a sum in the kernels' type, before it moves to float64

// With the channels first: whole cache lines in every type, and as many as let the blocks fit the L2 cache.
i64 plane_pixels(i64 channels) { return 64 * std::clamp<i64>(512 / channels, 1, 4); }

template <class T>
class CpuPlan {
 public:
  CpuPlan(const LayerNorm& problem, const simd::Rows& rows, const Kernels<T>& kernels)
      : problem_(problem),
        arrangement_(arrangement_of(problem)),
        rows_(rows),
        kernels_(kernels),
        channels_(problem.input.sizes[1]),
        cut_(arrangement_.matrix.rows,
             arrangement_.row_major ? std::min(block_elements / channels_, most_terms) : plane_pixels(channels_)),
        tasks_(
            std::min(ceil_div(cut_.pieces() * cut_.length(), arrangement_.row_major ? most_terms : 256), most_tasks)) {}

  [[nodiscard]] bool fits() const {
    return channels_ <= most_scratch_bytes / (matrix::most_operands * i64{sizeof(T)} * cut_.length());
  }

  void operator()(const Operands& operands) const {
    const bool backward = !is_forward(problem_);
    std::vector<double> totals(backward ? 2 * channels_ * std::max<i64>(tasks_, 1) : 0);
    cpu::share_out(tasks_, arrangement_.bytes() / 8, [&](cpu::Tasks& tasks) { work(operands, tasks, totals.data()); });
    if (!backward) return;
    for (i64 task = 1; task < tasks_; ++task) {
      for (i64 i = 0; i < 2 * channels_; ++i) totals[i] += totals[2 * channels_ * task + i];
    }
    write(problem_.weight_gradient, operands[weight_gradient_slot], totals.data());
    write(problem_.bias_gradient, operands[bias_gradient_slot], totals.data() + channels_);
  }

 private:
  void work(const Operands& operands, cpu::Tasks& tasks, double* totals) const {
    const bool backward = !is_forward(problem_), row_major = arrangement_.row_major;
    const matrix::Piece all{.count = channels_};
    matrix::Blocks<T> blocks(arrangement_, rows_, operands, cut_.length() * channels_);
    blocks.move_to({}, all);
    const auto parameter = [&](Slot slot, T if_absent) {
      if (arrangement_.tensors[slot]) return blocks.load(slot).data;
      return std::fill_n(blocks.scratch(slot).data, channels_, if_absent) - channels_;
    };
    const i64 spread = row_major ? 1 : kernels_.lanes;
    std::vector<T> sums(backward ? 2 * channels_ * spread : 0);
    Block<T> block{.weight = parameter(weight_slot, 1),
                   .bias = parameter(bias_slot, 0),
                   .weight_sums = sums.data(),
                   .bias_sums = sums.data() + sums.size() / 2,
                   .epsilon = static_cast<T>(problem_.epsilon)};
    // Planes that lie far apart would evict each other between the sweeps, so their blocks are copied.
    const auto place = [&](Slot slot) { return row_major ? blocks.place(slot) : blocks.scratch(slot); };
    while (const auto task = tasks.next()) {
      const i64 end = cut_.pieces() * (*task + 1) / tasks_;
      for (i64 piece = cut_.pieces() * *task / tasks_, pending = 0; piece < end; ++piece) {
        blocks.move_to(cut_[piece], all);
        block.size = blocks.size();
        block.input = blocks.load(input_slot, place(input_slot));
        block.output = backward ? blocks.load(output_slot, place(output_slot)) : place(output_slot);
        if (backward) block.input_gradient = place(input_gradient_slot);
        kernels_.run[int{row_major}][int{backward}](block);
        blocks.store(backward ? input_gradient_slot : output_slot, backward ? block.input_gradient : block.output);
        pending += ceil_div(cut_.length(), spread);
        if (backward && (pending >= most_terms || piece + 1 == end)) {
          move_sums(sums, spread, totals + 2 * channels_ * *task);
          pending = 0;
        }
      }
    }
  }

  void move_sums(std::vector<T>& sums, i64 spread, double* totals) const {
    for (i64 lane = 0; lane < spread; ++lane) {
      for (i64 i = 0; i < 2 * channels_; ++i) totals[i] += sums[i * spread + lane];
    }
    std::ranges::fill(sums, 0);
  }

  void write(const std::optional<View>& view, void* data, const double* totals) const {
    for (i64 channel = 0; view && channel < channels_; ++channel) {
      write_element(view->dtype, data, channel * view->strides[0], totals[channel]);
    }
  }

  LayerNorm problem_;
  matrix::Arrangement arrangement_;
  const simd::Rows& rows_;
  const Kernels<T>& kernels_;
  i64 channels_;
  matrix::Cut cut_;
  i64 tasks_;
};

}  // namespace

Verdict plan_vector(const Target& target, const LayerNorm& problem) {
  if (!is_supported(target.rows.set)) return lacks_instructions;
  // The widest vectors are listed first, and so win the tie.
  constexpr double bytes_per_us = 10'000;
  Schedule schedule{.on_host = [](const Operands& /*operands*/) {},
                    .estimate_us = work_of(problem).bytes / bytes_per_us,
                    .fast = true};
  if (problem.input.sizes[1] == 0) return std::vector{schedule};
  const auto with = [&](const auto& kernels) -> Verdict {
    const CpuPlan plan(problem, target.rows, kernels);
    if (!plan.fits()) return needs_much_scratch;
    schedule.on_host = plan;
    return std::vector{schedule};
  };
  return problem.input.dtype == DType::float64 ? with(target.wide) : with(target.narrow);
}

}  // namespace chanwise::layer_norm
