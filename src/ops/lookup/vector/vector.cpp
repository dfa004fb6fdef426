// The CPU's lookup. Like the GPU's it sorts the pixels by where they look, and multiplies a group of them with the
// patch that covers their windows. The gradients go pixel by pixel. Each part of the pyramid's belongs to one task,
// which takes its pixels in order, so the number of threads changes no bit.
#include <algorithm>
#include <tuple>
#include <vector>

#include "ops/lookup/vector/packed.h"
#include "runtime/cpu/threads.h"

namespace chanwise::lookup {
namespace {

constexpr int group_rows = 4;     // so that 16 pixels of a smooth flow look at a square
constexpr int task_pixels = 128;  // of the first image
constexpr int task_rows = 8;      // of a level's gradient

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
  Packed<T> first{target, problem.first, operands[first_slot], geometry.first};
  Packed<T> pyramid{target, problem.pyramid, operands[pyramid_slot], geometry.pyramid};
  Packed<T> output{target, problem.output, operands[output_slot], geometry.output};
  Packed<T> first_gradient{target, problem.first_gradient, operands[first_gradient_slot], geometry.first_gradient};
  Packed<T> pyramid_gradient{target, problem.pyramid_gradient, operands[pyramid_gradient_slot],
                             geometry.pyramid_gradient};

  void sort() {
    aims.resize(extents.images * extents.pixels);
    keys.resize(aims.size());
    const Coords coords{problem.coords.dtype, operands[coords_slot], geometry.coords, reach.stereo};
    cpu::share_out(aims.empty() ? 0 : extents.images, 100.0 * static_cast<double>(aims.size()), [&](cpu::Tasks& tasks) {
      while (const auto image = tasks.next()) {
        const i64 start = *image * extents.pixels;
        for (int pixel = 0; pixel < extents.pixels; ++pixel) {
          aims[start + pixel] = coords.load(*image, extents.pixel(pixel));
          keys[start + pixel] = order.key_of(aims[start + pixel].centre(), pixel);
        }
        std::sort(keys.begin() + start, keys.begin() + start + extents.pixels);
      }
    });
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
    const auto row = [&](Point at) { return call_.pyramid_gradient.at(image, {own.position(at), 0}); };
    for_points(part, [&](Point at) { std::fill_n(row(at), channels_, 0); });
    const Box centres = reach_.centres(part, level);
    const auto keys = std::span(call_.keys).subspan(image * call_.extents.pixels, call_.extents.pixels);
    const auto start_of = [&](int strip) {
      return static_cast<int>(std::ranges::lower_bound(keys, static_cast<u64>(strip) * call_.order.image.width << 32) -
                              keys.begin());
    };
    const int end = start_of(call_.order.strip_of(centres.bottom - 1) + 1);
    for (int place = start_of(call_.order.strip_of(centres.top)); place < end; ++place) {
      const Member member = member_at(place);
      const auto list = weigh(member, level, part, row);
      if (list.count > 0) call_.kernels.scatter(list, channels_, call_.first.at(image, member.pixel));
    }
    for_points(part, [&](Point at) { scale(row(at)); });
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
      const T* const values = call_.first.at(image_, member.pixel);
      for (i64 channel = 0; channel < channels_; ++channel) lane[channel * group_size<T>] = values[channel];
      ++lane;
    }
    for (int level = 0; level < geometry_.levels.count; ++level) {
      const Box patch = patches_[level];
      rows_.clear();
      for_points(patch, [&](Point at) { rows_.push_back(features(level, at)); });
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
    T* const taps = taps_of(member, level);
    if (is_forward(call_.problem)) {
      for (int j = 0; j < reach_.taps_down(); ++j) {
        sampler.interpolate(j, corner, [taps, scale = scale_](int tap, T result) { taps[tap] = scale * result; });
      }
    } else if (!seen.is_empty()) {
      sampler.add_slopes(level, corner, [&](int tap) { return taps[tap]; }, member.slopes);
    }
  }

  void gather(const Member& member) {
    T* const sums = call_.first_gradient.at(image_, member.pixel);
    std::fill_n(sums, channels_, 0);
    for (int level = 0; level < geometry_.levels.count; ++level) {
      const auto row = [&](Point at) { return features(level, at); };
      call_.kernels.gather(weigh(member, level, geometry_.levels.at[level].box(), row), channels_, sums);
    }
    scale(sums);
  }

  // The corners that the member has in a part of a level, each with `row(point)` and its gradient.
  WeightedRows<T> weigh(const Member& member, int level, Box part, const auto& row) {
    const Box window = reach_.window(member.aim.centre(), level), seen = window.within(part);
    if (seen.is_empty()) return {};
    const T* const taps = taps_of(member, level);
    const auto sampler = Sampler<T>::of(reach_, member.aim, level);
    rows_.clear();
    for_points(seen, [&](Point at) {
      corners_[rows_.size()] =
          sampler.weight(at.x - window.left, at.y - window.top, [&](int tap) { return taps[tap]; });
      rows_.push_back(row(at));
    });
    return {rows_.data(), corners_.data(), std::ssize(rows_)};
  }

  void scale(T* sums) const {
    for (i64 channel = 0; channel < channels_; ++channel) sums[channel] *= scale_;
  }

  [[nodiscard]] T* features(int level, Point point) const {
    return call_.pyramid.at(image_, {geometry_.levels.at[level].position(point), 0});
  }
  [[nodiscard]] T* taps_of(const Member& member, int level) const {
    return call_.output.at(image_, member.pixel) + level * reach_.taps();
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
  i64 image_ = 0;
  std::vector<Member> members_;
  std::array<Box, most_levels> patches_;
  std::vector<T*> rows_;
  std::vector<T> corners_ = std::vector<T>(reach_.corners());
  cpu::Scratch group_;
  cpu::Scratch products_;
};

template <class T>
void run_call(Call<T>& call, double cycles) {
  const Lookup& problem = call.problem;
  const Levels& levels = call.geometry.levels;
  const bool has_pixel_results = is_forward(problem) || problem.first_gradient || problem.coords_gradient;
  call.sort();
  call.first.load();
  if (has_pixel_results) call.pyramid.load();
  if (!is_forward(problem)) call.output.load();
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
  if (is_forward(problem)) call.output.store();
  call.first_gradient.store();
  call.pyramid_gradient.store();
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
