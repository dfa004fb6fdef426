// The CPU's lookup. Like the GPU's it sorts the pixels by where they look, and multiplies a group of them with the
// patch that covers their windows. The gradients go pixel by pixel. Each part of the pyramid's belongs to one task,
// which takes its pixels in order, so the number of threads changes no bit.
#include <algorithm>
#include <tuple>
#include <vector>

#include "ops/lookup/vector/operand.h"
#include "runtime/cpu/threads.h"

namespace chanwise::lookup {
namespace {

constexpr int group_rows = 4;     // so that 16 pixels of a smooth flow look at a square
constexpr int task_pixels = 128;  // of the first image
constexpr int task_rows = 8;      // of a level's gradient

template <class T>
T* sums_in(cpu::Scratch& scratch, i64 count) {
  return reinterpret_cast<T*>(scratch.reserve(count * sizeof(T)));
}

// What all threads of a call share.
template <class T>
struct Call {
  const Target& target;
  const Kernels<T>& kernels;
  const Lookup& problem;
  const Operands& operands;
  Geometry geometry = geometry_of(problem);
  Extents extents = geometry.extents;
  Reach reach = reach_of(problem.radius, problem.stereo);
  Order order = Order::of(geometry.levels, reach, group_rows);
  std::vector<Aim<double>> aims;  // by image and pixel
  std::vector<u64> keys;          // sorted, for each image
  cpu::Scratch copy;
  T* pyramid = nullptr;  // with its channels side by side, in the type of the sums
  Strides strides;       // of that

  void sort() {
    aims.resize(extents.images * extents.pixels);
    keys.resize(aims.size());
    const Coords coords{problem.coords.dtype, operands[coords_slot], geometry.coords, reach.stereo};
    cpu::share_out(aims.empty() ? 0 : extents.images, 100.0 * static_cast<double>(aims.size()), [&](cpu::Tasks& tasks) {
      while (const auto image = tasks.next()) {
        const i64 first = *image * extents.pixels;
        for (int pixel = 0; pixel < extents.pixels; ++pixel) {
          aims[first + pixel] = coords.load(*image, extents.pixel(pixel));
          keys[first + pixel] = order.key_of(aims[first + pixel].centre(), pixel);
        }
        std::sort(keys.begin() + first, keys.begin() + first + extents.pixels);
      }
    });
  }

  void find_pyramid() {
    pyramid = static_cast<T*>(operands[pyramid_slot]);
    strides = geometry.pyramid;
    if (size_of(problem.pyramid.dtype) == sizeof(T) && (strides.channel == 1 || extents.channels <= 1)) return;
    const i64 positions = geometry.levels.positions, rows = positions * extents.images;
    strides = {.image = positions * extents.channels, .channel = 1, .column = extents.channels};
    pyramid = sums_in<T>(copy, rows * extents.channels);
    const Elements<T> from = elements(pyramid_slot);
    cpu::share_out(ceil_div(rows, task_pixels), static_cast<double>(rows * extents.channels), [&](cpu::Tasks& tasks) {
      while (const auto task = tasks.next()) {
        for (i64 row = *task * task_pixels; row < std::min<i64>((*task + 1) * task_pixels, rows); ++row) {
          from.load(pyramid + row * extents.channels,
                    geometry.pyramid.of(row / positions, {static_cast<int>(row % positions), 0}),
                    geometry.pyramid.channel, extents.channels);
        }
      }
    });
  }

  [[nodiscard]] Elements<T> elements(Slot slot) const {
    return {target, slot == output_slot ? problem.output.dtype : problem.first.dtype, operands[slot]};
  }
  [[nodiscard]] T* features(i64 image, int level, Point point) const {
    return pyramid + strides.of(image, {geometry.levels.at[level].position(point), 0});
  }
};

template <class T>
class Worker {
 public:
  explicit Worker(const Call<T>& call) : call_(call) {}

  // The results, or the gradients that belong to pixels, for a run of an image's sorted keys.
  void run_pixels(i64 image, int first, int end) {
    image_ = image;
    if (is_forward(call_.problem) || call_.problem.coords_gradient) {
      for (int next = first; next < end; next += static_cast<int>(members_.size())) {
        form_group(next, end);
        look_up();
      }
    }
    for (int place = first; call_.problem.first_gradient && place < end; ++place) gather(member_at(place));
  }

  // The gradient of some rows of a level.
  void run_rows(i64 image, int level, int top) {
    image_ = image;
    const Level& own = geometry_.levels.at[level];
    const Box part = own.box().within({0, top, own.width, top + task_rows});
    if (part.is_empty()) return;
    T* const sums = sums_in<T>(products_, part.area() * channels_);
    std::fill_n(sums, part.area() * channels_, 0);
    const Box centres = reach_.centres(part, level);
    const auto keys = std::span(call_.keys).subspan(image * call_.extents.pixels, call_.extents.pixels);
    const auto start_of = [&](int strip) {
      return static_cast<int>(std::ranges::lower_bound(keys, static_cast<u64>(strip) * call_.order.image.width << 32) -
                              keys.begin());
    };
    const int end = start_of(call_.order.strip_of(centres.bottom - 1) + 1);
    T* const values = sums_in<T>(group_, channels_);
    for (int place = start_of(call_.order.strip_of(centres.top)); place < end; ++place) {
      const Member member = member_at(place);
      const auto list =
          weigh(member, level, part, [&](Point at) { return sums + ((at.y - top) * own.width + at.x) * channels_; });
      if (list.count == 0) continue;
      first_.load(values, geometry_.first.of(image, member.pixel), geometry_.first.channel, channels_);
      call_.kernels.scatter(list, channels_, values);
    }
    for (int index = 0; index < part.area(); ++index) {
      store_scaled(pyramid_gradient_, geometry_.pyramid_gradient, {own.position({index, top}), 0},
                   sums + index * channels_);
    }
  }

 private:
  struct Member {
    Point pixel;
    Aim<double> aim;
    Aim<T> slopes{};
  };

  [[nodiscard]] Member member_at(int place) const {
    const i64 first = image_ * call_.extents.pixels;
    const int pixel = Order::pixel_of(call_.keys[first + place]);
    return {call_.extents.pixel(pixel), call_.aims[first + pixel]};
  }
  [[nodiscard]] Box seen_by(const Member& member, int level) const {
    return reach_.window(member.aim.centre(), level).within(geometry_.levels.at[level].box());
  }

  // A group ends early where its patch would be mostly unseen.
  void form_group(int first, int end) {
    members_.clear();
    std::ranges::fill(patches_, Box::none());
    for (int place = first; place < std::min(first + group_size<T>, end); ++place) {
      const Member member = member_at(place);
      auto patches = patches_;
      for (int level = 0; level < geometry_.levels.count; ++level) {
        patches[level] = patches[level].joined(seen_by(member, level));
        if (patches[level].area() > 2 * reach_.corners() + 4 * group_size<T>) return;
      }
      patches_ = patches;
      members_.push_back(member);
    }
  }

  void look_up() {
    T* const group = sums_in<T>(group_, channels_ * group_size<T>);
    if (members_.size() < group_size<T>) std::fill_n(group, channels_ * group_size<T>, 0);
    for (T* lane = group; const Member& member : members_) {
      first_.load(lane++, geometry_.first.of(image_, member.pixel), geometry_.first.channel, channels_, group_size<T>);
    }
    for (int level = 0; level < geometry_.levels.count; ++level) {
      const Box patch = patches_[level];
      rows_.clear();
      for_points(patch, [&](Point at) { rows_.push_back(call_.features(image_, level, at)); });
      while (rows_.size() % list_grain != 0) rows_.push_back(rows_[0]);
      T* const products = sums_in<T>(products_, std::ssize(rows_) * group_size<T>);
      call_.kernels.multiply(group, rows_.data(), std::ssize(rows_), channels_, products);
      for (int lane = 0; Member& member : members_) {
        sample(member, level, [&](Point at) {
          return products[((at.y - patch.top) * patch.width() + at.x - patch.left) * group_size<T> + lane];
        });
        ++lane;
      }
    }
    if (!call_.problem.coords_gradient) return;
    const Coords gradient{call_.problem.coords.dtype, call_.operands[coords_gradient_slot], geometry_.coords_gradient,
                          reach_.stereo};
    for (const Member& member : members_) {
      gradient.store(image_, member.pixel, {geometry_.scale * member.slopes.x, geometry_.scale * member.slopes.y});
    }
  }

  void sample(Member& member, int level, const auto& product) {
    const Box window = reach_.window(member.aim.centre(), level), seen = seen_by(member, level);
    const int columns = reach_.columns();
    if (seen.area() < reach_.corners()) std::ranges::fill(corners_, 0);
    for_points(seen, [&](Point at) { corners_[(at.y - window.top) * columns + at.x - window.left] = product(at); });
    const auto sampler = Sampler<T>::of(reach_, member.aim, level);
    const auto corner = [&](int i, int j) { return corners_[j * columns + i]; };
    if (is_forward(call_.problem)) {
      for (int j = 0; j < reach_.taps_down(); ++j) {
        sampler.interpolate(j, corner, [&](int tap, T result) { taps_[tap] = scale_ * result; });
      }
      output_.store(taps_.data(), taps_of(member, level), geometry_.output.channel, reach_.taps());
    } else if (!seen.is_empty()) {
      output_.load(taps_.data(), taps_of(member, level), geometry_.output.channel, reach_.taps());
      sampler.add_slopes(level, corner, [&](int tap) { return taps_[tap]; }, member.slopes);
    }
  }

  void gather(const Member& member) {
    T* const sums = sums_in<T>(group_, channels_);
    std::fill_n(sums, channels_, 0);
    for (int level = 0; level < geometry_.levels.count; ++level) {
      const auto row = [&](Point at) { return call_.features(image_, level, at); };
      call_.kernels.gather(weigh(member, level, geometry_.levels.at[level].box(), row), channels_, sums);
    }
    store_scaled(first_gradient_, geometry_.first_gradient, member.pixel, sums);
  }

  // The corners that the member has in a part of a level, each with `row(point)` and its gradient.
  WeightedRows<T> weigh(const Member& member, int level, Box part, const auto& row) {
    const Box window = reach_.window(member.aim.centre(), level), seen = window.within(part);
    if (seen.is_empty()) return {};
    output_.load(taps_.data(), taps_of(member, level), geometry_.output.channel, reach_.taps());
    const auto sampler = Sampler<T>::of(reach_, member.aim, level);
    rows_.clear();
    for_points(seen, [&](Point at) {
      corners_[rows_.size()] =
          sampler.weight(at.x - window.left, at.y - window.top, [&](int tap) { return taps_[tap]; });
      rows_.push_back(row(at));
    });
    return {rows_.data(), corners_.data(), std::ssize(rows_)};
  }

  void store_scaled(const Elements<T>& gradient, const Strides& strides, Point pixel, T* sums) const {
    for (i64 channel = 0; channel < channels_; ++channel) sums[channel] *= scale_;
    gradient.store(sums, strides.of(image_, pixel), strides.channel, channels_);
  }

  [[nodiscard]] i64 taps_of(const Member& member, int level) const {
    return geometry_.output.of(image_, member.pixel) + geometry_.output.channel * level * reach_.taps();
  }

  static void for_points(Box box, const auto& body) {
    for (int y = box.top; y < box.bottom; ++y) {
      for (int x = box.left; x < box.right; ++x) body(Point{x, y});
    }
  }

  const Call<T>& call_;
  const Geometry& geometry_ = call_.geometry;
  Reach reach_ = call_.reach;
  i64 channels_ = call_.extents.channels;
  T scale_ = static_cast<T>(geometry_.scale);
  Elements<T> first_ = call_.elements(first_slot);
  Elements<T> output_ = call_.elements(output_slot);
  Elements<T> first_gradient_ = call_.elements(first_gradient_slot);
  Elements<T> pyramid_gradient_ = call_.elements(pyramid_gradient_slot);
  i64 image_ = 0;
  std::vector<Member> members_;
  std::array<Box, most_levels> patches_;
  std::vector<T*> rows_;
  std::vector<T> corners_ = std::vector<T>(reach_.corners());
  std::vector<T> taps_ = std::vector<T>(reach_.taps());
  cpu::Scratch group_;
  cpu::Scratch products_;
};

template <class T>
void run_call(Call<T>& call, double cycles) {
  const Lookup& problem = call.problem;
  const Levels& levels = call.geometry.levels;
  const bool has_pixel_results = is_forward(problem) || problem.first_gradient || problem.coords_gradient;
  call.sort();
  if (has_pixel_results) call.find_pyramid();
  // An image's tasks are its runs of pixels, and then the bands of its levels, of which some lie past a coarse one's
  // end.
  const int runs = has_pixel_results ? ceil_div(call.extents.pixels, task_pixels) : 0;
  const int bands = problem.pyramid_gradient ? ceil_div(levels.at[0].height, task_rows) : 0;
  const int each = runs + bands * levels.count;
  cpu::share_out(call.extents.images * each, cycles, [&](cpu::Tasks& tasks) {
    Worker<T> worker(call);
    while (const auto task = tasks.next()) {
      const auto own = static_cast<int>(*task % each);
      if (own < runs) {
        worker.run_pixels(*task / each, own * task_pixels, std::min((own + 1) * task_pixels, call.extents.pixels));
      } else {
        worker.run_rows(*task / each, (own - runs) / bands, (own - runs) % bands * task_rows);
      }
    }
  });
}

}  // namespace

Verdict plan_vector(const Target& target, const Lookup& problem) {
  const Work work = work_of(problem);
  return on_cpu(problem.first.dtype, work, [=, &target]<class T>(T, const Operands& operands) {
    Call<T> call{target, std::get<const Kernels<T>&>(std::tie(target.narrow, target.wide)), problem, operands};
    run_call(call, work.multiply_adds / 8 + work.bytes);
  });
}

}  // namespace chanwise::lookup
