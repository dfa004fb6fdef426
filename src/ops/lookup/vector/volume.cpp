// The CPU's lookup in a stored volume. A task is a row of pixels.
#include <vector>

#include "ops/lookup/vector/operand.h"
#include "runtime/cpu/threads.h"

namespace chanwise::lookup {
namespace {

template <class T>
class VolumeWorker {
 public:
  VolumeWorker(const Target& target, const VolumeLookup& problem, const Operands& operands)
      : problem_(problem),
        volume_(target, problem.volume.dtype, operands[volume::volume_slot]),
        output_(target, problem.volume.dtype, operands[volume::output_slot]),
        gradient_(target, problem.volume.dtype, operands[volume::volume_gradient_slot]),
        coords_{problem.coords.dtype, operands[volume::coords_slot], geometry_.coords, true},
        slopes_{problem.coords.dtype, operands[volume::coords_gradient_slot], geometry_.coords_gradient, true} {}

  void run(i64 image, Point pixel) {
    const Aim<double> aim{coords_.load(image, pixel).x, 0};
    Aim<T> slopes{};
    for (int group = 0; group < geometry_.extents.channels; ++group) {
      std::ranges::fill(changes_, 0);
      for (int level = 0; level < geometry_.levels; ++level) sample(image, pixel, group, level, aim, slopes);
      if (changes_.empty()) continue;
      const Strides& strides = geometry_.volume_gradient;
      gradient_.store(changes_.data(), strides.of(image, pixel) + group * strides.channel, geometry_.gradient_step,
                      geometry_.depth);
    }
    if (problem_.coords_gradient) slopes_.store(image, pixel, {slopes.x, 0});
  }

 private:
  void sample(i64 image, Point pixel, int group, int level, Aim<double> aim, Aim<T>& slopes) {
    const Box window = reach_.window(aim.centre(), level), seen = window.within({0, 0, geometry_.depth >> level, 1});
    const int block = 1 << level;
    const T share = 1 / static_cast<T>(block);
    std::ranges::fill(corners_, 0);
    if (!seen.is_empty() && (samples(problem_) || problem_.coords_gradient)) {
      const i64 line = geometry_.volume.of(image, pixel) + group * geometry_.volume.channel;
      volume_.load(stretch_.data(), line + geometry_.volume_step * seen.left * block, geometry_.volume_step,
                   i64{seen.width()} * block);
      for (int i = 0; i < seen.width() * block; ++i)
        corners_[seen.left - window.left + (i >> level)] += share * stretch_[i];
    }
    const auto sampler = Sampler<T>::of(reach_, aim, level);
    const auto corner = [&](int i, int /*j*/) { return corners_[i]; };
    const auto tap = [&](int index) { return taps_[index]; };
    const i64 layer = i64{level} * geometry_.extents.channels + group, step = geometry_.output.channel;
    const i64 results = geometry_.output.of(image, pixel) + layer * reach_.taps() * step;
    if (samples(problem_)) {
      sampler.interpolate(0, corner, [&](int index, T result) { taps_[index] = result; });
      output_.store(taps_.data(), results, step, reach_.taps());
      return;
    }
    if (seen.is_empty()) return;
    output_.load(taps_.data(), results, step, reach_.taps());
    if (problem_.coords_gradient) sampler.add_slopes(level, corner, tap, slopes);
    for (int place = seen.left; problem_.volume_gradient && place < seen.right; ++place) {
      const T change = share * sampler.weight(place - window.left, 0, tap);
      for (int depth = place * block; depth < (place + 1) * block; ++depth) changes_[depth] += change;
    }
  }

  const VolumeLookup& problem_;
  VolumeGeometry geometry_ = geometry_of(problem_);
  Reach reach_ = reach_of(problem_.radius, true);
  Elements<T> volume_;
  Elements<T> output_;
  Elements<T> gradient_;
  Coords coords_;
  Coords slopes_;
  std::vector<T> stretch_ = std::vector<T>(reach_.columns() << (geometry_.levels - 1));
  std::vector<T> corners_ = std::vector<T>(reach_.columns());
  std::vector<T> taps_ = std::vector<T>(reach_.taps());
  std::vector<T> changes_ = std::vector<T>(problem_.volume_gradient ? geometry_.depth : 0);
};

}  // namespace

Verdict plan_vector(const Target& target, const VolumeLookup& problem) {
  const Work work = work_of(problem);
  return on_cpu(problem.volume.dtype, work, [=, &target]<class T>(T, const Operands& operands) {
    const Dims& sizes = problem.coords.sizes;
    cpu::share_out(sizes[3] == 0 ? 0 : sizes[0] * sizes[2], work.bytes, [&](cpu::Tasks& tasks) {
      VolumeWorker<T> worker(target, problem, operands);
      while (const auto task = tasks.next()) {
        for (int x = 0; x < sizes[3]; ++x) worker.run(*task / sizes[2], {x, static_cast<int>(*task % sizes[2])});
      }
    });
  });
}

}  // namespace chanwise::lookup
