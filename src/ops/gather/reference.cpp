// The definition: one walk over the outputs, which finds the input of each. Floating-point sums are float64.
#include <cstring>
#include <optional>
#include <vector>

#include "core/element.h"
#include "ops/gather/algorithms.h"

namespace chanwise::gather {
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

i64 offset_of(const Gather& gather, i64 index) {
  i64 offset = 0;
  for (auto dimension = gather.dimensions.rbegin(); dimension != gather.dimensions.rend(); ++dimension) {
    offset += take_from(index, dimension->size) * dimension->input_stride;
  }
  return offset;
}

// `read` and `write` take an element's address.
template <class Sum>
void add_copies(const Gather& gather, std::byte* input, const std::byte* output, auto read, auto write) {
  const int size = size_of(gather.dtype);
  std::vector<Sum> sums(gather.inputs());
  for_each_output(gather.dimensions, 0, Place{}, [&](i64 offset, std::optional<Place> source) {
    if (source) sums[source->index] += read(output + offset * size);
  });
  for (i64 index = 0; index < std::ssize(sums); ++index) write(input + offset_of(gather, index) * size, sums[index]);
}

void run(const Gather& gather, const Operands& operands) {
  auto* const input = static_cast<std::byte*>(operands[gather.input]);
  auto* const output = static_cast<std::byte*>(operands[gather.output]);
  const int size = size_of(gather.dtype);
  if (!gather.backward) {
    for_each_output(gather.dimensions, 0, Place{}, [&](i64 offset, std::optional<Place> source) {
      std::memcpy(output + offset * size,
                  source ? static_cast<const void*>(input + source->offset * size) : &gather.fill, size);
    });
  } else if (is_floating(gather.dtype)) {
    add_copies<double>(
        gather, input, output, [&](const void* from) { return read_element(gather.dtype, from, 0); },
        [&](void* to, double sum) { write_element(gather.dtype, to, 0, sum); });
  } else {
    const auto read = [&](const void* from) {
      u64 bits = 0;
      std::memcpy(&bits, from, size);
      return bits;
    };
    add_copies<u64>(gather, input, output, read, [&](void* to, u64 sum) { std::memcpy(to, &sum, size); });
  }
}

}  // namespace

Verdict plan_reference(const Gather& gather, const Request& /*request*/) {
  constexpr double bytes_per_us = 100;
  return std::vector{Schedule{.on_host = [gather](const Operands& operands) { run(gather, operands); },
                              .estimate_us = gather.bytes() / bytes_per_us}};
}

}  // namespace chanwise::gather
