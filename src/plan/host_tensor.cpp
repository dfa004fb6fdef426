#include "plan/host_tensor.h"

#include <numeric>

#include "core/element.h"
#include "device/arithmetic.h"

namespace chanwise {
namespace {

// Whole cache lines, so that a dense operand is timed where a framework would put it.
constexpr std::int64_t margin_bytes = 256;

// In row-major order.
void for_each_offset(const View& view, const Places& places, const auto& visit, std::size_t axis = 0, i64 offset = 0) {
  const i64 step = step_of(view, axis);
  for (const i64 place : places[axis]) {
    if (axis + 1 == places.size()) {
      visit(offset + place * step);
    } else {
      for_each_offset(view, places, visit, axis + 1, offset + place * step);
    }
  }
}

}  // namespace

Places all_places(const View& view) {
  Places places;
  for (const i64 size : view.sizes) {
    auto& own = places.emplace_back(size);
    std::iota(own.begin(), own.end(), 0);
  }
  return places;
}

HostTensor::HostTensor(const View& view, const Values& values) : view_(view) {
  const i64 count = element_count(view.sizes);
  const Extent extent = count == 0 ? Extent{.highest = -1} : extent_of(view);
  const i64 size = size_of(view.dtype);
  origin_ = round_up(margin_bytes - extent.lowest * size, max_alignment) + view.alignment % max_alignment;
  begin_ = origin_ + extent.lowest * size;
  end_ = origin_ + (extent.highest + 1) * size;
  bytes_.assign(end_ + margin_bytes, std::byte{0xff});
  if (std::ssize(values) == count) {
    auto value = values.begin();
    for_each_offset(view, all_places(view),
                    [&](i64 offset) { write_element(view.dtype, &bytes_[origin_], offset, *value++); });
    return;
  }
  const i64 period = std::min<i64>(std::ssize(values) * size, end_ - begin_);
  for (i64 i = 0; i < period / size; ++i) write_element(view.dtype, &bytes_[begin_], i, values[i]);
  for (i64 at = begin_ + period; at < end_; at += period) {
    std::copy_n(&bytes_[begin_], std::min<i64>(period, end_ - at), &bytes_[at]);
  }
}

Values HostTensor::read(const Places& places) const {
  Values values;
  for_each_offset(view_, places,
                  [&](i64 offset) { values.push_back(read_element(view_.dtype, &bytes_[origin_], offset)); });
  return values;
}

bool HostTensor::has_surroundings_of(const HostTensor& earlier) const {
  std::vector<std::byte> restored = bytes_;
  const i64 size = size_of(view_.dtype);
  for_each_offset(view_, all_places(view_), [&](i64 offset) {
    std::copy_n(&earlier.bytes_[origin_ + offset * size], size, &restored[origin_ + offset * size]);
  });
  return restored == earlier.bytes_;
}

}  // namespace chanwise
