// The CPU's pyramid. A task takes a few channels of a band of rows, whose blocks are whole at every level. It halves
// the band again and again, or for the gradient doubles it, and rounds only what it stores.
#include <vector>

#include "ops/lookup/vector/operand.h"
#include "runtime/cpu/threads.h"

namespace chanwise::lookup {
namespace {

constexpr int band_channels = 16;

template <class T>
class Band {
 public:
  Band(const Target& target, const Pyramid& problem, const PyramidGeometry& geometry, const Operands& operands)
      : geometry_(geometry),
        stereo_(problem.stereo),
        input_(target, problem.input.dtype, operands[image_slot]),
        output_(target, problem.input.dtype, operands[levels_slot]) {}

  static int height_of(const Pyramid& problem) { return problem.stereo ? 1 : 1 << (problem.levels - 1); }

  void move_to(i64 image, int top, int bottom, int channel) {
    image_ = image;
    channel_ = channel;
    for (int level = 0; level < geometry_.levels.count; ++level) {
      const int shift = stereo_ ? 0 : level;
      const Level& own = geometry_.levels.at[level];
      boxes_[level] = {0, top >> shift, own.width, std::min(bottom >> shift, own.height)};
      sums_[level].resize(std::size_t{band_channels} * boxes_[level].area());
    }
  }

  void pool() {
    transfer(input_, geometry_.input, 0, false, &Elements<T>::load);
    for (int level = 0; level < geometry_.levels.count; ++level) {
      if (level > 0) {
        std::ranges::fill(sums_[level], 0);
        for_blocks(level, [](T& coarse, T& fine, T share) { coarse += share * fine; });
      }
      transfer(output_, geometry_.output, level, true, &Elements<T>::store);
    }
  }

  void unpool() {
    for (int level = geometry_.levels.count - 1; level >= 0; --level) {
      transfer(output_, geometry_.output, level, true, &Elements<T>::load);
      if (level + 1 == geometry_.levels.count) continue;
      for_blocks(level + 1, [](T& coarse, T& fine, T share) { fine += share * coarse; });
    }
    transfer(input_, geometry_.input, 0, false, &Elements<T>::store);
  }

 private:
  T* at(int level, int x, int y) {
    return sums_[level].data() + (i64{y - boxes_[level].top} * boxes_[level].right + x) * band_channels;
  }

  void for_blocks(int level, auto join) {
    const int rows = stereo_ ? 1 : 2;
    const T share = T{0.5} / static_cast<T>(rows);
    for (int y = rows * boxes_[level].top; y < rows * boxes_[level].bottom; ++y) {
      for (int x = 0; x < 2 * boxes_[level].right; ++x) {
        T* __restrict const coarse = at(level, x / 2, y / rows);
        T* __restrict const fine = at(level - 1, x, y);
        for (int c = 0; c < band_channels; ++c) join(coarse[c], fine[c], share);
      }
    }
  }

  // It runs along whichever axis of the operand is innermost.
  void transfer(const Elements<T>& elements, const Strides& strides, int level, bool is_pyramid, auto move) {
    const int channels = std::min(geometry_.extents.channels - channel_, band_channels), width = boxes_[level].right;
    for (int y = boxes_[level].top; width > 0 && y < boxes_[level].bottom; ++y) {
      const Point start = is_pyramid ? Point{geometry_.levels.at[level].position({0, y}), 0} : Point{0, y};
      const i64 row = strides.of(image_, start) + channel_ * strides.channel;
      if (strides.channel == 1) {
        for (int x = 0; x < width; ++x) (elements.*move)(at(level, x, y), row + x * strides.column, 1, channels, 1);
        continue;
      }
      for (int c = 0; c < channels; ++c) {
        (elements.*move)(at(level, 0, y) + c, row + c * strides.channel, strides.column, width, band_channels);
      }
    }
  }

  const PyramidGeometry& geometry_;
  bool stereo_;
  Elements<T> input_;
  Elements<T> output_;
  i64 image_ = 0;
  int channel_ = 0;
  Box boxes_[most_levels];
  std::vector<T> sums_[most_levels];
};

}  // namespace

Verdict plan_vector(const Target& target, const Pyramid& problem) {
  const Work work = work_of(problem);
  return on_cpu(problem.input.dtype, work, [=, &target]<class T>(T, const Operands& operands) {
    const PyramidGeometry geometry = geometry_of(problem);
    const int height = Band<T>::height_of(problem), bands = ceil_div(geometry.levels.at[0].height, height);
    const int slabs = geometry.extents.pixels == 0 ? 0 : ceil_div(geometry.extents.channels, band_channels);
    cpu::share_out(i64{slabs} * bands * geometry.extents.images, work.bytes / 2, [&](cpu::Tasks& tasks) {
      Band<T> band(target, problem, geometry, operands);
      while (const auto task = tasks.next()) {
        i64 image = *task;
        const int channel = band_channels * static_cast<int>(take_from(image, slabs));
        const int top = height * static_cast<int>(take_from(image, bands));
        band.move_to(image, top, top + height, channel);
        problem.backward ? band.unpool() : band.pool();
      }
    });
  });
}

}  // namespace chanwise::lookup
