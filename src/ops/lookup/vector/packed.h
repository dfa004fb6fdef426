// The lookup visits pixels in the order of where they look, so it wants each one's channels side by side.
#pragma once

#include <algorithm>
#include <optional>

#include "ops/lookup/vector/operand.h"
#include "runtime/cpu/threads.h"

namespace chanwise::lookup {

template <class T>
T* sums_in(cpu::Scratch& scratch, i64 count) {
  return reinterpret_cast<T*>(scratch.reserve(count * sizeof(T)));
}

/// An operand as such rows of sums: the operand itself where it is that already, or else a copy.
template <class T>
class Packed {
 public:
  Packed(const Target& target, const std::optional<View>& view, void* data, Strides strides)
      : elements_(target, view ? view->dtype : DType::float32, data), own_(strides), strides_(strides) {
    if (!view || element_count(view->sizes) == 0) return;
    const Dims& sizes = view->sizes;
    if (size_of(view->dtype) == sizeof(T) && (strides.channel == 1 || sizes[1] == 1)) {
      sums_ = static_cast<T*>(data);
      return;
    }
    channels_ = sizes[1];
    height_ = sizes.size() == 4 ? sizes[2] : 1;
    width_ = sizes[sizes.size() - 1];
    rows_ = sizes[0] * height_;
    strides_ = {.image = height_ * width_ * channels_, .channel = 1, .row = width_ * channels_, .column = channels_};
    sums_ = sums_in<T>(copy_, sizes[0] * strides_.image);
  }

  [[nodiscard]] T* at(i64 image, Point pixel) const { return sums_ ? sums_ + strides_.of(image, pixel) : nullptr; }

  void load() const { transfer(&Elements<T>::load); }
  void store() const { transfer(&Elements<T>::store); }

 private:
  // A task is a run of a row. It goes along whichever axis of the operand is innermost.
  void transfer(auto move) const {
    constexpr i64 run = 128;
    const i64 runs = ceil_div(width_, run);
    cpu::share_out(rows_ * runs, 2.0 * static_cast<double>(rows_ * width_ * channels_), [&](cpu::Tasks& tasks) {
      while (const auto task = tasks.next()) {
        const i64 image = *task / runs / height_;
        const Point first{static_cast<int>(*task % runs * run), static_cast<int>(*task / runs % height_)};
        const i64 count = std::min(run, width_ - first.x), offset = own_.of(image, first);
        T* const sums = at(image, first);
        if (own_.channel == 1) {
          for (i64 x = 0; x < count; ++x)
            (elements_.*move)(sums + x * channels_, offset + x * own_.column, 1, channels_, 1);
        } else {
          for (i64 c = 0; c < channels_; ++c)
            (elements_.*move)(sums + c, offset + c * own_.channel, own_.column, count, channels_);
        }
      }
    });
  }

  Elements<T> elements_;
  Strides own_;
  Strides strides_;
  T* sums_ = nullptr;
  cpu::Scratch copy_;
  // Of the copy, which has no rows if there is none.
  i64 channels_ = 0;
  i64 height_ = 0;
  i64 width_ = 0;
  i64 rows_ = 0;
};

}  // namespace chanwise::lookup
