// The definition: one walk over the outputs, which finds the input of each. Floating-point sums are float64.
#include <cstring>
#include <optional>
#include <vector>

#include "core/element.h"
#include "ops/remap/algorithms.h"

namespace chanwise::remap {
namespace {

struct Place {
  i64 index = 0;   // in row-major order
  i64 offset = 0;  // in memory
};

// Calls `visit` with each output's offset, and with its input if it has one.
void for_each_output(std::span<const Dimension> dimensions, i64 output, std::optional<Place> input, const auto& visit) {
  if (dimensions.empty()) return visit(output, input);
  const Dimension& dimension = dimensions.front();
  const Axis& axis = dimension.axis;
  for (i64 position = 0; position < axis.output; ++position) {
    for (i64 tap = 0; tap < axis.taps; ++tap) {
      const i64 at = source_of(axis.outside, position * axis.stride - axis.pad + tap * axis.dilation, axis.input);
      std::optional<Place> inner;
      if (input && at >= 0 && at < axis.input) {
        inner = {.index = input->index * dimension.size + dimension.first + at,
                 .offset = input->offset + (dimension.first + at) * dimension.input_stride};
      }
      for_each_output(dimensions.subspan(1), output + position * dimension.output_stride + tap * dimension.tap_stride,
                      inner, visit);
    }
  }
}

i64 offset_of(const Remap& remap, i64 index) {
  i64 offset = 0;
  for (auto dimension = remap.dimensions.rbegin(); dimension != remap.dimensions.rend(); ++dimension) {
    offset += take_from(index, dimension->size) * dimension->input_stride;
  }
  return offset;
}

// `read` and `write` take an element's address.
template <class Sum>
void add_copies(const Remap& remap, std::byte* input, const std::byte* output, auto read, auto write) {
  const int size = size_of(remap.dtype);
  std::vector<Sum> sums(remap.inputs());
  for_each_output(remap.dimensions, 0, Place{}, [&](i64 offset, std::optional<Place> source) {
    if (source) sums[source->index] += read(output + offset * size);
  });
  for (i64 index = 0; index < std::ssize(sums); ++index) write(input + offset_of(remap, index) * size, sums[index]);
}

void run(const Remap& remap, const Operands& operands) {
  auto* const input = static_cast<std::byte*>(operands[remap.input]);
  auto* const output = static_cast<std::byte*>(operands[remap.output]);
  const int size = size_of(remap.dtype);
  if (!remap.backward) {
    for_each_output(remap.dimensions, 0, Place{}, [&](i64 offset, std::optional<Place> source) {
      std::memcpy(output + offset * size,
                  source ? static_cast<const void*>(input + source->offset * size) : &remap.fill, size);
    });
  } else if (is_floating(remap.dtype)) {
    add_copies<double>(
        remap, input, output, [&](const void* from) { return read_element(remap.dtype, from, 0); },
        [&](void* to, double sum) { write_element(remap.dtype, to, 0, sum); });
  } else {
    const auto read = [&](const void* from) {
      u64 bits = 0;
      std::memcpy(&bits, from, size);
      return bits;
    };
    add_copies<u64>(remap, input, output, read, [&](void* to, u64 sum) { std::memcpy(to, &sum, size); });
  }
}

}  // namespace

Verdict plan_reference(const Remap& remap, const Request& /*request*/) {
  constexpr double bytes_per_us = 100;
  return std::vector{Schedule{.on_host = [remap](const Operands& operands) { run(remap, operands); },
                              .estimate_us = remap.bytes() / bytes_per_us}};
}

}  // namespace chanwise::remap
