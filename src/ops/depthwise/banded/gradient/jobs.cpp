// The ways in which warps can multiply for a weight gradient.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "ops/depthwise/banded/gradient/planning.h"

namespace chanwise::depthwise::gradient {
namespace {

constexpr std::size_t most_jobs = 2;  // of each kernel
constexpr int most_pairs = 8;
constexpr int most_windows = 8;
constexpr int most_band_blocks = 8;
constexpr int most_quads = 23;  // of registers, for the sums and the operand that stays for a step
constexpr int most_read_words = 24;

int phase_taps(const Axis& axis, Pace pace) { return ceil_div(static_cast<int>(axis.taps), pace.tap_step()); }

// The groups of a folded filter overlap by a row, so that each has both copies of its taps.
Lines lines_of(const Axis& axis, Pace pace, int most_taps, bool overlap) {
  const int taps = phase_taps(axis, pace);
  const int shared = overlap && taps > most_taps ? 1 : 0;
  const int step = even_part(taps, most_taps - shared);
  const int groups = ceil_div(taps, step);
  // The last groups of some phases would have no taps.
  const int spare = std::max(((groups - 1) * step + 1) * pace.tap_step() - static_cast<int>(axis.taps), 0);
  return {.input = static_cast<int>(axis.input),
          .output = static_cast<int>(axis.output),
          .taps = static_cast<int>(axis.taps),
          .pad = static_cast<int>(axis.pad),
          .group_taps = step + shared,
          .group_step = step,
          .groups = Divisor::of(groups * pace.tap_step() - spare)};
}

Across across_of(const Axis& axis, int groups) {
  return {.input = static_cast<int>(axis.input),
          .output = static_cast<int>(axis.output),
          .taps = static_cast<int>(axis.taps),
          .pad = static_cast<int>(axis.pad),
          .groups = Divisor::of(groups)};
}

int most_tiled(const Lines& lines, Pace pace) {
  int most = 1;
  for (int group = 0; group < lines.groups.value; ++group) {
    for (int index = 0; index < pace.output_step(); ++index) {
      const Phase phase(lines, pace, lines.first_tap(pace, group), index);
      most = std::max(most, phase.tiled_end() - phase.tiled_begin());
    }
  }
  return most;
}

// In one phase, from a few of the taps.
double mean_rows_met(const Axis& axis, Pace pace) {
  constexpr int samples = 8;
  double sum = 0;
  for (int sample = 0; sample < samples; ++sample) {
    const i64 first = (2 * sample + 1) * axis.taps / (2 * samples) * axis.dilation - axis.pad;
    sum += static_cast<double>(std::max<i64>(std::min(axis.output, ceil_div(axis.input - first, axis.stride)) -
                                                 std::max<i64>(ceil_div(-first, axis.stride), 0),
                                             0));
  }
  return sum / samples / pace.output_step();
}

Demand shifted_step(const Oriented& problem, const Job& job, Pace pace) {
  const Shape& shape = job.shape;
  const double windows = shape.blocks * shape.slices;
  const double packets = std::min(job.reading.packets(pace, shape),
                                  2 * shape.pairs * (block_columns * pace.stride / job.reading.packet + 1));
  const double arranged =
      pace.stride * pace.dilation == 1 ? std::min(shape.pairs + 2, 2 * shape.pairs) : 2 * shape.pairs;
  const double parts = problem.input.parts;
  // A window that slides takes the input's leading part once for each of its own parts.
  const double inputs = shape.slides() ? problem.terms() : parts, loaded = parts * (shape.slides() ? 1 : windows);
  // Narrow packets of two rows meet in the banks.
  return {.matrix_products = 2 * shape.pairs * windows * problem.terms(),
          .shared_passes = inputs * packets * (job.reading.packet == 2 ? 2 : 4) + 4 * loaded,
          .instructions = inputs * (4 * arranged + 3 * packets) + 3 * loaded + windows + 8};
}

std::optional<Job> shifted_job(const Oriented& problem, int rows, int pairs) {
  const Axis& width = problem.width();
  const bool folded = problem.orientation == Orientation::folded;
  const int windows = std::min({most_products(*problem.request.gpu) / pairs, most_quads / (pairs + 1), most_windows});
  Job job{.shape = {.rows = rows, .pairs = pairs, .blocks = windows, .slices = 1}};
  Shape& shape = job.shape;
  const auto taps = static_cast<int>(width.taps), pad = static_cast<int>(width.pad);
  const int groups = ceil_div(taps, shape.taps().columns);
  if ((folded && groups > 1) || ceil_div(taps, 2 * groups * shape.lanes_across()) < pairs) return std::nullopt;

  job.rows = lines_of(problem.height(), problem.rows, shape.taps().rows, folded);
  shape.blocks = ceil_div(job.rows.group_taps + rows - 1, 8);
  job.slices = lines_of(problem.geometry.axes[0], problem.slices, windows / shape.blocks, false);
  shape.slices = job.slices.group_taps;
  job.taps = shape.taps();
  job.columns = across_of(width, groups);

  const Pace pace{static_cast<int>(width.stride), static_cast<int>(width.dilation)};
  const int packet =
      groups * shape.lanes_across() == 1 ? block_columns : std::gcd(2 * pairs * pace.dilation, block_columns);
  job.reading = {packet, packet};
  for (int lead = 0; lead <= std::min(groups * job.taps.columns - taps, packet - 1); ++lead) {
    const int offset = (-pad - lead * pace.dilation) & (packet - 1);
    if (offset >= job.reading.offset) continue;
    job.reading.offset = offset;
    job.columns.lead = lead;
  }
  if (pairs > 1 && job.reading.packets(pace, shape) * packet / 2 > most_read_words) return std::nullopt;
  job.step = shifted_step(problem, job, pace);
  return job;
}

std::optional<Job> band_job(const Oriented& problem, int row_sets) {
  const Axis& width = problem.width();
  // Each width is a kernel of its own. Small batches are often of many sizes, and gain less from it.
  const int most_blocks = problem.geometry.axes[0].input >= pieces ? most_band_blocks : 2;
  if (problem.volumes || width.stride > 2 || width.dilation > 1 || width.pad < 0 ||
      std::max(width.input, width.output) > most_blocks * block_columns ||
      width.taps > most_band_blocks * block_columns)
    return std::nullopt;
  Job job{.row_sets = row_sets,
          .slices = lines_of(problem.geometry.axes[0], problem.slices, 1, false),
          .columns = across_of(width, 1)};
  const int lead = job.columns.lead = -job.columns.pad & 7;
  const auto stride = static_cast<int>(width.stride);
  const int inputs = ceil_div(job.columns.input, block_columns), outputs = ceil_div(job.columns.output, block_columns);
  const int first = -(job.columns.pad + lead) / block_columns;
  const int begin = std::max(first, -stride * (outputs - 1));
  const int end = std::min(first + (lead + job.columns.taps - 1 + 7 * stride) / block_columns + 1, inputs);
  // A tile has only the columns that the outputs meet.
  if (begin >= end || stride * (outputs - 1) + end < inputs) return std::nullopt;
  const Band& band = job.band.emplace(inputs, outputs, stride, begin, end - begin, begin - first);

  const int most = std::min((most_quads + 1 - inputs) / band.diagonals, most_pairs);
  if (most == 0 || 2 * (row_sets - 1) >= phase_taps(problem.height(), problem.rows)) return std::nullopt;
  job.rows = lines_of(problem.height(), problem.rows, 2 * row_sets * most, problem.orientation == Orientation::folded);
  job.taps = {1, round_up(job.rows.group_taps, 2 * row_sets), round_up(lead + job.columns.taps, block_columns), 0};

  int met = 0;
  for (int i = 0; i < outputs * band.diagonals; ++i) met += band.input_block(i % outputs, i / outputs) >= 0 ? 1 : 0;
  const double pairs = ceil_div(job.rows.group_taps, 2);
  job.step = Demand{.matrix_products = pairs * met,
                    .shared_passes = 4.0 * inputs * row_sets + 2 * outputs * pairs,
                    .instructions = row_sets * (2.0 * inputs + 12) + (outputs + 8) * pairs} *
             problem.terms();
  return job;
}

// In cycles of a scheduler, for 8 columns of a row. Only small planes count, so that most share a kernel.
double cost_of(const Oriented& problem, const Job& job) {
  const int rows = std::min(ceil_div(job.rows.input, problem.rows.period()), 32);
  const double loading = (problem.has_channels_innermost() ? 8 : 2) * problem.input.parts;
  const double step = 4 * product_cycles(*problem.request.gpu) * job.step.matrix_products + 2 * job.step.instructions +
                      job.step.shared_passes;
  if (!job.band) return job.groups() * (step * ceil_div(rows, job.shape.rows) / rows / 4 + loading);
  const double idle = 1.0 * job.taps.rows / round_up(job.rows.group_taps, 2);
  return job.groups() * (step * idle / pieces / job.band->gradient_blocks + loading);
}

void add_best(const Oriented& problem, std::vector<Job>& candidates, std::vector<Job>& jobs) {
  std::vector<std::pair<double, const Job*>> costed;
  for (const Job& job : candidates) costed.emplace_back(cost_of(problem, job), &job);
  std::ranges::sort(costed);
  for (std::size_t i = 0; i < std::min(costed.size(), most_jobs) && costed[i].first < 1.25 * costed[0].first; ++i)
    jobs.push_back(*costed[i].second);
  candidates.clear();
}

}  // namespace

std::vector<Job> jobs_for(const Oriented& problem) {
  std::vector<Job> candidates, jobs;
  for (const int rows : {1, 2, 4, 8}) {
    for (int pairs = 1; pairs <= most_pairs; ++pairs) {
      if (const std::optional<Job> job = shifted_job(problem, rows, pairs)) candidates.push_back(*job);
    }
  }
  add_best(problem, candidates, jobs);
  // Channels that lie side by side need warps for a whole packet of them.
  const int packet = std::min(problem.output.extent[channel_axis], block_bytes / problem.output.element_bytes());
  const int channels =
      std::max(problem.has_channels_innermost() ? packet : 1, static_cast<int>(problem.geometry.multiplier));
  for (const int row_sets : {1, 2, 3, 4, 6, 8, 12}) {
    if (row_sets * channels > 12) break;
    if (const std::optional<Job> job = band_job(problem, row_sets)) candidates.push_back(*job);
  }
  add_best(problem, candidates, jobs);
  const double rows_met = mean_rows_met(problem.height(), problem.rows);
  for (Job& job : jobs) {
    job.input_rows = most_tiled(job.rows, problem.rows);
    job.input_slices = most_tiled(job.slices, problem.slices);
    job.rows_met = rows_met;
  }
  return jobs;
}

}  // namespace chanwise::depthwise::gradient
