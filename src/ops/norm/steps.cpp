#include "ops/norm/steps.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/element.h"
#include "device/arithmetic.h"
#include "runtime/cpu/threads.h"
#include "simd/rows.h"

namespace chanwise::norm {
namespace {

constexpr int threads = 128;

// `step` takes functions that read and write an operand's element, and the channel.
Schedule schedule_of(std::string_view entry, int operands, const Channels& channels, DType dtype, auto step) {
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
            const auto write = [&](Slot slot, i64 at, double value) { write_element(sum, given[slot], at, value); };
            for (i64 at = 0; at < count; ++at) step(read, write, at);
          }};
}

template <class Sum>
void correct(const Matrix& matrix, DType dtype, const Operands& operands) {
  constexpr i64 most = 2048;
  const simd::RowKernels kernels = simd::baseline.of(dtype);
  const i64 count = matrix.rows * matrix.columns;
  const auto *slopes = static_cast<const Sum*>(operands[2]), *offsets = static_cast<const Sum*>(operands[3]);
  cpu::share_out(ceil_div(count, most), 2 * static_cast<double>(count), [&](cpu::Tasks& tasks) {
    std::array<Sum, most> sums{};
    const simd::Row wide{reinterpret_cast<std::byte*>(sums.data()), sizeof(Sum)};
    while (const auto task = tasks.next()) {
      const i64 first = *task * most, length = std::min(most, count - first);
      const auto row = [&](Slot slot) {
        return simd::Row{static_cast<std::byte*>(operands[slot]) + first * size_of(dtype), size_of(dtype)};
      };
      kernels.load(wide, row(1), length);
      // A span has one channel or, where a run is a single column, neighbouring ones.
      for (i64 at = 0; at < length;) {
        const i64 column = (first + at) % matrix.columns, channel = column / matrix.run;
        const i64 span =
            std::min(length - at, matrix.run == 1 ? matrix.columns - column : matrix.run - column % matrix.run);
        const i64 step = matrix.run == 1 ? 1 : 0;
        for (i64 i = 0; i < span; ++i, ++at)
          sums[at] = sums[at] * slopes[channel + i * step] + offsets[channel + i * step];
      }
      kernels.add(wide, row(0), length);
      kernels.store(wide, row(0), length);
    }
  });
}

}  // namespace

Schedule plan_affine(const Channels& channels, DType dtype) {
  return schedule_of("norm_affine", 7, channels, dtype, [channels](const auto& read, const auto& write, i64 at) {
    const auto affine =
        Affine<double>::of(read(3, at), 1 / std::sqrt(read(4, at) + channels.epsilon), read(5, at), read(6, at));
    write(0, at, affine.mean);
    write(0, channels.count + at, affine.inverse);
    write(1, at, affine.scale);
    write(2, at, affine.bias);
  });
}

Schedule plan_gradients(const Channels& channels, DType dtype) {
  return schedule_of("norm_gradients", 6, channels, dtype, [channels](const auto& read, const auto& write, i64 at) {
    const Affine<double> affine{read(0, at), read(0, channels.count + at), read(1, at), 0};
    const auto gradients = Gradients<double>::of(channels, affine, read(2, at), read(3, at));
    write(2, at, gradients.gain);
    write(4, at, gradients.slope);
    write(5, at, gradients.offset);
  });
}

Schedule plan_correction(const Matrix& matrix, DType dtype, int alignment) {
  const auto grain = static_cast<int>(std::gcd(matrix.columns, alignment / size_of(dtype)));
  const i64 workers = ceil_div(matrix.rows, thread_rows) * (matrix.columns / grain);
  return {.launches = {{.kernel = {.file = "ops/norm/correction.cu",
                                   .entry = "norm_correction",
                                   .constants = {{"Element", dtype}, {"GRAIN", grain}}},
                        .blocks = static_cast<u32>(ceil_div(workers, threads)),
                        .threads = threads,
                        .parameters = bytes_of(matrix),
                        .pointers = {0, 1, 2, 3}}},
          .on_host = [=](const Operands& operands) {
            (dtype == DType::float64 ? correct<double> : correct<float>)(matrix, dtype, operands);
          }};
}

}  // namespace chanwise::norm
