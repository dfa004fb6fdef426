#include "ops/norm/channels.h"

#include <cmath>
#include <numeric>
#include <optional>

#include "core/float16.h"
#include "device/arithmetic.h"

namespace chanwise::norm {
namespace {

// `step` takes functions that read and write an operand's element, and the channel.
Schedule schedule_of(std::string_view entry, int operands, const Channels& channels, DType dtype, auto step) {
  constexpr int threads = 128;
  std::vector<Slot> slots(operands);
  std::iota(slots.begin(), slots.end(), 0);
  const DType sum = dtype == DType::float64 ? dtype : DType::float32;
  return {.launches = {{.kernel = {.file = "ops/norm/channels.cu", .entry = entry, .constants = {{"Element", dtype}}},
                        .blocks = static_cast<u32>(ceil_div(channels.count, threads)),
                        .threads = threads,
                        .parameters = bytes_of(channels),
                        .pointers = slots}},
          .on_host = [count = channels.count, sum, step](const Operands& given) {
            const auto read = [&](Slot slot, i64 at) { return read_element(sum, given[slot], at); };
            const auto write = [&](Slot slot, i64 at, double value, std::optional<DType> type = {}) {
              write_element(type.value_or(sum), given[slot], at, value);
            };
            for (i64 at = 0; at < count; ++at) step(read, write, at);
          }};
}

}  // namespace

Schedule plan_affine(const Channels& channels, DType dtype) {
  return schedule_of("norm_affine", 7, channels, dtype, [channels](const auto& read, const auto& write, i64 at) {
    const auto affine = Affine<double>::of(read(3, at), 1 / std::sqrt(read(4, at) + channels.epsilon), read(5, at), read(6, at));
    write(0, at, affine.mean);
    write(0, channels.count + at, affine.inverse);
    write(1, at, affine.scale);
    write(2, at, affine.bias);
  });
}

Schedule plan_gradients(const Channels& channels, DType dtype) {
  return schedule_of("norm_gradients", 6, channels, dtype, [channels, dtype](const auto& read, const auto& write, i64 at) {
    const Affine<double> affine{read(0, at), read(0, channels.count + at), read(1, at), 0};
    const auto gradients = Gradients<double>::of(channels, affine, read(2, at), read(3, at));
    write(2, at, gradients.gain);
    write(4, at, gradients.slope, dtype);
    write(5, at, gradients.offset, dtype);
  });
}

}  // namespace chanwise::norm
