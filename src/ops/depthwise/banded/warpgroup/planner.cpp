// The schedules of filter.cu: the forward pass and the input gradient.
#include <array>
#include <cmath>

#include "core/line.h"
#include "core/view.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/depthwise/banded/warpgroup/warpgroup_parameters.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise::warpgroup {
namespace {

struct Shape {
  int groups;
  int group_rows;

  [[nodiscard]] int rows() const { return groups * group_rows; }
};

// Each shape is a kernel of its own. So the taller ones, which load less, serve only the sizes of common networks.
constexpr Shape any_height{2, 8};
constexpr auto exact_heights = std::to_array<Shape>({{4, 8}, {4, 7}, {3, 8}, {1, 14}});

const View& source_of(const Depthwise& problem) {
  return problem.pass == Pass::grad_input ? problem.output : problem.input;
}
const View& result_of(const Depthwise& problem) {
  return problem.pass == Pass::grad_input ? problem.input : problem.output;
}

// Spans are widened to multiples of 16 bytes, which must still lie in the tensor.
bool has_whole_vectors(const View& view) {
  const Extent extent = extent_of(view);
  return view.alignment >= block_bytes && extent.lowest == 0 &&
         (extent.highest + 1) * size_of(view.dtype) % block_bytes == 0;
}

bool is_supported(const Oriented& seen) {
  constexpr i64 most_offset = 1 << 28;  // of those that the kernel counts in 32 bits
  const Depthwise& problem = seen.problem;
  const Geometry& geometry = seen.geometry;
  const Strides &input = geometry.input, &output = geometry.output;
  const auto suits = [](const Axis& axis) { return block_columns % axis.spread == 0 && axis.taps >= axis.stride; };
  const Extent filter = extent_of(problem.weight);
  return seen.request.gpu->architecture == 90 && problem.input.sizes.size() == 4 && !is_quantized(problem) &&
         !problem.residual && !has_full_bias(problem) && geometry.summands == 1 && suits(seen.height()) &&
         suits(seen.width()) && input.spatial[2] == 1 && output.spatial[2] == 1 &&
         input.spatial[1] >= seen.width().input && output.spatial[1] > 0 &&
         std::max<i64>(output.spatial[1], filter.highest - filter.lowest) < most_offset &&
         has_whole_vectors(source_of(problem));
}

// Whether `grain` neighbours are one aligned access, from the given columns on.
bool is_aligned(int grain, const Strides& strides, const View& view, int columns) {
  return (strides.channel | strides.spatial[0] | strides.spatial[1] | columns) % grain == 0 &&
         view.alignment >= grain * size_of(view.dtype);
}

// For pieces of so many outputs.
Window window_of(const Axis& axis, int outputs) {
  const auto stride = static_cast<int>(axis.stride), spread = static_cast<int>(axis.spread);
  return {.inputs = static_cast<int>(axis.input),
          .outputs = static_cast<int>(axis.output),
          .taps = static_cast<int>((axis.taps - 1) * axis.dilation + 1),
          .stride = stride,
          .spread = spread,
          .pad = static_cast<int>(axis.pad),
          .dilation = Divisor::of(static_cast<int>(axis.dilation)),
          .first = ceil_div(static_cast<int>(-axis.pad), spread),
          .step = outputs * stride / spread};
}

int read_by(const Window& window, int outputs) {
  return floor_div(window.taps - 1 - window.pad + (outputs - 1) * window.stride, window.spread) + 1 - window.first;
}

class Planner {
 public:
  Planner(const Oriented& problem, Shortlist& shortlist)
      : problem_(problem),
        gpu_(*problem.request.gpu),
        weights_(gpu_),
        shortlist_(shortlist),
        bytes_(problem.input.element_bytes()),
        parts_(problem.input.parts),
        p_{.geometry = problem.geometry,
           .images = Divisor::of(problem.output.extent[slice_axis]),
           .multiplier = Divisor::of(static_cast<int>(problem.geometry.multiplier)),
           .has_bias = problem.problem.bias.has_value()} {}

  // A job copies all of each line that it touches, so lines should be short. But their halos are copied too.
  void offer_tiles() {
    const int across = ceil_div(static_cast<int>(problem_.width().output), block_columns);
    if (!place_band(across)) return;
    int previous = 0;
    for (const int most : {job_pieces / 2, job_pieces / 4}) {
      const int blocks = even_part(across, most);
      if (std::exchange(previous, blocks) == blocks) continue;
      p_.blocks = Divisor::of(blocks);
      p_.tiles = Divisor::of(ceil_div(across, blocks));
      const std::size_t before = shortlist_.offers();
      for (const Shape& shape : exact_heights) {
        if (suits(shape)) offer_shape(shape);
      }
      // Only loads of whole matrices are cheap enough for a low job to compete.
      if (grain_ == block_columns || shortlist_.offers() == before) offer_shape(any_height);
    }
  }

 private:
  // Elements that are loaded singly make a tall job worth its waste.
  [[nodiscard]] bool suits(Shape shape) const {
    const auto height = static_cast<int>(problem_.height().output);
    if (shape.groups == 1) return height <= shape.rows();
    if (grain_ == 1) return parts_ == 1 && shape.rows() == 28 && 4 * round_up(height, 28) <= 5 * height;
    // A runner-up may waste rows, as its kernel may be the one that was compiled ahead for another height.
    const bool fits = height % shape.rows() == 0 || height == shape.rows() - 4;
    return height <= 128 && problem_.width().output % 4 == 0 && (fits || problem_.request.schedules > 1);
  }

  // The band starts at the best aligned column that takes no more diagonals. Returns whether the kernel can unroll
  // those.
  bool place_band(int across) {
    Window& columns = p_.columns = window_of(problem_.width(), block_columns);
    const int first = std::max(columns.first, -(across - 1) * columns.step);
    const int end = std::min(columns.first + read_by(columns, block_columns), columns.inputs);
    const auto diagonals_from = [&](int grain) {
      columns.first = floor_div(first, grain) * grain;
      return std::max(ceil_div(end - columns.first, block_columns), 1);
    };
    diagonals_ = diagonals_from(1);
    for (int grain = block_columns; diagonals_from(grain) > diagonals_;) grain = grain > 2 ? 2 : 1;
    const auto loads = [&](int grain) {
      return is_aligned(grain, p_.geometry.input, source_of(problem_.problem),
                        columns.first | columns.step | columns.inputs);
    };
    grain_ = parts_ == 1 && loads(block_columns) ? block_columns : loads(2) ? 2 : 1;
    p_.stores_pairs = is_aligned(2, p_.geometry.output, result_of(problem_.problem), columns.outputs);
    return diagonals_ <= most_diagonals;
  }

  void offer_shape(Shape shape) {
    shape_ = shape;
    const Window& rows = p_.rows = window_of(problem_.height(), shape.rows());
    if (shape.rows() % rows.spread != 0 || shape.rows() - shape.group_rows >= rows.outputs) return;
    const int steps = ceil_div(std::min(ceil_div(rows.taps, rows.spread), rows.inputs), 2) + 1;
    if (parts_ > 1 && problem_.terms() * steps * diagonals_ > longest_float_sum) return;
    p_.rows_read = read_by(rows, shape.rows());
    const int gap = gap_rows_of(shape.group_rows, rows.stride, rows.spread);
    table_bytes_ = (parts_ * diagonals_ * (rows.taps + gap) + gap) * matrix_bytes;

    const int strips = ceil_div(rows.outputs, shape.rows());
    p_.pieces = strips * p_.images.value * p_.blocks.value;
    p_.tile_jobs = Divisor::of(ceil_div(p_.pieces, job_pieces));
    p_.strips = Divisor::of(strips);
    p_.strip_jobs = p_.tile_jobs.value / strips;
    p_.longer_strips = p_.tile_jobs.value % strips;
    jobs_ = p_.tiles.value * p_.tile_jobs.value * problem_.output.extent[channel_axis];
    blocks_ = std::min(jobs_, gpu_.multiprocessors);
    count_pairs();

    // The compiler keeps both factors above the first 24 registers.
    const int registers = 28 + 4 * shape.rows() + 4 * parts_ * diagonals_ + (grain_ == 1 ? 4 : 0) + 8 * (parts_ - 1);
    for (teams_ = 4; teams_ >= 2; --teams_) {
      if (registers > team_registers(teams_)) continue;
      p_.run = jobs_ / (blocks_ * teams_);
      p_.longer_runs = jobs_ % (blocks_ * teams_);
      p_.staggers = jobs_ > blocks_ * teams_;
      bool fits = false;
      for (const int chunk_rows : {16, 8, 4}) {
        if (!fit_ring(chunk_rows)) continue;
        fits = true;
        shortlist_.offer(estimate_us(), [&] { return schedule(); });
      }
      if (fits) return;
    }
  }

  // Only the strips near the edges differ. They skip the padding unless a job spans several.
  void count_pairs() {
    const Window& rows = p_.rows;
    const int strips = p_.strips.value;
    const bool skips = p_.images.value * p_.blocks.value >= job_pieces / 2 || strips == 1;
    const auto pairs_of = [&](int first_output, int outputs) {
      const int top = rows.first + first_output * rows.stride / rows.spread, read = read_by(rows, outputs);
      return std::max(ceil_div(skips ? std::min(top + read, rows.inputs) - std::max(top, 0) : read, 2), 0);
    };
    const auto mean_pairs = [&](int count, int outputs) {
      return edge_mean(count, [&pairs_of, outputs](int index) { return pairs_of(index * outputs, outputs); });
    };
    pairs_ = mean_pairs(strips, shape_.rows());
    meetings_ = mean_pairs(strips * shape_.groups, shape_.group_rows) * shape_.groups;
  }

  bool fit_ring(int chunk_rows) {
    const Window& columns = p_.columns;
    const int blocks = p_.blocks.value, reach = diagonals_ * block_columns;
    const i64 stride = p_.geometry.input.spatial[1] * bytes_;
    if (chunk_rows * stride % block_bytes != 0) return false;
    const int lines =
        std::min(job_pieces % blocks == 0 ? job_pieces / blocks : (job_pieces - 2) / blocks + 2, p_.pieces / blocks);
    const int read = std::min((blocks - 1) * columns.step + reach, columns.inputs) * bytes_;
    const bool copies_whole = stride <= std::max(read + 64, 3 * read / 2);
    p_.chunk_rows = chunk_rows;
    p_.span_rows = copies_whole ? chunk_rows : 1;
    p_.line_spans = Divisor::of(chunk_rows / p_.span_rows);
    p_.spans = lines * p_.line_spans.value;
    p_.row_pitch =
        static_cast<int>(copies_whole ? stride : round_up(read + 2 * block_bytes, block_bytes) + stride % block_bytes);
    // A warp's pieces follow each other through the banks, from one line to the next.
    const int turn = round_up(blocks * columns.step * bytes_, block_bytes);
    p_.line_pitch = round_up(chunk_rows * p_.row_pitch + 2 * (block_bytes - 1) - turn, bank_bytes) + turn;
    p_.chunk_bytes = lines * p_.line_pitch;

    // Lanes read the padding too, from wherever it would lie.
    const int end = columns.first + (p_.tiles.value * blocks - 1) * columns.step + reach;
    const int before = round_up(std::max(-columns.first, 0) * bytes_, block_bytes);
    const int after = std::max(end - columns.inputs, 0) * bytes_;
    p_.ring.offset = table_start + table_bytes_ + before;
    p_.ring.slot_bytes = round_up(p_.chunk_bytes + before + after, bank_bytes);
    const int room = (gpu_.shared_bytes_per_block - zero_bytes) / teams_ / bank_bytes * bank_bytes - p_.ring.offset;
    const int slots = std::min(room / p_.ring.slot_bytes, most_slots);
    if (slots < 2 || p_.spans > most_spans) return false;
    p_.ring.slots = Divisor::of(slots);
    p_.home_bytes = round_up(p_.ring.offset + slots * p_.ring.slot_bytes, bank_bytes);
    return true;
  }

  // The tensor cores, a team, its feeder or the memory sets the pace. All times are in cycles.
  [[nodiscard]] double estimate_us() const {
    const double products = meetings_ * diagonals_ * problem_.terms(), chunks = std::ceil(2 * pairs_ / p_.chunk_rows);
    const double multiplying =
        products * (weights_["banded_warpgroup.row"] * shape_.group_rows + weights_["banded_warpgroup.product"]);
    const double load = grain_ == block_columns ? weights_["banded_warpgroup.matrix_load"]
                                                : (grain_ == 2 ? weights_["banded_warpgroup.pair_load"]
                                                               : weights_["banded_warpgroup.single_load"]) +
                                                      (parts_ - 1) * weights_["banded_warpgroup.split"];
    const double storing = shape_.rows() * (p_.stores_pairs ? weights_["banded_warpgroup.pair_store"]
                                                            : weights_["banded_warpgroup.single_store"]);
    const double loading = pairs_ * diagonals_ * load;
    const double job = multiplying + loading + storing + pairs_ * weights_["banded_warpgroup.step"] +
                       chunks * weights_["banded_warpgroup.chunk"] + weights_["banded_warpgroup.job"];
    const double shared = multiplying + weights_["banded_warpgroup.shared"] * (job - multiplying);
    const double table =
        weights_["banded_warpgroup.table"] + weights_["banded_warpgroup.table_matrix"] * table_bytes_ / matrix_bytes;

    const double jobs = ceil_div(jobs_, blocks_), run = ceil_div(jobs_, blocks_ * teams_);
    const double tables = (run - 1) / (p_.tiles.value * p_.tile_jobs.value);
    const double feeding = run * chunks * p_.spans * weights_["banded_warpgroup.span"];
    const double memory =
        weights_["banded_warpgroup.traffic"] * problem_.bytes / gpu_.bytes_per_us * gpu_.cycles_per_us;
    const double busy = slowest(jobs * shared, run * job + tables * table, feeding, memory);
    return launch_us +
           (weights_["banded_warpgroup.start"] + table + busy + weights_["banded_warpgroup.last_job"] * job) /
               gpu_.cycles_per_us;
  }

  [[nodiscard]] Schedule schedule() const {
    const Depthwise& problem = problem_.problem;
    Launch launch{.kernel = {.file = "ops/depthwise/banded/warpgroup/filter.cu",
                             .entry = "banded_warpgroup",
                             .constants = {{"Element", problem.weight.dtype},
                                           {"Result", problem.weight.dtype},
                                           {"ROW_TAPS", p_.rows.taps},
                                           {"ROW_STRIDE", p_.rows.stride},
                                           {"ROW_SPREAD", p_.rows.spread},
                                           {"ROW_DILATION", p_.rows.dilation.value},
                                           {"GROUPS", shape_.groups},
                                           {"GROUP_ROWS", shape_.group_rows},
                                           {"GRAIN", grain_},
                                           {"DIAGONALS", diagonals_},
                                           {"TEAMS", teams_}}},
                  .blocks = static_cast<u32>(blocks_),
                  .threads = (teams_ + 1) * team_threads,
                  .shared_bytes = zero_bytes + teams_ * p_.home_bytes,
                  .parameters = bytes_of(p_),
                  .pointers = problem_.pointers};
    chanwise::add_epilogue(problem.epilogue, {}, launch.kernel);
    return {.label = "warpgroup job=" + join({shape_.groups, shape_.group_rows}) + number_word("grain", grain_) +
                     number_word("columns", p_.blocks.value * block_columns) + number_word("chunk", p_.chunk_rows) +
                     number_word("teams", teams_),
            .launches = {std::move(launch)}};
  }

  const Oriented& problem_;
  const Gpu& gpu_;
  CostWeights weights_;
  Shortlist& shortlist_;
  int bytes_;  // of an element
  int parts_;
  Parameters p_;
  int diagonals_ = 0;
  int grain_ = 0;
  Shape shape_{};
  int table_bytes_ = 0;
  int jobs_ = 0;
  int blocks_ = 0;
  int teams_ = 0;        // in each
  double pairs_ = 0;     // of rows, that a job reads on average
  double meetings_ = 0;  // of those with its groups
};

}  // namespace

void offer_schedules(const Oriented& problem, Shortlist& shortlist) {
  if (is_supported(problem)) Planner(problem, shortlist).offer_tiles();
}

}  // namespace chanwise::depthwise::warpgroup
