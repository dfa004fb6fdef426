// Both images' gradients: gradient[row, c] = sum over terms of weight(row, term) * features[term, c].
//
// For the first image, rows are pixels that follow each other in the `Order`, and terms are the positions of their
// patches. For the pyramid, rows are a tile of positions, and terms are the pixels that look near it, which are a run
// of the sorted keys in each strip. So the scatter becomes a gather, in a fixed order.
//
// Tiles:  block = ROWS rows, with the weights of BATCH terms in shared memory; warp = 32 channels.
// Limits: an image has fewer than 2^32 weights at a level.
#include "ops/lookup/tiled/products.cuh"

namespace chanwise::lookup::tiled {

constexpr int step_terms = 16;  // of which lane `place` of a quad has place, place + 4, ...
constexpr int width = tile_width(STEREO, ROWS);

constexpr BackwardMemory memory() { return BackwardMemory::of(ROWS, BATCH, sizeof(Sum)); }

/// A row or a term. The sum of a pixel's and a position's says which corner of whose window joins them.
struct alignas(16) Party {
  int i = far_off * 2;
  int j = 0;
  u32 weight = 0;  // The sum, which wraps, is that corner's place among the level's weights.
  int pixel = 0;

  __device__ static Party of(Point corner, int pixel) {
    const u32 columns = reach().columns(), corners = reach().corners();
    return {corner.x, corner.y, pixel * corners + corner.y * columns + corner.x, pixel};
  }
  __device__ static Party of_position(Point point) { return of(point, 0); }
  __device__ static Party of_pixel(int pixel, Box window) { return of({-window.left, -window.top}, pixel); }
};

struct Pointers {
  const Element* first;
  const Element* pyramid;
  const Coordinate* coords;
  Element* first_gradient;
  Element* pyramid_gradient;
  const u64* keys;
  const Sum* weights;
  Sum* partials;
};

/// What a block computes.
struct Task {
  bool is_first = false;
  int level = 0;
  int part = 0;
  int tile = 0;
  int channel = 0;  // the warp's first
  u32 image = 0;

  __device__ static Task of(const Backward& backward) {
    const Geometry& geometry = backward.geometry;
    Task task;
    u32 rest = opaque(block_index());  // so that a second attempt keeps nothing of the first in registers
    task.is_first = rest < backward.first_blocks;
    while (!task.is_first && rest < backward.levels[task.level].first_block) ++task.level;
    const LevelTiles& own = backward.levels[task.level];
    if (!task.is_first) rest -= own.first_block;
    task.channel = warp_columns * (WARPS * static_cast<int>(take_from(rest, backward.slabs)) + warp_index());
    task.part = static_cast<int>(take_from(rest, task.is_first ? 1 : own.parts));
    task.tile = static_cast<int>(take_from(rest, task.is_first ? ceil_div(geometry.extents.pixels, ROWS) : own.tiles));
    task.image = rest;
    return task;
  }

  /// For the pyramid's gradient. It may reach beyond its level.
  [[nodiscard]] __device__ Box box(const Backward& backward) const {
    const int across = backward.levels[level].across, left = tile % across * width,
              top = tile / across * (ROWS / width);
    return {left, top, left + width, top + ROWS / width};
  }
};

__device__ inline u64 key_at(const Geometry& geometry, const Pointers& at, const Task& task, int place) {
  return load_global(at.keys + i64{task.image} * geometry.extents.pixels + place);
}

__device__ inline Box window_of(const Geometry& geometry, const Pointers& at, const Task& task, int pixel, int level) {
  return reach().window(aim_of(at.coords, geometry.coords, task.image, geometry.extents.pixel(pixel)).centre(), level);
}

/// Lists the pixels of a tile as the rows, and returns their patch.
__device__ inline Box list_pixels(const Geometry& geometry, const Pointers& at, const Task& task, int level) {
  Box patch = Box::none();
#pragma unroll
  for (int row = lane_index(); row < ROWS; row += 32) {
    Party party;
    if (const int place = task.tile * ROWS + row; place < geometry.extents.pixels) {
      const int pixel = Order::pixel_of(key_at(geometry, at, task, place));
      const Box window = window_of(geometry, at, task, pixel, level);
      party = Party::of_pixel(pixel, window);
      patch = patch.joined(window.within(geometry.levels.at[level].box()));
    }
    if (warp_index() == 0) store_shared(memory().rows + 16 * row, party);
  }
  return joined_over_warp(patch);
}

/// Lists the positions of a tile as the rows, and where its pixels start and end in each strip. Returns their number.
__device__ inline int list_positions(const Backward& backward, const Pointers& at, const Task& task) {
  const Box tile = task.box(backward), seen = tile.within(backward.geometry.levels.at[task.level].box());
  if (thread_index() < ROWS) {
    const Point point = tile.at(thread_index());
    store_shared(memory().rows + 16 * thread_index(),
                 seen.holds(point.x, point.y) ? Party::of_position(point) : Party{});
  }
  const Order& order = backward.order;
  const Box centres = reach().centres(seen, task.level);
  const int top = order.strip_of(centres.top), strips = order.strip_of(centres.bottom - 1) + 1 - top;
  const int share = ceil_div(strips, backward.levels[task.level].parts);
  const int own = lesser(share, strips - task.part * share);
  if (thread_index() < 2 * own) {
    const int strip = top + task.part * share + thread_index() / 2;
    const u32 left = order.cell_of(strip, centres.left), right = order.cell_of(strip, centres.right - 1);
    const u64 bound = u64{thread_index() % 2 == 0 ? lesser(left, right) : greater(left, right) + 1} << 32;
    int smaller = 0;
    for (int length = backward.geometry.extents.pixels; length > 0; length /= 2) {
      const int step = (length + 1) / 2;
      if (key_at(backward.geometry, at, task, smaller + step - 1) < bound) smaller += step;
    }
    store_shared(memory().bounds + 4 * thread_index(), smaller);
  }
  sync_block();
  int count = 0;
  for (int strip = 0; strip < own; ++strip) {
    count += load_shared<int>(memory().bounds + 8 * strip + 4) - load_shared<int>(memory().bounds + 8 * strip);
  }
  return count;
}

/// Lists one term for each of the first BATCH threads. One past the end has no weight, and reads the first features.
__device__ inline void list_terms(const Geometry& geometry, const Pointers& at, const Task& task, int level, Box patch,
                                  int first, int count) {
  if (thread_index() >= BATCH) return;
  int term = first + thread_index();
  Party party;
  i64 offset = 0;
  if (term < count && task.is_first) {
    const Point point = patch.at(term);
    party = Party::of_position(point);
    offset = geometry.levels.at[level].position(point) * geometry.pyramid.column;
  } else if (term < count) {
    for (int bounds = memory().bounds;; bounds += 8) {
      term += load_shared<int>(bounds);
      const int end = load_shared<int>(bounds + 4);
      if (term < end) break;
      term -= end;
    }
    const int pixel = Order::pixel_of(key_at(geometry, at, task, term));
    party = Party::of_pixel(pixel, window_of(geometry, at, task, pixel, level));
    offset = geometry.first.of(0, geometry.extents.pixel(pixel));
  }
  store_shared(memory().terms + 16 * thread_index(), party);
  store_shared(memory().term_offsets + 8 * thread_index(), offset);
}

/// Fills the left factor. Returns whether this thread found any weight.
template <bool TensorCores>
__device__ inline bool gather_weights(const Sum* weights, int steps) {
  bool found = false;
  for (int step = warp_index(); step < steps; step += WARPS) {
    Party terms[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[i] = load_shared<Party>(memory().terms + 16 * (step * step_terms + 4 * i + place_in_quad()));
    }
    Terms rows[own_rows];
#pragma unroll
    for (int row = 0; row < own_rows; ++row) {
      const auto own = load_shared<Party>(memory().rows + 16 * (quad_index() + 8 * row));
#pragma unroll
      for (int term = 0; term < 4; ++term) {
        const u32 i = own.i + terms[term].i, j = own.j + terms[term].j;
        const bool meet = i < u32{reach().columns()} && j < u32{reach().rows()};
        rows[row].words[term] = meet ? load_global(weights + (own.weight + terms[term].weight)) : absent;
        found |= meet;
      }
    }
#pragma unroll
    for (int band = 0; band < bands; ++band) store_left<TensorCores>(step, band, rows[2 * band], rows[2 * band + 1]);
  }
  return found;
}

template <bool TensorCores>
__device__ inline void multiply(Sums& sums, const Element* features, i64 stride, int channel, int channels, int steps) {
  const auto load = [&](int term, int column) {
    const auto offset = load_shared<i64>(memory().term_offsets + 8 * term);
    return load_channels<4, WHOLE>(features + offset, stride, channel + column, channels);
  };
  if constexpr (TensorCores) {
    Vector<Element, 4> loaded[4];
    const auto load_step = [&](int step) {
#pragma unroll
      for (int i = 0; i < 4; ++i) loaded[i] = load(step * step_terms + 4 * i + place_in_quad(), 4 * quad_index());
    };
    load_step(0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      Words right[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        right[j] =
            words_of(Terms{{loaded[0].widened(j), loaded[1].widened(j), loaded[2].widened(j), loaded[3].widened(j)}});
      }
      load_step(lesser(step + 1, steps - 1));
      multiply_words<is_same<Element, BFloat16> ? Parts::left_split : Parts::both_split, BFloat16>(sums, step, right);
    }
  } else {
#pragma unroll 1
    for (int quarter = 0; quarter < 4 * steps; ++quarter) {
      Terms right[own_columns];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto four =
            load(quarter / 4 * step_terms + i / 2 * 4 + quarter % 4, own_columns * place_in_quad() + i % 2 * 4);
#pragma unroll
        for (int j = 0; j < 4; ++j) right[i % 2 * 4 + j].words[i / 2] = four.widened(j);
      }
      multiply_terms<true>(sums, quarter / 4, quarter % 4, right);
    }
  }
}

template <bool TensorCores>
__device__ inline Sums sum_terms(const Backward& backward, const Pointers& at, const Task& task) {
  const Geometry& geometry = backward.geometry;
  Sums sums;
  for (int level = task.level; level < (task.is_first ? geometry.levels.count : task.level + 1); ++level) {
    const Box patch = task.is_first ? list_pixels(geometry, at, task, level) : Box{};
    const int count = task.is_first ? patch.area() : list_positions(backward, at, task);
    for (int first = 0; first < count; first += BATCH) {
      const int steps = ceil_div(lesser(count - first, BATCH), step_terms);
      list_terms(geometry, at, task, level, patch, first, count);
      sync_block();
      const Sum* const weights =
          at.weights + (i64{task.image} * geometry.levels.count + level) * geometry.extents.pixels * reach().corners();
      bool found = gather_weights<TensorCores>(opaque(weights), steps);
      if constexpr (TensorCores) {
        found = sync_block_any(found);  // Few pixels in a large image leave most of their patch unseen.
      } else {
        sync_block();
      }
      if ((found || !TensorCores) && task.channel < geometry.extents.channels) {
        const Strides& strides = task.is_first ? geometry.pyramid : geometry.first;
        const Element* const features = (task.is_first ? at.pyramid : at.first) + task.image * strides.image;
        multiply<TensorCores>(sums, features, strides.channel, task.channel, geometry.extents.channels, steps);
      }
      sync_block();
    }
  }
  return sums;
}

__device__ inline bool is_finite(Sums& sums) {
  Sum zero = 0;
#pragma unroll
  for (int i = 0; i < own_rows * own_columns; ++i) zero += 0 * sums.at(i / own_columns, i % own_columns);
  return zero == 0;
}

/// Writes a lane's channels of one row.
template <bool Whole, class T>
__device__ inline void store_channels(T* row, i64 stride, int channel, int channels, const Sum (&values)[own_columns]) {
  constexpr int count = Whole ? 16 / sizeof(T) : 1;
#pragma unroll
  for (int i = 0; i < own_columns; i += count) {
    if (channel + i < channels) Vector<T, count>::rounded(values + i).store(row + (channel + i) * (Whole ? 1 : stride));
  }
}

__device__ inline void store_rows(const Backward& backward, const Pointers& at, const Task& task, Sums& sums) {
  const Geometry& geometry = backward.geometry;
  const Extents& extents = geometry.extents;
  const bool is_partial = !task.is_first && task.level >= backward.summed_level;
  const Sum scale = is_partial ? 1 : static_cast<Sum>(geometry.scale);
  const Level& level = geometry.levels.at[task.level];
  const Strides& strides = task.is_first ? geometry.first_gradient : geometry.pyramid_gradient;
  const int channel = task.channel + own_columns * place_in_quad();
#pragma unroll
  for (int row = 0; row < own_rows; ++row) {
    const auto own = load_shared<Party>(memory().rows + 16 * (quad_index() + 8 * row));
    if (own.i == Party{}.i) continue;
    Sum values[own_columns];
#pragma unroll
    for (int column = 0; column < own_columns; ++column) values[column] = scale * sums.at(row, column);
    if (is_partial) {
      const LevelTiles& tiles = backward.levels[task.level];
      const i64 line = tiles.first_partial + i64{own.j * level.width + own.i} * tiles.parts + task.part;
      store_channels<true>(at.partials + (task.image * backward.partials + line) * backward.partial_pitch, 1, channel,
                           extents.channels, values);
    } else {
      const Point point = task.is_first ? extents.pixel(own.pixel) : Point{level.position({own.i, own.j}), 0};
      store_channels<WHOLE>((task.is_first ? at.first_gradient : at.pyramid_gradient) + strides.of(task.image, point),
                            strides.channel, channel, extents.channels, values);
    }
  }
}

/// The tensor cores multiply absent weights too, which would spread a NaN or Inf beyond its windows. So they give up
/// on a block whose sums are not finite.
template <bool TensorCores>
__device__ inline bool compute_block(const Backward& backward, const Pointers& at) {
  const Task task = Task::of(backward);
  Sums sums = sum_terms<TensorCores>(backward, at, task);
  if constexpr (TensorCores) {
    if (sync_block_any(!is_finite(sums))) return false;
  } else {
    sync_block();
  }
  store_rows(backward, at, task, sums);
  return true;
}

extern "C" __global__ __launch_bounds__(threads, RESIDENT) void gather_gradients(
    const __grid_constant__ Backward backward, const Element* first, const Element* pyramid, const Coordinate* coords,
    Element* first_gradient, Element* pyramid_gradient, const u64* keys, const Sum* weights, Sum* partials) {
  const Pointers at{first, pyramid, coords, first_gradient, pyramid_gradient, keys, weights, partials};
  if (!compute_block<TENSOR_CORES>(backward, at)) compute_block<false>(backward, at);
}

}  // namespace chanwise::lookup::tiled
