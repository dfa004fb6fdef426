// The CPU's planner, and its passes over the images. segments.h says how they are cut.
#include <array>
#include <cmath>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/element.h"
#include "ops/norm/algorithms.h"
#include "ops/norm/definition.h"
#include "ops/norm/vector/segments.h"
#include "ops/norm/vector/totals.h"
#include "runtime/cpu/threads.h"

namespace chanwise::norm {
namespace {

// One step of one call, as all its threads see it.
template <class T>
struct Step {
  const Norm& problem;
  const Operands& operands;
  const Segments& segments;
  const simd::Rows& rows;
  const Kernels<T>& kernels;

  [[nodiscard]] std::optional<Image> image(Slot slot) const {
    const View* const view = roles[slot].field(const_cast<Norm&>(problem), false);
    return view != nullptr ? std::optional(Image(*view, operands[slot], segments, rows)) : std::nullopt;
  }
  /// The numbers in one field of its parts.
  [[nodiscard]] i64 field_size() const { return segments.parts * segments.shape.channels; }
};

// One thread's tables and copies, and its tasks of each step.
template <class T>
class Worker {
 public:
  explicit Worker(const Step<T>& step) : step_(step) {}

  void start(i64 task) {
    part_ = task / segments_.tiles;
    const i64 number = part_ * segments_.per_task;
    count_ = std::min(segments_.per_task, segments_.shape.images * segments_.per_image - number);
    first_ = segments_.at(task % segments_.tiles, number);
  }

  void take_statistics(int side, double* parts) {
    // The mean of the first segment is so near the task's that the squares hardly cancel.
    Buffer &pivots = means_[0], &copy = copies_[0];
    double *const counts = field_of(parts, 0), *const means = field_of(parts, 1), *const squares = field_of(parts, 2);
    const Image& image = *inputs_[side];  // NOLINT(bugprone-unchecked-optional-access)
    image.load(first_, sums_[0].data());
    flush(sums_[0], means);
    for (i64 at = 0; at < first_.channels; ++at) {
      numbers_[at] = static_cast<T>(std::exchange(means[at], 0) / static_cast<double>(first_.pixels));
    }
    spread(numbers_.data(), pivots);
    double count = 0;
    each_segment([&](const Segment& segment) {
      const T* const input = read(inputs_[side], segment, copy);
      pad(copy, segment, pivots);
      kernels_.add_deviations(input, pivots.data(), sums_[0].data(), sums_[1].data(), segment.count());
      count += static_cast<double>(segment.pixels);
    });
    flush(sums_[0], means);
    flush(sums_[1], squares);
    for (i64 at = 0; at < first_.channels; ++at) {
      const double distance = means[at] / count;
      counts[at] = count;
      squares[at] = std::max(squares[at] - means[at] * distance, 0.0);
      means[at] = numbers_[at] + distance;
    }
  }

  void apply() {
    spread_affine();
    std::vector<double> totals(problem_.mean ? first_.channels : 0);
    i64 pending = 0;
    each_segment([&](const Segment& segment) {
      write(output_, segment, [&](T* output) { kernels_.activate(terms_of(segment), output, segment.count()); });
      if (!problem_.mean) return;
      output_->add(segment, sums_[0].data());
      const bool ends_image = segment.pixel + segment.pixels == segments_.shape.pixels;
      if (++pending % summed_segments == 0 || ends_image) flush(sums_[0], totals.data());
      if (!ends_image) return;
      for (i64 at = 0; at < segment.channels; ++at)
        numbers_[at] = static_cast<T>(std::exchange(totals[at], 0) / pixels_);
      move_mean(&simd::RowKernels::store, segment);
      pending = 0;
    });
  }

  void take_sums(const std::array<double*, 2>& parts) {
    spread_affine();
    for (int side = 0; side < sides_; ++side) spread(row_of(side, moments_slot, mean_row), means_[side]);
    const std::optional<Image> of_residual = step_.image(grad_residual_slot);
    each_gradient([&](const Segment& segment, const Terms<T>& terms) {
      pad(gradient_, segment, zeros);
      for (int side = 0; side < sides_; ++side) {
        pad(copies_[side], segment, zeros);
        kernels_.add_gradient(gradient_.data(), terms.inputs[side], means_[side].data(), sums_[2 * side].data(),
                              sums_[2 * side + 1].data(), segment.count());
      }
      if (of_residual) of_residual->store(segment, gradient_.data());
    });
    for (int field = 0; field < 2 * sides_; ++field) flush(sums_[field], field_of(parts[field / 2], field % 2));
  }

  void write_gradients() {
    spread_affine();
    const std::array corrected{updates_main(problem_), updates_branch(problem_)};
    const std::array results{step_.image(grad_input_slot), step_.image(branch_slots + grad_input_slot)};
    for (int side = 0; side < sides_; ++side) {
      if (corrected[side]) spread(row_of(side, correction_slot, slope_row), slopes_[side]);
      if (corrected[side]) spread(row_of(side, correction_slot, offset_row), offsets_[side]);
    }
    each_gradient([&](const Segment& segment, const Terms<T>& terms) {
      for (int side = 0; side < sides_; ++side) {
        write(results[side], segment, [&](T* result) {
          kernels_.correct(gradient_.data(), terms.scales[side], corrected[side] ? terms.inputs[side] : nullptr,
                           slopes_[side].data(), offsets_[side].data(), result, segment.count());
        });
      }
    });
  }

 private:
  struct alignas(64) Buffer : std::array<T, segment_length> {};
  static constexpr Buffer zeros{};

  void each_segment(const auto& visit) const {
    Segment segment = first_;
    for (i64 left = count_; left > 0; --left, segments_.advance(segment)) visit(segment);
  }

  void spread(const T* numbers, Buffer& table) const { segments_.spread(numbers, first_.channels, table.data()); }
  [[nodiscard]] const T* row_of(int side, Slot slot, int row) const {
    return static_cast<const T*>(step_.operands[side * branch_slots + slot]) + row * segments_.shape.channels +
           first_.channel;
  }
  void spread_affine() {
    for (int side = 0; side < sides_; ++side) {
      spread(row_of(side, moments_slot, scale_row), scales_[side]);
      const T* const shifts = row_of(side, moments_slot, shift_row);
      for (i64 at = 0; at < first_.channels; ++at) numbers_[at] = side == 0 ? shifts[at] : numbers_[at] + shifts[at];
    }
    spread(numbers_.data(), shift_);
  }

  // Adds the sums to their channels' totals, and leaves them 0.
  void flush(Buffer& sums, double* totals) const {
    segments_.add_up(sums.data(), first_.channels, totals);
    std::fill_n(sums.begin(), round_up<i64>(first_.channels * segments_.pixels, segment_grain), 0);
  }
  // The task's place in it.
  [[nodiscard]] double* field_of(double* parts, int field) const {
    return parts + field * step_.field_size() + part_ * segments_.shape.channels + first_.channel;
  }
  // Between `numbers_` and the segment's channels of the mean.
  void move_mean(auto simd::RowKernels::* how, const Segment& segment) {
    const View& view = *view_in(problem_.mean);
    const i64 size = size_of(view.dtype),
              offset = segment.image * step_of(view, 0) + segment.channel * step_of(view, 1);
    const simd::Row elements{static_cast<std::byte*>(step_.operands[mean_slot]) + offset * size,
                             step_of(view, 1) * size};
    (step_.rows.of(view.dtype).*how)({reinterpret_cast<std::byte*>(numbers_.data()), sizeof(T)}, elements,
                                     segment.channels);
  }

  static const T* read(const std::optional<Image>& image, const Segment& segment, Buffer& copy) {
    if (!image) return nullptr;
    if (const void* own = image->in_place(segment)) return static_cast<const T*>(own);
    image->load(segment, copy.data());
    return copy.data();
  }
  void write(const std::optional<Image>& image, const Segment& segment, const auto& compute) {
    if (!image) return;
    void* const own = image->in_place(segment);
    compute(own != nullptr ? static_cast<T*>(own) : result_.data());
    if (own == nullptr) image->store(segment, result_.data());
  }
  // Fills the last vector of a copy with values that add nothing to a sum.
  static void pad(Buffer& copy, const Segment& segment, const Buffer& neutral) {
    for (i64 at = segment.count(); at % segment_grain != 0; ++at) copy[at] = neutral[at];
  }

  Terms<T> terms_of(const Segment& segment) {
    return {.inputs = {read(inputs_[0], segment, copies_[0]), read(inputs_[1], segment, copies_[1])},
            .scales = {scales_[0].data(), scales_[1].data()},
            .shift = shift_.data(),
            .residual = read(residual_, segment, copies_[2]),
            .activation = static_cast<int>(problem_.activation)};
  }

  // Leaves the gradient of each segment's arguments in `gradient_`, for `use`.
  void each_gradient(const auto& use) {
    i64 image = -1;
    each_segment([&](const Segment& segment) {
      if (problem_.mean && std::exchange(image, segment.image) != segment.image) {
        move_mean(&simd::RowKernels::load, segment);
        for (i64 at = 0; at < segment.channels; ++at) numbers_[at] /= static_cast<T>(pixels_);
        spread(numbers_.data(), from_mean_);
      }
      const Terms<T> terms = terms_of(segment);
      kernels_.differentiate(terms, read(output_, segment, gradient_), problem_.mean ? from_mean_.data() : nullptr,
                             gradient_.data(), segment.count());
      use(segment, terms);
    });
  }

  std::array<Buffer, 2> scales_{}, means_{}, slopes_{}, offsets_{};
  Buffer shift_{}, from_mean_{}, gradient_{}, result_{};
  std::array<Buffer, 3> copies_{};  // of the inputs and the residual
  std::array<Buffer, 4> sums_{};    // which are 0 between tasks
  Buffer numbers_{};                // of the tile's channels

  const Step<T>& step_;
  const Norm& problem_ = step_.problem;
  const Segments& segments_ = step_.segments;
  const Kernels<T>& kernels_ = step_.kernels;
  std::array<std::optional<Image>, 2> inputs_{step_.image(input_slot), step_.image(branch_slots + input_slot)};
  std::optional<Image> residual_ = step_.image(residual_slot), output_ = step_.image(output_slot);
  double pixels_ = static_cast<double>(segments_.shape.pixels);
  i64 part_ = 0, count_ = 0;  // of the task, and of its segments
  Segment first_{};
  int sides_ = problem_.branch ? 2 : 1;
};

template <class T>
void each_task(const Step<T>& step, const auto& run) {
  const Segments& segments = step.segments;
  const auto cycles = static_cast<double>(segments.shape.values() * segments.shape.channels);
  cpu::share_out(segments.parts * segments.tiles, cycles, [&](cpu::Tasks& tasks) {
    const auto worker = std::make_unique<Worker<T>>(step);
    while (const auto task = tasks.next()) {
      worker->start(*task);
      run(*worker);
    }
  });
}

template <class T>
void run_forward(const Step<T>& step) {
  const Norm& problem = step.problem;
  for (const Side& side : has_statistics(problem) ? sides_of(problem) : std::vector<Side>{}) {
    std::vector<double> parts = given_parts(problem, step.operands);
    if (!problem.parts && !side.norm.frozen) {
      parts.resize(3 * step.field_size());
      each_task(step, [&](Worker<T>& worker) { worker.take_statistics(side.first == 0 ? 0 : 1, parts.data()); });
    }
    finish_statistics(side, parts, step.operands);
  }
  if (has_apply(problem)) each_task(step, [](Worker<T>& worker) { worker.apply(); });
  if (!problem.mean || step.segments.shape.pixels > 0) return;
  const View& mean = *problem.mean;
  for (i64 at = 0; at < element_count(mean.sizes); ++at) {
    const i64 offset = at / mean.sizes[1] * step_of(mean, 0) + at % mean.sizes[1] * step_of(mean, 1);
    write_element(mean.dtype, step.operands[mean_slot], offset, NAN);
  }
}

template <class T>
void run_backward(const Step<T>& step) {
  const Norm& problem = step.problem;
  const std::vector<Side> sides = sides_of(problem);
  if (has_sums(problem) && (problem.grad_residual || std::ranges::any_of(sides, &Side::needs_sums))) {
    std::array<std::vector<double>, 2> parts{given_parts(problem, step.operands)};
    for (std::size_t side = 0; !problem.parts && side < sides.size(); ++side) parts[side].resize(2 * step.field_size());
    each_task(step, [&](Worker<T>& worker) { worker.take_sums({parts[0].data(), parts[1].data()}); });
    for (std::size_t side = 0; side < sides.size(); ++side) finish_sums(sides[side], parts[side], step.operands);
  }
  if (!has_grad_input(problem)) return;
  Operands operands = step.operands;
  if (problem.grad_residual) operands[output_slot] = operands[grad_residual_slot];
  each_task(Step<T>{after_sums(problem), operands, step.segments, step.rows, step.kernels},
            [](Worker<T>& worker) { worker.write_gradients(); });
}

}  // namespace

Verdict plan_vector(const Target& target, const Norm& problem) {
  if (!simd::is_supported(target.rows.set)) return lacks_instructions;
  const auto run = [&target, problem, segments = Segments(problem)](const Operands& operands) {
    const auto with = [&]<class T>(const Kernels<T>& kernels) {
      (is_forward(problem) ? run_forward<T> : run_backward<T>)({problem, operands, segments, target.rows, kernels});
    };
    problem.main.input.dtype == DType::float64 ? with(target.wide) : with(target.narrow);
  };
  // The widest vectors are listed first, and so win the tie.
  constexpr double bytes_per_us = 10'000;
  return std::vector{Schedule{.on_host = run, .estimate_us = work_of(problem).bytes / bytes_per_us, .fast = true}};
}

}  // namespace chanwise::norm
