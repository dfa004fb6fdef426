// A quantised convolution on the CPU. A task is a few pixels of a chunk of the filters. It gathers their inputs into
// scratch memory, with the padding, sums there, and finishes the sums while they are in the first-level cache.
// Neighbouring tasks of a dense layer share a chunk, so a thread packs that once. Those of a depthwise one share
// pixels.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/window.h"
#include "ops/dense_conv/quantized/problem.h"
#include "runtime/cpu/threads.h"

namespace chanwise::dense_conv::quantized {
namespace {

constexpr int word_bytes = 4;  // a sum, and what one lane multiplies at once
constexpr int panel_filters = 64;
constexpr int most_chunk_filters = 256;
constexpr i64 chunk_weight_bytes = 512 << 10;  // which stay in the second-level cache
constexpr int dense_pixels = 24;
constexpr int most_tile_side = 32;

struct LayerPlan {
  QuantizedConv problem;
  Geometry g;
  const Target& target;
  bool is_depthwise = false;
  Move pack_input = nullptr, pack_weight = nullptr;
  int packed_bytes = word_bytes;  // of an element
  void (*multiply)(const Product&) = nullptr;
  bool is_offset = false;  // whether 128 is added to each input
  bool reads_in_place = false;
  i64 words = 0;  // of a dense layer's depth
  i64 run = 0;    // the filters that a chunk may take from: a group's, or all of a depthwise layer
  int chunk = 0;
  int repeats = 1;    // the pixels that count as one, with so many times the channels
  int sides[2] = {};  // of a depthwise layer's tile

  [[nodiscard]] i64 chunks_in_run() const { return ceil_div(run, chunk); }
  [[nodiscard]] i64 chunks() const { return g.groups * g.outputs / run * chunks_in_run(); }
  [[nodiscard]] i64 tiles(int axis) const { return ceil_div(g.axes[axis].output, sides[axis]); }
  [[nodiscard]] i64 pixel_units() const {
    return is_depthwise ? g.images * tiles(0) * tiles(1) : ceil_div(g.pixels(), dense_pixels);
  }
};

i64 window_of(const Axis& axis, i64 outputs) { return (outputs - 1) * axis.stride + span_of(axis.taps, axis.dilation); }

// Negative where the padding holds a constant.
i64 source_on(const Axis& axis, i64 at) {
  at = source_of(axis.outside, at, axis.input);
  return at < axis.input ? at : -1;
}

i64 offset_at(const Strides& strides, i64 outer, i64 row, i64 column) {
  return outer * strides.outer + row * strides.spatial[0] + column * strides.spatial[1];
}

class LayerWorker {
 public:
  LayerWorker(const LayerPlan& plan, const Operands& operands)
      : plan_(plan),
        problem_(plan.problem),
        g_(plan.g),
        operands_(operands),
        element_bytes_(size_of(problem_.input.dtype)),
        pitch_(i64{plan.chunk} * word_bytes),
        output_(plan.target.rows.of(problem_.output.dtype)),
        affines_(reserve(Store::affines, 6 * pitch_)),
        sums_(reserve(Store::sums, most_pixels * pitch_)),
        addends_(reserve(Store::addends, most_pixels * pitch_)) {
    for (i64 i = 0; i < plan.words; ++i) {
      input_words_.push_back(i * word_bytes);
      weight_words_.push_back(i * panel_filters * word_bytes);
    }
    for (i64 i = 0; i < most_pixels; ++i) input_rows_[i] = i * plan.words * word_bytes, sum_rows_[i] = i * pitch_;
  }

  void take(i64 task) {
    const i64 inner = take_from(task, plan_.is_depthwise ? plan_.chunks() : plan_.pixel_units());
    if (const i64 chunk = plan_.is_depthwise ? inner : task; chunk != chunk_) enter(chunk);
    plan_.is_depthwise ? filter_tile(task) : multiply_pixels(inner);
  }

 private:
  static constexpr int most_pixels = std::max(dense_pixels, most_tile_side);
  enum class Store : std::uint8_t { affines, sums, addends, inputs, weights, starts, padding };

  static std::byte* reserve(Store store, i64 bytes) {
    thread_local std::array<cpu::Scratch, 7> scratch;
    return scratch[static_cast<int>(store)].reserve(bytes);
  }
  static std::byte* zeroed(Store store, i64 bytes) {
    return static_cast<std::byte*>(std::memset(reserve(store, bytes), 0, bytes));
  }
  [[nodiscard]] simd::Row row_of(Slot slot, int bytes, i64 offset, i64 stride) const {
    return {static_cast<std::byte*>(operands_[slot]) + offset * bytes, stride * bytes};
  }

  void enter(i64 chunk) {
    chunk_ = chunk;
    const i64 first = take_from(chunk, plan_.chunks_in_run()) * plan_.chunk;
    filter_ = chunk * plan_.run + first;
    filters_ = std::min<i64>(plan_.chunk, plan_.run - first);
    channel_ = plan_.is_depthwise ? filter_ : chunk * g_.inputs;
    const i64 channels = plan_.is_depthwise ? filters_ : g_.inputs;
    padding_ = zeroed(Store::padding, round_up(channels, block_channels) * plan_.packed_bytes);
    if (problem_.padding_values) {
      plan_.pack_input({padding_, plan_.packed_bytes},
                       row_of(padding_slot, element_bytes_, channel_ * g_.padding_stride, g_.padding_stride), channels);
    } else if (plan_.is_offset) {
      std::memset(padding_, 128, channels);
    }
    pack_affine(0, problem_.affine, affine_slot, g_.affine);
    pack_affine(1, problem_.rounded_affine, rounded_affine_slot, g_.rounded_affine);
    pack_affine(2, problem_.output_affine, output_affine_slot, g_.output_affine);
    plan_.is_depthwise ? pack_taps() : pack_panels();
  }

  // A float32 for each filter of the chunk.
  void pack_filters(Move move, std::byte* to, simd::Row from) const {
    const i64 period = filters_ / plan_.repeats;
    for (i64 i = 0; i < plan_.repeats; ++i) move({to + i * period * word_bytes, word_bytes}, from, period);
  }

  void pack_affine(i64 index, const std::optional<View>& view, Slot slot, const AffineStrides& strides) {
    for (int row = 0; row < 2; ++row) {
      std::byte* const to = affines_ + (2 * index + row) * pitch_;
      std::fill_n(reinterpret_cast<float*>(to), plan_.chunk, row == 0 ? 1.0F : 0.0F);
      if (!view) continue;
      const simd::Row from = row_of(slot, word_bytes, row * strides.shift + filter_ * strides.filter, strides.filter);
      pack_filters(plan_.target.rows.of(DType::float32).load, to, from);
    }
  }

  // Each panel is its depth's words, of all its filters side by side.
  void pack_panels() {
    const i64 words = plan_.words, taps = g_.axes[1].taps;
    weights_ = reserve(Store::weights, round_up(filters_, panel_filters) * words * word_bytes);
    starts_ = zeroed(Store::starts, pitch_);
    inputs_ = zeroed(Store::inputs, dense_pixels * words * word_bytes);  // past the depth, it stays so
    for (i64 first = 0; first < filters_; first += block_channels) {
      for (i64 i = 0; i < std::min<i64>(block_channels, filters_ - first); ++i) {
        std::byte* const row = inputs_ + i * words * word_bytes;
        for (i64 tap = 0; tap < g_.taps(); ++tap) {
          const i64 offset = offset_at(g_.weight, filter_ + first + i, tap / taps, tap % taps);
          plan_.pack_weight({row + tap * g_.inputs * plan_.packed_bytes, plan_.packed_bytes},
                            row_of(weight_slot, element_bytes_, offset, g_.weight.channel), g_.inputs);
        }
        if (!plan_.is_offset) continue;
        const auto* const bytes = reinterpret_cast<const i8*>(row);
        reinterpret_cast<int*>(starts_)[first + i] = -128 * std::reduce(bytes, bytes + g_.depth(), 0, add_bytes);
      }
      std::byte* const to = panel_at(first) + first % panel_filters * word_bytes;
      for (i64 word = 0; word < words; ++word) {
        for (i64 i = 0; i < block_channels; ++i) {
          std::memcpy(to + (word * panel_filters + i) * word_bytes, inputs_ + (i * words + word) * word_bytes,
                      word_bytes);
        }
      }
    }
  }
  static constexpr auto add_bytes = [](int a, int b) { return a + b; };

  [[nodiscard]] std::byte* panel_at(i64 filter) const {
    return weights_ + filter / panel_filters * panel_filters * plan_.words * word_bytes;
  }

  void pack_taps() {
    const auto& [down, across] = g_.axes;
    const i64 ring_bytes = window_of(down, 1) * window_of(across, plan_.sides[1]) * pitch_;
    weights_ = zeroed(Store::weights, g_.taps() * pitch_);
    inputs_ = filters_ % block_channels == 0 ? reserve(Store::inputs, ring_bytes) : zeroed(Store::inputs, ring_bytes);
    input_words_.resize(g_.taps());
    for (i64 tap = 0; tap < g_.taps(); ++tap) {
      const i64 offset = offset_at(g_.weight, filter_, tap / across.taps, tap % across.taps);
      pack_filters(plan_.pack_weight, weights_ + tap * pitch_,
                   row_of(weight_slot, element_bytes_, offset, g_.weight.outer));
    }
  }

  [[nodiscard]] simd::Row input_at(i64 image, i64 row, i64 column) const {
    const i64 offset = offset_at(g_.input, image, row, column) + channel_ * g_.input.channel;
    return row_of(input_slot, element_bytes_, offset, g_.input.channel);
  }

  // So many channels of one pixel, whose coordinates may lie in the padding.
  void gather(std::byte* to, i64 image, i64 row, i64 column, i64 count) const {
    row = source_on(g_.axes[0], row), column = source_on(g_.axes[1], column);
    if (row < 0 || column < 0) {
      std::memcpy(to, padding_, count * plan_.packed_bytes);
    } else {
      plan_.pack_input({to, plan_.packed_bytes}, input_at(image, row, column), count);
    }
  }

  // The windows of so many pixels of an output row, from this row of the product on.
  void gather_windows(i64 first, i64 count, i64 image, i64 row, i64 column) {
    const auto& [down, across] = g_.axes;
    const i64 top = row * down.stride - down.pad, step = across.stride * g_.input.spatial[1] * element_bytes_;
    const i64 tap_bytes = g_.inputs * plan_.packed_bytes, row_bytes = plan_.words * word_bytes;
    const bool is_gapless = across.dilation * g_.input.spatial[1] == g_.inputs * g_.input.channel;
    const i64 together = is_gapless ? across.taps : 1, last_tap = (across.taps - 1) * across.dilation;
    for (i64 i = 0; i < down.taps; ++i) {
      const i64 own = top + i * down.dilation;
      const bool is_inside = own >= 0 && own < down.input;
      std::byte* to = inputs_ + first * row_bytes + i * across.taps * tap_bytes;
      i64 left = column * across.stride - across.pad;
      simd::Row from = input_at(image, is_inside ? own : 0, 0);
      if (plan_.reads_in_place) {
        const i64 start = from.data - static_cast<std::byte*>(operands_[input_slot]) + column * step;
        for (i64 pixel = 0; pixel < count; ++pixel) input_rows_[first + pixel] = start + pixel * step;
      } else if (is_inside && is_one_tap_inside(across) && tap_bytes == row_bytes && step == g_.inputs * from.step) {
        plan_.pack_input({to, plan_.packed_bytes}, {from.data + column * step, from.step}, count * g_.inputs);
      } else {
        const i64 column_bytes = g_.input.spatial[1] * element_bytes_;
        for (i64 pixel = 0; pixel < count; ++pixel, left += across.stride, to += row_bytes) {
          const bool is_plain = is_inside && left >= 0 && left + last_tap < across.input;
          for (i64 j = 0; is_plain && j < across.taps; j += together) {
            plan_.pack_input({to + j * tap_bytes, plan_.packed_bytes},
                             {from.data + (left + j * across.dilation) * column_bytes, from.step},
                             together * g_.inputs);
          }
          for (i64 j = 0; !is_plain && j < across.taps; ++j) {
            gather(to + j * tap_bytes, image, own, left + j * across.dilation, g_.inputs);
          }
        }
      }
    }
  }

  void multiply_pixels(i64 unit) {
    const auto& [down, across] = g_.axes;
    const i64 count = std::min<i64>(dense_pixels, g_.pixels() - unit * dense_pixels);
    i64 image = unit * dense_pixels;
    i64 column = take_from(image, across.output), row = take_from(image, down.output);
    for (i64 first = 0, length = 0; first < count; first += length, column = 0) {
      length = std::min(count - first, across.output - column);
      gather_windows(first, length, image, row, column);
      aim(first, length, image, row, column);
      if (++row == down.output) row = 0, ++image;
    }
    for (i64 first = 0; first < filters_; first += panel_filters) {
      plan_.multiply({.a = plan_.reads_in_place ? static_cast<std::byte*>(operands_[input_slot]) : inputs_,
                      .b = panel_at(first),
                      .results = sums_ + first * word_bytes,
                      .a_rows = input_rows_.data(),
                      .result_rows = sum_rows_.data(),
                      .rows = count,
                      .a_depths = input_words_.data(),
                      .b_depths = weight_words_.data(),
                      .depth = plan_.words,
                      .columns = std::min<i64>(panel_filters, round_up(filters_ - first, block_channels)),
                      .starts = starts_ + first * word_bytes});
    }
    finish(count);
  }

  void gather_row(std::byte* to, i64 image, i64 row, i64 left, i64 width) const {
    const i64 source = source_on(g_.axes[0], row), column_bytes = g_.input.spatial[1] * element_bytes_;
    const i64 begin = std::clamp<i64>(-left, 0, width);
    const i64 end = source < 0 ? begin : std::clamp<i64>(g_.axes[1].input - left, begin, width);
    for (i64 j = 0; j < begin; ++j) gather(to + j * pitch_, image, row, left + j, filters_);
    if (begin < end) {
      const simd::Row from = input_at(image, source, left + begin);
      const i64 together = pitch_ == filters_ * word_bytes && column_bytes == filters_ * from.step ? end - begin : 1;
      for (i64 j = begin; j < end; j += together) {
        plan_.pack_input({to + j * pitch_, word_bytes}, {from.data + (j - begin) * column_bytes, from.step},
                         together * filters_);
      }
    }
    for (i64 j = end; j < width; ++j) gather(to + j * pitch_, image, row, left + j, filters_);
  }

  // The input rows that one output row needs lie in a ring.
  void filter_tile(i64 image) {
    const auto& [down, across] = g_.axes;
    const i64 left = take_from(image, plan_.tiles(1)) * plan_.sides[1];
    const i64 top = take_from(image, plan_.tiles(0)) * plan_.sides[0];
    const i64 count = std::min<i64>(plan_.sides[1], across.output - left);
    const i64 width = window_of(across, count), span = window_of(down, 1);
    const auto in_ring = [&](i64 row) { return row % span * width * pitch_; };
    for (i64 row = 0, gathered = 0; row < std::min<i64>(plan_.sides[0], down.output - top); ++row) {
      for (; gathered < row * down.stride + span; ++gathered) {
        gather_row(inputs_ + in_ring(gathered), image, top * down.stride - down.pad + gathered,
                   left * across.stride - across.pad, width);
      }
      for (i64 i = 0; i < down.taps; ++i) {
        const i64 start = in_ring(row * down.stride + i * down.dilation);
        for (i64 j = 0; j < across.taps; ++j) input_words_[i * across.taps + j] = start + j * across.dilation * pitch_;
      }
      plan_.target.layers.filter({.inputs = inputs_,
                                  .weights = weights_,
                                  .sums = sums_,
                                  .tap_offsets = input_words_.data(),
                                  .taps = g_.taps(),
                                  .pixels = count,
                                  .input_step = across.stride * pitch_,
                                  .channels = filters_,
                                  .pitch = pitch_,
                                  .gives_integers = problem_.output.dtype == DType::int32});
      aim(0, count, image, top + row, left);
      finish(count);
    }
  }

  // Notes where so many rows of the sums go, which are neighbours in the output, and fetches their residual.
  void aim(i64 first, i64 count, i64 image, i64 row, i64 column) {
    const auto pixels_of = [&](Slot slot, int bytes, const Strides& strides) {
      return row_of(slot, bytes, offset_at(strides, image, row, column) + filter_ * strides.channel,
                    strides.spatial[1]);
    };
    const simd::Row outputs = pixels_of(output_slot, output_bytes_, g_.output);
    for (i64 i = 0; i < count; ++i) destinations_[first + i] = outputs.data + i * outputs.step;
    if (!problem_.residual) return;
    const int bytes = size_of(problem_.residual->dtype);
    const simd::Row addends = pixels_of(residual_slot, bytes, g_.residual);
    for (i64 i = 0; i < count; ++i) {
      load_residual_({addends_ + (first + i) * pitch_, word_bytes},
                     {addends.data + i * addends.step, g_.residual.channel * bytes}, filters_);
    }
  }

  void finish(i64 count) {
    const DType dtype = problem_.output.dtype;
    const bool is_direct = (dtype == DType::int8 || dtype == DType::float32) && g_.output.channel == 1;
    if (dtype != DType::int32) {
      plan_.target.layers.finish({.sums = sums_,
                                  .addends = problem_.residual ? addends_ : nullptr,
                                  .affines = affines_,
                                  .destinations = is_direct ? destinations_.data() : nullptr,
                                  .pixels = count,
                                  .channels = filters_,
                                  .pitch = pitch_,
                                  .activation = static_cast<int>(problem_.activation),
                                  .has_integers = problem_.input.dtype == DType::int8 && !plan_.is_depthwise,
                                  .rounds = problem_.rounded_affine.has_value(),
                                  .gives_int8 = dtype == DType::int8});
    }
    for (i64 pixel = 0; !is_direct && pixel < count; ++pixel) {
      output_.store({sums_ + pixel * pitch_, output_.sum_bytes},
                    {destinations_[pixel], g_.output.channel * output_bytes_}, filters_);
    }
  }

  const LayerPlan& plan_;
  const QuantizedConv& problem_;
  const Geometry& g_;
  const Operands& operands_;
  int element_bytes_, output_bytes_ = size_of(problem_.output.dtype);
  i64 pitch_;  // in bytes, of all that has a word for each filter of the chunk
  simd::RowKernels output_;
  Move load_residual_ = problem_.residual ? plan_.target.rows.of(problem_.residual->dtype).load : nullptr;
  std::byte *affines_, *sums_, *addends_;
  std::byte *inputs_ = nullptr, *weights_ = nullptr, *starts_ = nullptr, *padding_ = nullptr;
  i64 chunk_ = -1, filter_ = 0, filters_ = 0, channel_ = 0;
  std::vector<i64> input_words_, weight_words_;  // the offset of each place in the depth
  std::array<i64, most_pixels> input_rows_{}, sum_rows_{};
  std::array<std::byte*, most_pixels> destinations_{};
};

// Whether a tile's window is dense enough for all of it to be gathered.
bool is_compact(const Axis& axis) { return axis.stride <= 4 && span_of(axis.taps, axis.dilation) <= 128; }

// With a single tap and a few channels, as in quantising an image, neighbouring pixels fill the lanes.
void join_pixels(LayerPlan& plan) {
  Geometry& g = plan.g;
  const i64 repeats = block_channels / std::gcd(g.groups, block_channels);
  const auto is_gapless = [&](const Strides& strides) {
    return strides.channel == 1 && strides.spatial[1] == g.groups;
  };
  Axis& across = g.axes[1];
  if (g.groups * repeats > panel_filters || across.input % repeats != 0 || across.stride != 1 ||
      plan.problem.residual || plan.problem.padding_values || !std::ranges::all_of(g.axes, is_one_tap_inside) ||
      !is_gapless(g.input) || !is_gapless(g.output)) {
    return;
  }
  plan.repeats = static_cast<int>(repeats);
  across.input = across.output /= repeats;
  g.input.spatial[1] = g.output.spatial[1] = g.groups *= repeats;
}

LayerPlan layer_plan(const Target& target, const QuantizedConv& problem) {
  LayerPlan plan{.problem = problem, .g = geometry_of(problem), .target = target};
  const Geometry& g = plan.g;
  const LayerKernels& kernels = target.layers;
  plan.is_depthwise = g.is_depthwise() && g.taps() <= most_float_terms && std::ranges::all_of(g.axes, is_compact);
  if (problem.input.dtype != DType::int8) {
    plan.pack_input = plan.pack_weight = target.rows.of(problem.input.dtype).load;
    plan.multiply = target.kernels[static_cast<int>(DType::float32)].multiply;
  } else if (plan.is_depthwise) {
    plan.pack_input = plan.pack_weight = kernels.to_floats;
  } else if (kernels.multiply_bytes != nullptr && simd::has_byte_products()) {
    plan.pack_input = kernels.to_offset_bytes, plan.pack_weight = kernels.to_bytes;
    plan.multiply = kernels.multiply_bytes, plan.packed_bytes = 1, plan.is_offset = true;
  } else {
    plan.pack_input = plan.pack_weight = kernels.to_shorts;
    plan.multiply = kernels.multiply_shorts, plan.packed_bytes = 2;
  }
  if (plan.is_depthwise) join_pixels(plan);
  plan.run = plan.is_depthwise ? g.groups : g.outputs;
  i64 most = panel_filters;
  if (plan.is_depthwise) {
    for (const int axis : {0, 1}) {
      plan.sides[axis] = even_part(g.axes[axis].output, static_cast<int>(most_tile_side / g.axes[axis].stride));
    }
  } else {
    plan.words = ceil_div(g.depth() * plan.packed_bytes, word_bytes);
    plan.reads_in_place =
        problem.input.dtype == DType::float32 && g.input.channel == 1 && std::ranges::all_of(g.axes, is_one_tap_inside);
    const i64 panels = chunk_weight_bytes / (plan.words * word_bytes * panel_filters);
    most = std::clamp<i64>(panels * panel_filters, panel_filters, most_chunk_filters);
  }
  const int part = even_part(plan.run, static_cast<int>(most));
  plan.chunk = round_up(part, part == plan.run || plan.is_depthwise ? block_channels : panel_filters);
  return plan;
}

}  // namespace

Verdict plan_vector(const Target& target, const QuantizedConv& problem) {
  if (!is_supported(target.rows.set)) return lacks_instructions;
  // The widest vectors are listed first, and so win the tie.
  constexpr double terms_per_us = 30'000;
  const double terms = work_of(problem).multiply_adds,
               results = static_cast<double>(element_count(problem.output.sizes));
  Schedule schedule{.on_host = [](const Operands& /*operands*/) {}, .estimate_us = terms / terms_per_us, .fast = true};
  if (results == 0) return std::vector{schedule};
  const LayerPlan plan = layer_plan(target, problem);
  if (plan.words > most_scratch_bytes / word_bytes / (panel_filters + dense_pixels)) return needs_much_scratch;
  const double cycles = results + terms * plan.packed_bytes / 64;
  schedule.on_host = [plan, cycles](const Operands& operands) {
    cpu::share_out(plan.chunks() * plan.pixel_units(), cycles, [&](cpu::Tasks& share) {
      LayerWorker worker(plan, operands);
      while (const auto task = share.next()) worker.take(*task);
    });
  };
  return std::vector{schedule};
}

}  // namespace chanwise::dense_conv::quantized
