#include "emulator/instructions.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <string>
#include <type_traits>
#include <vector>

#include "core/element.h"
#include "device/tensor_map.h"
#include "emulator/block.h"

namespace chanwise::emulator {
namespace {

template <class T>
using Format = std::conditional_t<std::is_same_v<T, Float16>, Float16Format, BFloat16Format>;

/// Every value of T, by its bits.
template <class T>
const float* value_table() {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (int bits = 0; bits < std::ssize(values); ++bits) values[bits] = static_cast<float>(Format<T>::decode(bits));
    return values;
  }();
  return table.data();
}

// In an 8x8 matrix, a lane holds two neighbours in a row.
int row_of(int lane) { return lane / 4; }
int column_of(int lane) { return lane % 4 * 2; }

struct Shuffle {
  u64 value;
  int source_lane;
  u64 result;

  static void execute(Lanes<Shuffle> lanes) {
    for (int lane = 0; lane < warp_size; ++lane) lanes[lane].result = lanes[lanes[lane].source_lane].value;
  }
};

struct MatrixLoad {
  u32* matrices;
  int count;
  std::array<u16, 8> row;  // the one whose offset this lane gave

  template <bool Transpose>
  static void execute(Lanes<MatrixLoad> lanes) {
    for (int matrix = 0; matrix < lanes[0].count; ++matrix) {
      const auto element = [&](int row, int column) -> u32 {
        return Transpose ? lanes[8 * matrix + column].row[row] : lanes[8 * matrix + row].row[column];
      };
      for (int lane = 0; lane < warp_size; ++lane) {
        const int row = row_of(lane), column = column_of(lane);
        lanes[lane].matrices[matrix] = element(row, column) | element(row, column + 1) << 16;
      }
    }
  }
};

template <class T, int Depth, class Sum>
struct Product {
  Sum* sum;
  const u32* a;
  const u32* b;

  static constexpr int per_word = 4 / sizeof(T);
  static constexpr int depth = Depth * per_word / 2;

  static void unpack(u32 word, Sum* values, int step) {
    if constexpr (per_word == 4) {
      for (int i = 0; i < per_word; ++i)
        values[i * step] = static_cast<i8>(word >> 8 * i);  // NOLINT(*-signed-char-misuse)
    } else {
      static const float* const table = value_table<T>();
      values[0] = table[word & 0xffff];
      values[step] = table[word >> 16];
    }
  }

  static void execute(Lanes<Product> lanes) {
    Sum a[16][depth], b[depth * 8];
    for (int lane = 0; lane < warp_size; ++lane) {
      const int row = row_of(lane);
      for (int block = 0; block < Depth / 8; ++block) {
        const int k = (4 * block + lane % 4) * per_word;
        unpack(lanes[lane].a[2 * block], &a[row][k], 1);
        unpack(lanes[lane].a[2 * block + 1], &a[row + 8][k], 1);
        unpack(lanes[lane].b[block], &b[8 * k + row], 8);
      }
    }

    Sum product[16][8] = {};
    for (int k = 0; k < depth; ++k) {
      for (int row = 0; row < 16; ++row) {
        for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[8 * k + column];
      }
    }

    for (int lane = 0; lane < warp_size; ++lane) {
      for (int i = 0; i < 4; ++i) lanes[lane].sum[i] += product[row_of(lane) + i / 2 * 8][column_of(lane) + i % 2];
    }
  }
};

using Slab = std::vector<std::array<float, 32>>;  // rows or columns, each with its depth, which only int8 fills

// So many rows or columns of an operand, as the running warp reads them.
Slab read_slab(const AsyncProduct& product, AsyncProduct::Operand operand, int first, int count) {
  Block& block = Block::current();
  const float* values = product.is_float16 ? value_table<Float16>() : value_table<BFloat16>();
  const Actor warp{.warp = block.thread().actor().warp, .lane = Actor::all_lanes};
  Slab slab(count);
  for (int side = 0; side < count; side += operand.transposed ? 8 : 1) {
    for (int depth = 0; depth < 16; depth += operand.transposed ? 1 : 8) {
      const int at = first + side;
      const int in_panels = operand.transposed ? at / 64 * 8192 + depth * 128 + at % 64 * 2 : at * 128 + depth * 2;
      const int in_matrices = depth / 8 * operand.depth_pitch + at / 8 * operand.side_pitch + at % 8 * 16;
      const int offset =
          operand.side_pitch == 0 ? swizzled(operand.offset + in_panels, 128) : operand.offset + in_matrices;
      std::array<u16, 8> piece{};
      block.shared().read(warp, piece.data(), {offset, sizeof piece}, sizeof piece);
      if (product.is_int8) {
        std::ranges::copy(std::bit_cast<std::array<i8, 16>>(piece), &slab[side][2 * depth]);
        continue;
      }
      for (int i = 0; i < 8; ++i)
        (operand.transposed ? slab[side + i][depth] : slab[side][depth + i]) = values[piece[i]];
    }
  }
  return slab;
}

Slab slab_in_registers(Lanes<AsyncProduct> lanes) {
  const float* values = lanes[0].is_float16 ? value_table<Float16>() : value_table<BFloat16>();
  Slab slab(16);
  for (int lane = 0; lane < warp_size; ++lane) {
    for (int i = 0; i < 8; ++i) {
      slab[row_of(lane) + i / 2 % 2 * 8][column_of(lane) + i / 4 * 8 + i % 2] =
          values[lanes[lane].a.words[i / 2] >> i % 2 * 16 & 0xffff];
    }
  }
  return slab;
}

template <bool Finish>
void execute_async(Lanes<AsyncProduct> lanes) {
  const AsyncProduct& product = lanes[0];
  const Slab a = product.a.in_registers ? slab_in_registers(lanes)
                                        : read_slab(product, product.a, Block::current().thread().warp() % 4 * 16, 16);
  const Slab b = read_slab(product, product.b, 0, product.columns);
  for (int lane = 0; Finish && lane < warp_size; ++lane) {
    for (int i = 0; i < product.columns / 2; ++i) {
      const auto& row = a[row_of(lane) + i % 4 / 2 * 8];
      const auto& column = b[i / 4 * 8 + column_of(lane) + i % 2];
      const float sum =
          std::inner_product(row.begin(), row.begin() + (product.is_int8 ? 32 : 16), column.begin(), 0.0F);
      if (product.is_int8) {
        static_cast<int*>(lanes[lane].sums)[i] += static_cast<int>(sum);
      } else {
        static_cast<float*>(lanes[lane].sums)[i] += sum;
      }
    }
  }
}

// What to store, or null for the second twin. Either twin's value may land on a card, so the threads take turns.
const void* value_to_store(Block& block, u64 place, const void* value) {
  if (!block.has_twins()) return value;
  const bool acts = block.acts_at("a store", place);
  const auto* other = std::bit_cast<const void*>(block.meet_twin("a store", std::bit_cast<u64>(value)));
  return !acts ? nullptr : std::popcount(u32{block.thread().actor().lane}) % 2 == 0 ? value : other;
}

}  // namespace

int thread_index() { return Block::current().thread().index; }
int thread_count() { return Block::current().launch().threads; }
u32 block_index() { return Block::current().index(); }
u32 block_count() { return Block::current().launch().blocks; }

void sync_block(Site site) { Block::at(site).sync_block(); }
void sync_warp(Site site) { Block::at(site).sync_warp(); }

u64 shuffle(u64 value, int source_lane, Site site) {
  Shuffle registers{.value = value, .source_lane = source_lane};
  Block::at(site).together("a shuffle", registers, Shuffle::execute);
  return registers.result;
}

float decode(Float16 value) { return value_table<Float16>()[value.bits]; }
Float16 encode(float value) { return {Float16Format::encode(value)}; }

void read_global(void* value, const void* address, int bytes, int alignment, Site site) {
  Block::at(site).global().read(value, address, bytes, alignment);
}

void write_global(void* address, const void* value, int bytes, int alignment, Site site) {
  Block& block = Block::at(site);
  value = value_to_store(block, std::bit_cast<u64>(address), value);
  if (value) block.global().write(address, value, bytes, alignment);
}

void read_shared(void* value, int offset, int bytes, int alignment, Site site) {
  Block& block = Block::at(site);
  block.shared().read(block.thread().actor(), value, {offset, bytes}, alignment);
}

void write_shared(int offset, const void* value, int bytes, int alignment, Site site) {
  Block& block = Block::at(site);
  value = value_to_store(block, offset, value);
  if (value) block.shared().write(block.thread().actor(), {offset, bytes}, value, alignment);
}

void start_copy(int offset, const void* source, int bytes, bool present, Site site) {
  Block& block = Block::at(site);
  Thread& thread = block.thread();
  std::array<std::byte, 16> value{};
  if (present) block.global().read(value.data(), source, bytes, bytes);
  const void* const copied = value_to_store(block, offset, value.data());
  if (!copied) return;
  block.shared().start_copy(thread.actor(), {offset, bytes}, copied);
  thread.copies.push_back({.destination = {offset, bytes}, .group = thread.committed_groups});
}

void commit_copies() { ++Block::current().thread().committed_groups; }

void wait_copies(int pending_groups) {
  Block& block = Block::current();
  Thread& thread = block.thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed_groups - pending_groups; ++copy) {
    block.shared().finish_copy(copy->destination);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void load_matrices(u32* matrices, int count, int offset, bool transpose, Site site) {
  Block& block = Block::at(site);
  MatrixLoad registers{.matrices = matrices, .count = count};
  // The row goes to other lanes, so even the lane that wrote it must have synchronised since.
  const Actor warp{.warp = block.thread().actor().warp, .lane = Actor::all_lanes};
  if (block.thread().lane() < 8 * count) {
    block.shared().read(warp, registers.row.data(), {offset, sizeof registers.row}, sizeof registers.row);
  }
  block.together("load_matrices", registers, transpose ? MatrixLoad::execute<true> : MatrixLoad::execute<false>);
}

template <class T, int Depth, class Sum>
void multiply(Sum* sum, const u32* a, const u32* b, Site site) {
  Product<T, Depth, Sum> registers{.sum = sum, .a = a, .b = b};
  Block::at(site).together(Depth == 16 ? "multiply_16" : "multiply_8", registers, registers.execute);
}

void start_product(AsyncProduct product, Site site) {
  Block& block = Block::at(site);
  product.group = block.thread().committed_products;
  block.thread().products.push_back(product);
  block.together("multiply_async", product, execute_async<false>);
}

void commit_products() { ++Block::current().thread().committed_products; }

void wait_products(int pending_groups, Site site) {
  Block& block = Block::at(site);
  Thread& thread = block.thread();
  auto product = thread.products.begin();
  for (; product != thread.products.end() && product->group < thread.committed_products - pending_groups; ++product) {
    block.together("wait_products", *product, execute_async<true>);
  }
  thread.products.erase(thread.products.begin(), product);
}

template void multiply<i8, 8>(int*, const u32*, const u32*, Site);
template void multiply<i8, 16>(int*, const u32*, const u32*, Site);
template void multiply<Float16, 8>(float*, const u32*, const u32*, Site);
template void multiply<Float16, 16>(float*, const u32*, const u32*, Site);
template void multiply<BFloat16, 8>(float*, const u32*, const u32*, Site);
template void multiply<BFloat16, 16>(float*, const u32*, const u32*, Site);

}  // namespace chanwise::emulator
