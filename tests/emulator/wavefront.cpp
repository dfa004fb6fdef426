#include "emulator/wavefront.h"

#include <bit>
#include <string>

#include "emulator/block.h"

namespace chanwise::emulator {
namespace {

constexpr int wavefront_lanes = 2 * warp_size;

struct Permutation {
  u64 value;
  int source_lane;
  u64 result;

  static void execute(Lanes<Permutation> lanes) {
    for (int lane = 0; lane < wavefront_lanes; ++lane) lanes[lane].result = lanes[lanes[lane].source_lane].value;
  }
};

struct Ballot {
  bool value;
  u64 result;

  static void execute(Lanes<Ballot> lanes) {
    u64 bits = 0;
    for (int lane = 0; lane < wavefront_lanes; ++lane) bits |= u64{lanes[lane].value} << lane;
    for (int lane = 0; lane < wavefront_lanes; ++lane) lanes[lane].result = bits;
  }
};

template <class T, class Sum>
struct WavefrontProduct {
  Sum* sums;
  Packet<4> a;
  Packet<4> b;

  static constexpr int side = 16;
  static constexpr int items = sizeof(Packet<4>) / sizeof(T);
  static constexpr int depth = items * wavefront_lanes / side;

  static Sum value_of(Packet<4> packet, int item, bool flushes) {
    if constexpr (is_same<T, i8>) {
      return static_cast<i8>(packet.words[item / 4] >> item % 4 * 8);  // NOLINT(*-signed-char-misuse)
    } else {
      const u16 bits = packet.get(item);
      if (flushes && (bits & (is_same<T, Float16> ? 0x7c00 : 0x7f80)) == 0) return 0;
      return is_same<T, Float16> ? decode({bits}) : std::bit_cast<float>(u32{bits} << 16);
    }
  }

  static void execute(Lanes<WavefrontProduct> lanes) {
    const MatrixLayout& layout = matrix_layout();
    Sum a[side][depth], b[depth][side];
    for (int line = 0; line < side; ++line) {
      for (int k = 0; k < depth; ++k) {
        const MatrixLayout::Place in_a = layout.a(line, k, items), in_b = layout.b(line, k, items);
        a[line][k] = value_of(lanes[in_a.lane].a, in_a.item, layout.flushes_subnormals);
        b[k][line] = value_of(lanes[in_b.lane].b, in_b.item, layout.flushes_subnormals);
      }
    }
    for (int row = 0; row < side; ++row) {
      Sum sums[side] = {};
      for (int k = 0; k < depth; ++k) {
        for (int column = 0; column < side; ++column) sums[column] += a[row][k] * b[k][column];
      }
      for (int column = 0; column < side; ++column) {
        const auto [lane, item] = layout.sum(row, column);
        lanes[lane].sums[item] = sums[column];
      }
    }
  }
};

}  // namespace

int lane_in_block() {
  Block& block = Block::current();
  return block.has_twins() ? block.thread().warp() * wavefront_lanes + block.hardware_lane() : block.thread().index;
}

int wavefront_lane() { return lane_in_block() % Block::current().wavefront_size(); }

u64 read_wavefront_lane(u64 value, int source_lane, Site site) {
  Block& block = Block::at(site);
  source_lane %= block.wavefront_size();
  if (block.has_twins()) {
    Permutation registers{.value = value, .source_lane = source_lane};
    block.together("a permutation", registers, Permutation::execute);
    return registers.result;
  }
  if (source_lane / warp_size != wavefront_lane() / warp_size) {
    throw Fault("a shuffle reads lane " + std::to_string(source_lane) + ", in the other warp of its wavefront");
  }
  return shuffle(value, source_lane % warp_size, site);
}

u64 wavefront_lanes_where(bool value, Site site) {
  Ballot registers{.value = value};
  Block::at(site).together("a ballot", registers, Ballot::execute);
  return registers.result;
}

int permute_quad(int value, int sources, Site site) {
  Block& block = Block::at(site);
  const int own = block.hardware_lane(), source = own / 4 * 4 + (sources >> own % 4 * 2 & 3);
  if (warp_lane_of(source) != block.thread().lane()) throw Fault("a lane reads another thread's in its quad");
  const auto other = static_cast<int>(block.meet_twin("a quad's permutation", value));
  return source == own ? value : other;
}

void read_shared_for_warp(void* value, int offset, int bytes, Site site) {
  Block& block = Block::at(site);
  block.shared().read({.warp = block.thread().actor().warp, .lane = Actor::all_lanes}, value, {offset, bytes}, bytes);
}

template <class T, class Sum>
void multiply_wavefront(Sum* sums, Packet<4> a, Packet<4> b, Site site) {
  WavefrontProduct<T, Sum> registers{.sums = sums, .a = a, .b = b};
  Block::at(site).together("a matrix instruction", registers, registers.execute);
}

MatrixLayout& matrix_layout() {
  static thread_local MatrixLayout layout;
  return layout;
}

template void multiply_wavefront<i8>(int*, Packet<4>, Packet<4>, Site);
template void multiply_wavefront<Float16>(float*, Packet<4>, Packet<4>, Site);
template void multiply_wavefront<BFloat16>(float*, Packet<4>, Packet<4>, Site);

}  // namespace chanwise::emulator
