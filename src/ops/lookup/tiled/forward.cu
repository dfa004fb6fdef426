// The lookup or, with SLOPES, the gradient of the coordinates, which needs the same products.
// Tiles:  block = ROWS pixels that follow each other in the `Order`, with STEPS steps of their channels in shared
//         memory; warp = 32 positions of the patch that covers the pixels' windows at a level. Products that fall in
//         their pixel's window wait in shared memory for the interpolation, and the others are dropped.
// Limits: the windows of ROWS pixels must fit in shared memory.
#include "ops/lookup/tiled/products.cuh"

namespace chanwise::lookup::tiled {

constexpr int lane_depth = TENSOR_CORES && sizeof(Element) == 2 ? 8 : 4;  // a lane's channels in a step
constexpr int step_depth = 4 * lane_depth;
constexpr int slab_depth = STEPS * step_depth;
constexpr int ahead = 2;  // steps whose loads are in flight
constexpr int pitch = pitch_of(reach().corners());

constexpr ForwardMemory memory() { return ForwardMemory::of(reach(), ROWS, STEPS * 4 * sizeof(Terms), sizeof(Sum)); }

// A *member* is a pixel of the tile. One that the last tile lacks has a negative x, and looks far off.
__device__ inline Point pixel_of(int member) { return load_shared<Point>(memory().pixels + 8 * member); }
__device__ inline Box window_of(int member, int level) {
  return reach().window(load_shared<Point>(memory().centres + 8 * member), level);
}
__device__ inline int product_offset(int member, int i, int j) {
  return memory().products + (member * pitch + j * reach().columns() + i) * int{sizeof(Sum)};
}

/// Puts the members back in the first image's order, so that lanes write neighbouring results.
__device__ inline void find_members(const Geometry& geometry, const Coordinate* coords, const u64* keys, i64 image,
                                    int first) {
  const int own = thread_index(), pixels = geometry.extents.pixels;
  const int index =
      own < ROWS && first + own < pixels ? Order::pixel_of(load_global(keys + first + own)) : pixels + own;
  const Point pixel = index < pixels ? geometry.extents.pixel(index) : Point{-1, 0};
  const Aim<Wide> aim = index < pixels ? aim_of(coords, geometry.coords, image, pixel) : Aim<Wide>{far_off, far_off};
  if (own < ROWS) store_shared(memory().products + 4 * own, index);
  sync_block();
  if (own < ROWS) {
    int member = 0;
#pragma unroll 16
    for (int other = 0; other < ROWS; ++other) member += int{load_shared<int>(memory().products + 4 * other) < index};
    store_shared(memory().aims + 16 * member, aim);
    store_shared(memory().centres + 8 * member, aim.centre());
    store_shared(memory().pixels + 8 * member, pixel);
  }
  sync_block();
}

__device__ inline void load_slab(const Geometry& geometry, const Element* first, int first_channel) {
  static_assert(WARPS % bands == 0);
  const int band = warp_index() % bands;
  const Point pixels[2] = {pixel_of(16 * band + quad_index()), pixel_of(16 * band + quad_index() + 8)};
  constexpr int turns = ceil_div(STEPS * bands, WARPS), together = lesser(turns, 8);
  for (int turn = 0; turn < turns; turn += together) {
    const auto step_of = [&](int i) { return warp_index() / bands + (turn + i) * (WARPS / bands); };
    Vector<Element, lane_depth> rows[together][2];
#pragma unroll
    for (int i = 0; i < 2 * together; ++i) {
      const Point pixel = pixels[i % 2];
      rows[i / 2][i % 2] = load_channels<lane_depth, WHOLE_FIRST>(
          first + geometry.first.of(0, pixel), geometry.first.channel,
          first_channel + step_of(i / 2) * step_depth + lane_depth * place_in_quad(),
          pixel.x < 0 ? 0 : geometry.extents.channels);
    }
#pragma unroll
    for (int i = 0; i < together; ++i) {
      if (step_of(i) < STEPS) store_left<TENSOR_CORES>(step_of(i), band, rows[i][0], rows[i][1]);
    }
  }
}

/// A run of a patch's points. Past the patch's end, it repeats the last one.
template <int Count>
__device__ inline void list_points(Box patch, int first, Point (&points)[Count]) {
  const int last = patch.area() - 1;
  Point point = patch.at(lesser(first, last));
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    points[i] = point;
    if (first + i < last)
      point = point.x + 1 < patch.right ? Point{point.x + 1, point.y} : Point{patch.left, point.y + 1};
  }
}

/// The products of all members with 32 points of the patch, from `first` on.
template <bool TensorCores>
__device__ inline void multiply(Sums& sums, const Geometry& geometry, const Element* pyramid, const Level& level,
                                Box patch, int first, int first_channel) {
  constexpr int count = TensorCores ? 4 : own_columns;
  Point points[count];
  list_points(patch, first + count * (TensorCores ? quad_index() : place_in_quad()), points);
  const Element* columns[count];
#pragma unroll
  for (int j = 0; j < count; ++j) columns[j] = pyramid + level.position(points[j]) * geometry.pyramid.column;
  const auto load = [&](int j, int step, int place) {
    return load_channels<TensorCores ? lane_depth : 4, WHOLE_PYRAMID>(
        columns[j], geometry.pyramid.channel, first_channel + step * step_depth + place * lane_depth,
        geometry.extents.channels);
  };
  if constexpr (TensorCores) {
    constexpr bool is_split = sizeof(Element) == 4;
    Vector<Element, lane_depth> loaded[ahead][4];
#pragma unroll
    for (int i = 0; i < 4 * lesser(ahead, STEPS); ++i) loaded[i / 4][i % 4] = load(i % 4, i / 4, place_in_quad());
#pragma unroll
    for (int step = 0; step < STEPS; ++step) {
      Words right[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        right[j] = words_of(loaded[step % ahead][j]);
        if (step + ahead < STEPS) loaded[step % ahead][j] = load(j, step + ahead, place_in_quad());
      }
      multiply_words<is_split ? Parts::both_split : Parts::whole, typename Split<Element>::Part>(sums, step, right);
    }
  } else {
#pragma unroll 1
    for (int quarter = 0; quarter < 4 * STEPS; ++quarter) {
      Terms right[count];
#pragma unroll
      for (int j = 0; j < count; ++j) right[j] = terms_of(load(j, quarter / 4, quarter % 4));
      multiply_terms<false>(sums, quarter / 4, quarter % 4, right);
    }
  }
}

/// Stores the products that fall in a window or, after the first slab, adds them.
__device__ inline void keep_products(Sums& sums, int level, Box patch, int first, bool adds) {
  first += own_columns * place_in_quad();
  Point points[own_columns];
  list_points(patch, first, points);
#pragma unroll
  for (int column = 0; column < own_columns; ++column) {
    if (first + column >= patch.area()) points[column].x = -far_off * 2;
  }
#pragma unroll
  for (int row = 0; row < own_rows; ++row) {
    const int member = quad_index() + 8 * row;
    const Box window = window_of(member, level);
#pragma unroll
    for (int column = 0; column < own_columns; ++column) {
      const u32 i = points[column].x - window.left, j = points[column].y - window.top;
      if (i >= u32{reach().columns()} || j >= u32{reach().rows()}) continue;
      const int offset = product_offset(member, static_cast<int>(i), static_cast<int>(j));
      store_shared(offset, adds ? sums.at(row, column) + load_shared<Sum>(offset) : sums.at(row, column));
    }
  }
}

/// The smallest box that holds what the members' windows have of `part`.
__device__ inline Box covered_part(Box part, int level) {
  Box box = Box::none();
#pragma unroll
  for (int member = lane_index() % ROWS; member < ROWS; member += 32) {
    box = box.joined(window_of(member, level).within(part));
  }
  return joined_over_warp(box);
}

__device__ inline void multiply_patch(const Geometry& geometry, const Element* pyramid, int level, int first_channel) {
  const Box patch = covered_part(geometry.levels.at[level].box(), level);
  for (int first = warp_columns * warp_index(); first < patch.area(); first += warp_columns * WARPS) {
    // Few pixels in a large image leave most of their patch unseen.
    if (patch.area() > ROWS * reach().corners() / 4) {
      const Point from = patch.at(first), to = patch.at(lesser(first + warp_columns, patch.area()) - 1);
      const Box run =
          from.y == to.y ? Box{from.x, from.y, to.x + 1, to.y + 1} : Box{patch.left, from.y, patch.right, to.y + 1};
      if (covered_part(run, level).is_empty()) continue;
    }
    Sums sums;
    multiply<TENSOR_CORES>(sums, geometry, pyramid, geometry.levels.at[level], patch, first, first_channel);
    keep_products(sums, level, patch, first, MANY_SLABS && first_channel > 0);
  }
}

/// A member's window at a level.
struct Corners {
  int member;
  Box inside;  // the part that lies in the level, counted from the window's corner
  Sampler<Sum> sampler;

  __device__ static Corners of(const Geometry& geometry, int member, int level) {
    const Box window = window_of(member, level);
    const Level& own = geometry.levels.at[level];
    return {member,
            {-window.left, -window.top, own.width - window.left, own.height - window.top},
            Sampler<Sum>::of(reach(), load_shared<Aim<Wide>>(memory().aims + 16 * member), level)};
  }

  __device__ Sum operator()(int i, int j) const {
    return inside.holds(i, j) ? load_shared<Sum>(product_offset(member, i, j)) : 0;
  }
};

__device__ inline void write_results(const Geometry& geometry, Result* output, int level) {
  constexpr int lines = reach().taps_down();
  const auto scale = static_cast<Sum>(geometry.scale);
  for (int item = thread_index(); item < ROWS * lines; item += threads) {
    const int member = CHANNELS_LAST ? item / lines : item % ROWS, j = CHANNELS_LAST ? item % lines : item / ROWS;
    const Point pixel = pixel_of(member);
    if (pixel.x < 0) continue;
    const Corners corners = Corners::of(geometry, member, level);
    Result* const taps = output + geometry.output.of(0, pixel) + level * reach().taps() * geometry.output.channel;
    corners.sampler.interpolate(j, corners, [&](int tap, Sum result) {
      store_global(taps + tap * geometry.output.channel, narrow<Result>(scale * result));
    });
  }
}

__device__ inline void add_slopes(const Geometry& geometry, const Result* output, int level, Aim<Sum>& slopes) {
  const int member = thread_index();
  if (member >= ROWS || window_of(member, level).within(geometry.levels.at[level].box()).is_empty()) return;
  const Corners corners = Corners::of(geometry, member, level);
  const Result* const taps =
      output + geometry.output.of(0, pixel_of(member)) + level * reach().taps() * geometry.output.channel;
  const auto tap = [&](int index) { return widen(load_global(taps + index * geometry.output.channel)); };
  corners.sampler.add_slopes(level, corners, tap, slopes);
}

extern "C" __global__ __launch_bounds__(threads, RESIDENT) void look_up(const __grid_constant__ Forward forward,
                                                                        const Element* first, const Element* pyramid,
                                                                        const Coordinate* coords, Result* output,
                                                                        Coordinate* coords_gradient, const u64* keys) {
  const Geometry& geometry = forward.geometry;
  const Extents& extents = geometry.extents;
  u32 rest = block_index();
  const auto tile = static_cast<int>(take_from(rest, ceil_div(extents.pixels, ROWS)));
  const i64 image = take_from(rest, extents.images);
  const int first_level = static_cast<int>(rest) * forward.levels_per_block;
  const int end_level = lesser(first_level + forward.levels_per_block, geometry.levels.count);
  find_members(geometry, coords, keys + image * extents.pixels, image, tile * ROWS);

  Aim<Sum> slopes{};
  for (int level = first_level; level < end_level; ++level) {
    for (int channel = 0; channel < (MANY_SLABS ? extents.channels : 1); channel += slab_depth) {
      if (MANY_SLABS || level == first_level) load_slab(geometry, first + image * geometry.first.image, channel);
      sync_block();
      multiply_patch(geometry, pyramid + image * geometry.pyramid.image, level, channel);
      sync_block();
    }
    if constexpr (SLOPES) {
      add_slopes(geometry, output + image * geometry.output.image, level, slopes);
    } else {
      write_results(geometry, output + image * geometry.output.image, level);
    }
  }
  if (SLOPES && thread_index() < ROWS && pixel_of(thread_index()).x >= 0) {
    const auto scale = static_cast<Sum>(geometry.scale);
    store_slopes(coords_gradient, geometry.coords_gradient, image, pixel_of(thread_index()),
                 {scale * slopes.x, scale * slopes.y});
  }
}

}  // namespace chanwise::lookup::tiled
