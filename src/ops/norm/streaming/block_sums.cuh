// A thread's place in its block, and how the block adds up its threads' sums, in a fixed order.
#pragma once

#include "device/store.cuh"
#include "ops/norm/streaming/walk_parameters.h"

namespace chanwise::norm {

using Sum = decltype(widen(Element{}));

struct PlainSum {
  Sum sum = 0;

  __device__ void merge(const PlainSum& other) { sum += other.sum; }
};

// Each calls `visit` with the number of each field, and the field.
template <class Visit>
__device__ inline void each_field(PlainSum& sums, const Visit& visit) {
  visit(0, sums.sum);
}
template <class Visit>
__device__ inline void each_field(GradientSums<Sum>& sums, const Visit& visit) {
  visit(0, sums.sum);
  visit(1, sums.centered);
}
template <class Visit>
__device__ inline void each_field(Moments<Sum>& sums, const Visit& visit) {
  visit(0, sums.count);
  visit(1, sums.mean);
  visit(2, sums.squares);
}

struct Place {
  int lane, level;

  __device__ explicit Place(const Block& block) {
    int major = thread_index();
    const int minor = block.neighbours.take_from(major);
    lane = block.rows_are_neighbours ? major : minor;
    level = block.rows_are_neighbours ? minor : major;
  }
};

/// All threads take part. The first of each team calls `use` with a slot and its total: for slot s of the first
/// THREADS / team, that is thread s * team. With `Single`, a slot has one column.
template <bool Single, class Sums, int Width, class Use>
__device__ inline void add_up_block(const Block& block, Sums (&own)[Width], const Use& use) {
  const auto address = [&](int field, int column, int thread) {
    return ((field * Width + column) * block.pitch + thread) * static_cast<int>(sizeof(Sum));
  };
#pragma unroll
  for (int column = 0; column < Width; ++column) {
    each_field(own[column], [&](int field, Sum value) { store_shared(address(field, column, thread_index()), value); });
  }
  sync_block();

  int team = thread_index();
  const int member = block.team.take_from(team), teams = block.team.quotient(THREADS);
  const int entries = block.depth * block.span.value;
  const int lane_step = block.rows_are_neighbours ? block.depth : 1,
            level_step = block.rows_are_neighbours ? 1 : block.lanes;
#pragma unroll 1
  for (int first = 0; first < block.slots; first += teams) {
    const int slot = first + team;
    Sums total{};
    const auto add = [&](int place) {
      Sums one;
      each_field(one, [&](int field, Sum& value) { value = load_shared<Sum>(place + address(field, 0, 0)); });
      total.merge(one);
    };
    const auto place_of = [&](u32 column, int level) {
      return address(0, static_cast<int>(column % Width),
                     static_cast<int>(column / Width) * lane_step + level * level_step);
    };
    const int end = slot < block.slots ? entries : 0;
    if constexpr (Single) {
      const int step = address(0, 0, block.team.value * level_step);
#pragma unroll 2
      for (int level = member, place = place_of(slot, member); level < end; level += block.team.value, place += step)
        add(place);
    } else {
#pragma unroll 1
      for (int entry = member; entry < end; entry += block.team.value) {
        int level = entry;
        const int column = slot * block.span.value + block.span.take_from(level);
        add(place_of(column, level));
      }
    }
#pragma unroll 1
    for (int distance = block.team.value / 2; distance > 0; distance /= 2) {
      Sums other = total;
      each_field(other, [&](int /*field*/, Sum& value) { value = exchange_lanes(value, distance); });
      total.merge(other);
    }
    if (member == 0 && slot < block.slots) use(slot, total);
  }
}

}  // namespace chanwise::norm
