// The schedules of filter.cu: the forward pass and the input gradient.
#include <array>
#include <cmath>

#include "core/line.h"
#include "ops/depthwise/banded/planes/planes_parameters.h"
#include "ops/depthwise/banded/tiling.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"

namespace chanwise::depthwise::planes {
namespace {

constexpr int most_steps = 32;
constexpr int slot_grain = 512;

bool suits_engine(const TiledTensor& tensor) {
  const auto is_step = [](i64 stride) { return stride > 0 && stride % 8 == 0 && stride < i64{1} << 39; };
  return tensor.stride[channel_axis] == 1 && (tensor.grain | tensor.extent[channel_axis]) % 8 == 0 &&
         is_step(tensor.stride[column_axis]) && is_step(tensor.stride[row_axis]) &&
         (tensor.extent[slice_axis] == 1 || is_step(tensor.stride[slice_axis]));
}

int span_of(const Axis& axis) { return static_cast<int>((axis.taps - 1) * axis.dilation + 1); }

bool is_supported(const Oriented& seen) {
  const Depthwise& problem = seen.problem;
  const auto is_plain = [](const Axis& axis) { return axis.stride == 1 && axis.spread == 1 && axis.pad >= 0; };
  return seen.request.gpu->architecture == 90 && problem.input.sizes.size() == 4 && seen.input.element_bytes() == 2 &&
         !problem.residual && !has_full_bias(problem) && seen.summands() * seen.geometry.multiplier == 1 &&
         is_plain(seen.height()) && is_plain(seen.width()) && seen.height().pad < span_of(seen.height()) &&
         span_of(seen.height()) < 2 * most_steps - 1 && suits_engine(seen.input) && suits_engine(seen.output);
}

class Planner {
 public:
  Planner(const Oriented& problem, Shortlist& shortlist)
      : problem_(problem),
        gpu_(*problem.request.gpu),
        weights_(gpu_),
        shortlist_(shortlist),
        height_(problem.height()),
        width_(problem.width()),
        p_{.geometry = problem.geometry,
           .channels = problem.output.extent[channel_axis],
           .row_dilation = Divisor::of(problem.rows.dilation),
           .column_dilation = Divisor::of(problem.band.pace.dilation),
           .has_bias = problem.problem.bias.has_value()} {}

  void offer_jobs() {
    const auto rows = static_cast<int>(height_.output);
    // Each count of pairs is a kernel of its own. A low job loads the table too often, unless it is the whole image.
    constexpr std::array counts{4, 7, 8, 10, 12, 14};
    const auto cost = [&](int pairs) { return ceil_div(rows, 2 * pairs) * (pairs + 1.5); };
    const double least = cost(std::ranges::min(counts, {}, cost));
    for (const int pairs : counts) {
      if (cost(pairs) > 1.15 * least) continue;
      const int strips = ceil_div(rows, 2 * pairs);
      place_steps(pairs);
      int previous = 0;
      for (const int most : {4, 2, 1}) {
        strips_ = even_part(strips, most);
        if (std::exchange(previous, strips_) == strips_) continue;
        offer_columns();
      }
    }
  }

 private:
  // Of a sweep that has or lacks each halo.
  [[nodiscard]] int products_with(bool above, bool below) const {
    const int first = above ? 0 : lead_ / 2, end = below ? steps_ + pairs_ : ceil_div(lead_, 2) + pairs_;
    int products = 0;
    for (int pair = 0; pair < pairs_; ++pair) products += std::min(end, pair + steps_) - std::max(first, pair);
    return products;
  }

  // Pairs of rows start with the window, or with the image if that takes fewer products.
  void place_steps(int pairs) {
    pairs_ = pairs;
    is_whole_ = std::max(height_.input, height_.output) <= 2 * pairs;
    const auto pad = static_cast<int>(height_.pad);
    const auto products_from = [&](int lead) {
      lead_ = lead;
      steps_ = (span_of(height_) + lead - pad) / 2 + 1;
      return products_with(!is_whole_, !is_whole_);
    };
    const int aligned = products_from(round_up(pad, 2));
    if (products_from(pad) > aligned) products_from(round_up(pad, 2));
    all_products_ = products_with(true, true);
    core_products_ = products_with(false, false);
  }

  void offer_columns() {
    const int across = ceil_div(static_cast<int>(width_.output), block_columns);
    const auto pad = static_cast<int>(width_.pad), inputs = static_cast<int>(width_.input);
    int previous = 0;
    for (const int most : {16, 8, 4}) {
      const int blocks = even_part(across, most);
      if (std::exchange(previous, blocks) == blocks) continue;
      for (const int first : {-round_up(pad, block_columns), -pad}) {
        const int start = std::max(first, -(across - 1) * block_columns - (-first) % block_columns);
        const int diagonals =
            ceil_div(std::min(span_of(width_) - pad + block_columns - 1, inputs) - start, block_columns);
        if (first % block_columns != 0 && diagonals >= p_.diagonals) continue;
        p_.first_column = start;
        p_.diagonals = std::max(diagonals, 1);
        offer_tiles(blocks, ceil_div(across, blocks));
        if (pad % block_columns == 0) break;
      }
    }
  }

  // The most inputs that a tile reads from the image, in units of which the first window starts `lead` before it.
  static int most_read(int tiles, int size, int halo, int lead, int inputs) {
    const auto read = [&](int tile) {
      return std::min(tile * size - lead + size + halo, inputs) - std::max(tile * size - lead, 0);
    };
    return std::max({read(0), read(std::min(lead / size, tiles - 1)), read(std::min(lead / size + 1, tiles - 1)), 1});
  }

  void offer_tiles(int blocks, int across) {
    const int rows = static_cast<int>(std::min<i64>(strips_ * 2 * pairs_, height_.output));
    const int down = ceil_div(static_cast<int>(height_.output), rows), batch = problem_.output.extent[slice_axis];
    const int absent = -p_.first_column / block_columns;
    const int input_blocks = ceil_div(static_cast<int>(width_.input) - p_.first_column, block_columns) - absent;
    p_.tiles_across = Divisor::of(across);
    p_.tiles_down = Divisor::of(down);
    p_.result_cells = {Divisor::of(blocks), Divisor::of(rows)};
    p_.input_cells = {Divisor::of(most_read(across, blocks, p_.diagonals - 1, absent, input_blocks)),
                      Divisor::of(most_read(down, rows, span_of(height_) - 1 + lead_ - static_cast<int>(height_.pad),
                                            lead_, static_cast<int>(height_.input)))};
    if (std::max({rows, p_.input_cells.rows.value, p_.input_cells.blocks.value * block_columns}) > TensorMap::most_box)
      return;
    int previous = 0;
    for (const int sets : {1, 2, 3, 4}) {
      const int images = even_part(batch, std::max(sets * job_pieces / (blocks * strips_), 1));
      if (std::exchange(previous, images) == images) continue;
      p_.images = Divisor::of(images);
      p_.pieces = images * blocks * strips_;
      p_.tiles = across * down * ceil_div(batch, images);
      for (Cells* cells : {&p_.input_cells, &p_.result_cells})
        cells->count = images * cells->rows.value * cells->blocks.value;
      count_products();
      for (channels_ = 8; channels_ <= std::clamp(p_.channels, 8, 16); channels_ *= 2) {
        for (resident_ = 1; resident_ <= 2; ++resident_) offer_rings();
      }
    }
  }

  // Of one channel of a tile, on average. A job skips the diagonals and halos that none of its pieces needs.
  void count_products() {
    const int images = p_.images.value, blocks = p_.result_cells.blocks.value;
    const int across = p_.tiles_across.value, down = p_.tiles_down.value, inputs = static_cast<int>(width_.input);
    const bool skips = steps_ >= least_skipping_steps;
    sweeps_ = products_ = 0;
    for (int first = 0; first < p_.pieces; first += job_pieces) {
      const int last = std::min(first + job_pieces, p_.pieces) - 1;
      const int top = first / images / blocks, bottom = last / images / blocks;
      const int left = top == bottom ? first / images % blocks : 0,
                right = top == bottom ? last / images % blocks : blocks - 1;
      const int before = std::max(-(p_.first_column + right * block_columns), 0) / block_columns;
      const int last_start = p_.first_column + ((across - 1) * blocks + left) * block_columns;
      const int after = std::clamp(p_.diagonals - ceil_div(inputs - last_start, block_columns), 0, p_.diagonals);
      const double sweeps = std::max(p_.diagonals - 1.0 * (before + after) / across, 1.0);
      const double at_edge = skips ? std::min((int{bottom == 0} + int{top == strips_ - 1}) * 1.0 / down, 1.0) : 0;
      sweeps_ += sweeps;
      products_ +=
          sweeps * (is_whole_ ? core_products_ : all_products_ - at_edge * (all_products_ - core_products_) / 2);
    }
  }

  void offer_rings() {
    warps_ = resident_warps / resident_;
    p_.groups = Divisor::of(ceil_div(p_.channels, channels_));
    const int places = resident_ * gpu_.multiprocessors;
    // The last wave of blocks should be nearly full.
    double least = 0;
    for (const int waves : {1, 2, 3}) {
      const int run = ceil_div(p_.tiles, std::max(waves * places / p_.groups.value, 1)),
                sharers = ceil_div(p_.tiles, run);
      const double time = ceil_div(sharers * p_.groups.value, places) * (run + 0.7);
      if (waves == 1 || time < least) least = time, p_.sharers = sharers, run_ = run;
    }
    const int reserved = gpu_.shared_bytes_per_multiprocessor - gpu_.shared_bytes_per_block;
    const auto bytes_of = [&](const Cells& cells) {
      return round_up(cells.count * block_bytes * channels_, slot_grain);
    };
    p_.spare = round_up(first_table + channels_ * table_columns(p_.diagonals) * table_pitch(steps_), block_bytes);
    const int start = round_up(p_.spare + 16 * 32 * warps_, slot_grain);
    const int input_bytes = bytes_of(p_.input_cells), result_bytes = bytes_of(p_.result_cells);
    int left = gpu_.shared_bytes_per_multiprocessor / resident_ - reserved - start - input_bytes - result_bytes;
    if (left < 0) return;
    int inputs = 1, results = 1;
    if (run_ > 1 && left >= input_bytes) ++inputs, left -= input_bytes;
    if (run_ > 1 && left >= result_bytes) ++results, left -= result_bytes;
    if (run_ > 2 && inputs == 2 && left >= input_bytes) ++inputs;
    p_.inputs = {start, input_bytes, Divisor::of(inputs), 0};
    p_.results = {start + inputs * input_bytes, result_bytes, Divisor::of(results), most_slots * Ring::barrier_bytes};
    shortlist_.offer(estimate_us(), [&] { return schedule(); });
  }

  // A block turns and multiplies in turn, while the copy engine works. All times are in cycles.
  [[nodiscard]] double estimate_us() const {
    const int jobs = channels_ * ceil_div(p_.pieces, job_pieces),
              steps = is_whole_ ? std::min(steps_, 2 * pairs_) : steps_;
    const double multiplying =
        channels_ * (weights_["banded_planes.product"] * products_ +
                     sweeps_ * (weights_["banded_planes.sweep"] + weights_["banded_planes.step"] * steps)) +
        round_up(jobs, warps_) * (weights_["banded_planes.job"] + weights_["banded_planes.pair"] * pairs_);
    const double cells = p_.input_cells.count + p_.result_cells.count;
    const double tiles = 1.0 * ceil_div(p_.sharers * p_.groups.value, gpu_.multiprocessors) * run_;
    const double memory =
        weights_["banded_planes.traffic"] * problem_.bytes / gpu_.bytes_per_us * gpu_.cycles_per_us / tiles;
    const double copying =
        slowest(memory, cells * block_columns *
                            (channels_ > 8 ? weights_["banded_planes.pixel"] : weights_["banded_planes.narrow_pixel"]));
    const bool waits = p_.inputs.slots.value == 1 && run_ > 1;
    const double pauses =
        weights_["banded_planes.matrix"] * cells * channels_ / 8 + weights_["banded_planes.tile"] +
        (waits ? weights_["banded_planes.round_trip"] + weights_["banded_planes.exposed"] * copying : 0);
    const bool shares = resident_ > 1 && p_.sharers * p_.groups.value > gpu_.multiprocessors;
    const double pace = slowest(multiplying + (shares ? weights_["banded_planes.shared"] : 1) * pauses, copying);
    const double start =
        weights_["banded_planes.start"] +
        weights_["banded_planes.table_word"] * resident_ * channels_ * table_columns(p_.diagonals) * steps_ +
        weights_["banded_planes.ends"] * resident_ * copying;
    const int waves = ceil_div(p_.sharers * p_.groups.value, resident_ * gpu_.multiprocessors);
    return launch_us + (waves * start + tiles * pace) / gpu_.cycles_per_us;
  }

  [[nodiscard]] TensorMap map_of(const TiledTensor& tensor, const Cells& cells, int pointer) const {
    TensorMap map{.pointer = pointer, .swizzle = channels_ > 8 ? 2 * channels_ : 0};
    const std::array box{channels_, cells.blocks.value * block_columns, cells.rows.value, p_.images.value};
    for (int place = 0; place < tile_axes; ++place) {
      const int axis = axis_in_place(channel_axis, place);
      map.size[place] = tensor.extent[axis];
      map.box[place] = box[place];
      map.stride_bytes[place] = 2 * tensor.stride[axis];
    }
    return map;
  }

  [[nodiscard]] Schedule schedule() const {
    const Depthwise& problem = problem_.problem;
    Parameters p = p_;
    p.input = map_of(problem_.input, p.input_cells, 0);
    p.output = map_of(problem_.output, p.result_cells, 2);
    Launch launch{.kernel = {.file = "ops/depthwise/banded/planes/filter.cu",
                             .entry = "banded_planes",
                             .constants = {{"Element", problem.weight.dtype},
                                           {"Result", problem.weight.dtype},
                                           {"CHANNELS", channels_},
                                           {"PAIRS", pairs_},
                                           {"STEPS", steps_},
                                           {"ROW_LEAD", lead_},
                                           {"WHOLE_HEIGHT", is_whole_},
                                           {"tensor_maps", 2}}},
                  .blocks = static_cast<u32>(p.sharers * p.groups.value),
                  .threads = 32 * warps_,
                  .shared_bytes = p.results.offset + p.results.slots.value * p.results.slot_bytes,
                  .parameters = chanwise::bytes_of(p),
                  .pointers = problem_.pointers};
    chanwise::add_epilogue(problem.epilogue, {}, launch.kernel);
    const Cells& cells = p.result_cells;
    return {.label =
                std::string("planes band=") + (problem_.orientation == Orientation::upright ? "width" : "height") +
                number_word("diagonals", p.diagonals) + number_word("job", 2 * pairs_) +
                " tile=" + join({p.images.value, channels_, cells.rows.value, cells.blocks.value * block_columns}) +
                " warps=" + join({resident_, warps_}) + " slots=" + join({p.inputs.slots.value, p.results.slots.value}),
            .launches = {std::move(launch)}};
  }

  const Oriented& problem_;
  const Gpu& gpu_;
  CostWeights weights_;
  Shortlist& shortlist_;
  const Axis& height_;
  const Axis& width_;
  Parameters p_;
  int pairs_ = 0;
  int steps_ = 0;
  int lead_ = 0;
  bool is_whole_ = false;
  int all_products_ = 0;  // of a sweep
  int core_products_ = 0;
  double sweeps_ = 0;
  double products_ = 0;
  int strips_ = 0;  // in a tile
  int channels_ = 0;
  int resident_ = 0;
  int warps_ = 0;
  int run_ = 0;
};

}  // namespace

void offer_schedules(const Oriented& problem, Shortlist& shortlist) {
  if (is_supported(problem)) Planner(problem, shortlist).offer_jobs();
}

}  // namespace chanwise::depthwise::planes
