// The planner of copy.cu and sum.cu.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numeric>
#include <string>

#include "ops/gather/algorithms.h"
#include "ops/gather/gather_parameters.h"
#include "ops/shared/cost.h"

namespace chanwise::gather {
namespace {

struct OwnedDigit {
  Digit digit;
  int owner;
};

// A problem counted in units, with its planes taken out.
struct Task {
  Gather gather;
  int channels = 1;  // elements in a unit
  Dimension planes;
  std::vector<OwnedDigit> digits;
  i64 places = 1;  // units that one plane writes

  [[nodiscard]] int unit_bytes() const { return channels * size_of(gather.dtype); }
};

// A plain dimension that is contiguous on both sides moves in wide units.
void widen_units(Task& task) {
  Gather& gather = task.gather;
  Dimension& inner = gather.dimensions.back();
  if (!inner.is_plain() || inner.input_stride != 1 || inner.output_stride != 1) return;
  if (gather.backward && !is_floating(gather.dtype)) return;
  const std::span others = std::span(gather.dimensions).first(gather.dimensions.size() - 1);
  i64 channels = std::gcd(inner.size, std::min(gather.input_alignment / size_of(gather.dtype),
                                               gather.output_alignment / size_of(gather.output_dtype)));
  for (const Dimension& other : others) {
    channels = std::gcd(std::gcd(channels, other.input_stride), std::gcd(other.output_stride, other.tap_stride));
  }
  task.channels = static_cast<int>(channels);
  inner.axis.input = inner.axis.output = inner.size /= channels;
  for (Dimension& other : others) {
    for (i64* stride : {&other.input_stride, &other.output_stride, &other.tap_stride}) *stride /= channels;
  }
}

// The longest plain dimension, unless neighbouring lanes are needed along it.
void take_planes(Task& task) {
  std::vector<Dimension>& dimensions = task.gather.dimensions;
  const auto length = [&](const Dimension& one) {
    return one.is_plain() && std::abs(task.gather.backward ? one.input_stride : one.output_stride) > 1 ? one.size : 0;
  };
  const auto longest = std::ranges::max_element(dimensions, {}, length);
  if (length(*longest) == 0 || dimensions.size() == 1) return;
  task.planes = *longest;
  dimensions.erase(longest);
}

void list_digits(Task& task) {
  for (int index = 0; const Dimension& dimension : task.gather.dimensions) {
    const auto add = [&](i64 size, i64 stride, i64 weight) {
      if (size > 1) task.digits.push_back({{.size = size, .stride = stride, .weight = weight}, index});
      task.places *= size;
    };
    if (task.gather.backward) {
      add(dimension.size, dimension.input_stride, 1);
    } else {
      add(dimension.axis.output, dimension.output_stride, dimension.axis.stride);
      add(dimension.axis.taps, dimension.tap_stride, dimension.axis.dilation);
    }
    ++index;
  }
  std::ranges::stable_sort(task.digits, {}, [](const OwnedDigit& one) { return std::abs(one.digit.stride); });
}

// The most units that one aligned store can hold.
int widest_grain(const Task& task) {
  if (task.gather.backward) return 1;
  i64 run = 1;
  i64 grain = std::gcd(task.planes.output_stride, task.gather.output_alignment / task.unit_bytes());
  bool contiguous = true;
  for (const auto& [digit, owner] : task.digits) {
    contiguous = contiguous && digit.stride == run;
    if (contiguous) run *= digit.size;
    if (!contiguous) grain = std::gcd(grain, digit.stride);
  }
  return static_cast<int>(std::gcd(grain, run));
}

// How many planes one aligned load can hold, as when channels are last in the input and first in the output.
int plane_grain_of(const Task& task, int planes) {
  if (task.gather.backward || task.planes.input_stride != 1 || task.planes.size % planes != 0) return 1;
  i64 grain = std::gcd(planes, task.gather.input_alignment / task.unit_bytes());
  for (const Dimension& dimension : task.gather.dimensions) grain = std::gcd(grain, dimension.input_stride);
  return static_cast<int>(grain);
}

bool needs_wide_indices(const Task& task, int planes, i64 threads) {
  const auto magnitude = [](i64 count, i64 step) {
    return static_cast<double>(count) * static_cast<double>(std::abs(step));
  };
  double input = magnitude(planes, task.planes.input_stride);
  double output = magnitude(planes, task.planes.output_stride);
  double largest = static_cast<double>(std::max(threads + gather_threads, task.places));
  for (const Dimension& dimension : task.gather.dimensions) {
    const Axis& axis = dimension.axis;
    input += magnitude(dimension.size, dimension.input_stride);
    output += magnitude(axis.output, dimension.output_stride) + magnitude(axis.taps, dimension.tap_stride);
    largest = std::max(largest, magnitude(axis.output, axis.stride) + magnitude(axis.taps, axis.dilation) +
                                    magnitude(1, axis.pad) + magnitude(2, dimension.size));
  }
  return std::max({input, output, largest}) > std::numeric_limits<int>::max();
}

Digit prepared(Digit digit, bool wide) {
  if (!wide) digit.divisor = Divisor::of(static_cast<int>(digit.size));
  return digit;
}

Launch launch_of(const Task& task, int grain, int planes) {
  const Gather& gather = task.gather;
  const i64 threads = task.places / grain * ceil_div(task.planes.size, planes);
  const bool wide = needs_wide_indices(task, planes, threads);
  GatherArguments p{.places = prepared({.size = task.places / grain}, wide), .planes = task.planes};
  int owners = 0;
  for (int index = 0; const auto& [digit, owner] : task.digits) {
    owners |= owner << owner_bits * index;
    p.digits[index++] = prepared(digit, wide);
  }
  int plain = 0;
  int windowed = 0;
  int outside = 0;
  for (int index = 0; const Dimension& dimension : gather.dimensions) {
    plain |= int{dimension.is_plain()} << index;
    windowed |= int{dimension.has_windows()} << index;
    outside = std::max(outside, static_cast<int>(dimension.axis.outside));
    p.dimensions[index++] = dimension;
  }
  const int size = size_of(gather.dtype);
  for (int at = 0; at < max_alignment; at += size)
    std::memcpy(reinterpret_cast<char*>(p.fill) + at, &gather.fill, size);

  Kernel kernel{.file = gather.backward ? "ops/gather/sum.cu" : "ops/gather/copy.cu",
                .entry = gather.backward ? "gather_sums" : "gather_copies",
                .constants = {{"WIDE_INDICES", wide},
                              {"DIMENSIONS", static_cast<int>(gather.dimensions.size())},
                              {"DIGITS", static_cast<int>(task.digits.size())},
                              {"OWNERS", owners},
                              {"PLAIN", plain},
                              {"PLANES", planes}}};
  if (gather.backward) {
    kernel.add({{"Element", gather.output_dtype},
                {"Result", gather.dtype},
                {"FLOATING", is_floating(gather.dtype)},
                {"CHANNELS", task.channels},
                {"WINDOWED", windowed}});
  } else {
    kernel.add({{"UNIT_BYTES", task.unit_bytes()},
                {"GRAIN", grain},
                {"PLANE_GRAIN", plane_grain_of(task, planes)},
                {"OUTSIDE", outside},
                {"HAS_INPUT", gather.inputs() > 0}});
  }
  return {.kernel = kernel,
          .blocks = static_cast<u32>(ceil_div(threads, gather_threads)),
          .threads = gather_threads,
          .parameters = bytes_of(p),
          .pointers = {gather.input, gather.output}};
}

// How far a division of the work is from the best, in powers of two. The best ones were measured on an H100.
double misfit_of(const Task& task, int grain, int planes, const Gpu& gpu) {
  const auto distance = [](double value, double best) { return std::abs(std::log2(value / best)); };
  const int store_bytes = grain * task.unit_bytes();
  const i64 threads = task.places / grain * ceil_div(task.planes.size, planes);
  const double idle = std::max(std::log2(1024.0 * gpu.multiprocessors / static_cast<double>(threads)), 0.0);
  // Overlapping windows are read several times over, and so must stay in the L1 cache.
  const bool rereads = task.gather.backward && task.gather.outputs() > 2 * task.gather.inputs();
  // A transposition reads across the planes, and gains more from whole sectors there than from wide stores.
  const bool transposes = task.planes.input_stride == 1;
  return distance(store_bytes, transposes ? 2 : 8) +
         0.9 * distance(planes * store_bytes, rereads ? std::min(4 * store_bytes, 16) : 32) + 2 * idle;
}

// Neighbouring lanes write neighbouring units, but in windows may read far apart. Each cache line then takes its time.
double scatter_us(const Task& task, const Gpu& gpu) {
  const Gather& gather = task.gather;
  if (task.digits.empty()) return 0;
  const auto& [digit, owner] = task.digits.front();
  const Dimension& along = gather.dimensions[owner];
  if (!along.has_windows()) return 0;
  const i64 apart = !gather.backward        ? digit.weight * along.input_stride
                    : along.axis.stride > 1 ? along.tap_stride
                                            : along.output_stride;
  const double lines = std::min(std::abs(static_cast<double>(apart)) * task.unit_bytes() / 128, 1.0);
  constexpr double line_cycles = 2;
  const double units = static_cast<double>(gather.outputs()) * static_cast<double>(task.planes.size);
  return line_cycles * lines * units / (gpu.multiprocessors * gpu.cycles_per_us);
}

}  // namespace

Verdict plan_gather(const Gather& gather, const Request& request) {
  if ((gather.backward ? gather.inputs() : gather.outputs()) == 0) return std::vector{Schedule{.fast = true}};
  Task task{.gather = simplified(gather)};
  widen_units(task);
  take_planes(task);
  list_digits(task);

  constexpr int most_planes = 16;
  constexpr int most_words = 64;  // that a thread holds
  std::vector<Schedule> schedules;
  for (int grain = widest_grain(task); grain > 0; grain /= 2) {
    for (int most = 1; most <= most_planes && most < 2 * task.planes.size; most *= 2) {
      const int planes = even_part(task.planes.size, most);
      if (most > 1 && planes <= most / 2) continue;
      if (planes * grain * ceil_div(task.unit_bytes(), 4) > most_words) break;
      const double misfit = misfit_of(task, grain, planes, *request.gpu);
      schedules.push_back({.label = "grain=" + std::to_string(grain) + " planes=" + std::to_string(planes),
                           .launches = {launch_of(task, grain, planes)},
                           .estimate_us = launch_us +
                                          gather.bytes() / request.gpu->bytes_per_us * (1.2 + 0.05 * misfit) +
                                          scatter_us(task, *request.gpu),
                           .fast = true});
    }
  }
  return best_of(std::move(schedules), request);
}

}  // namespace chanwise::gather
