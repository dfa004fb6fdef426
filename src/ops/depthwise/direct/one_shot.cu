// The formula of march.cu, without its loop. That makes a small problem wait for memory once. In a large one the blocks
// are short and follow each other through memory, which device memory serves faster than a march's tall bands.
// Tiles:  thread = ROWS by COLUMNS outputs of CHANNELS channels. It starts all its loads at once, its taps' too.
// Limits: dense filters of one depth, which must fit in registers with a layer's inputs. No regions, and of the stages
//         only a norm of the results.
#include "ops/depthwise/direct/shot.cuh"
#include "ops/depthwise/direct/sink.cuh"

namespace chanwise::depthwise::direct {

constexpr int filter_taps = ROW_TAPS * COLUMN_TAPS;
constexpr int taps = SUMMANDS * filter_taps;

/// The filters of a thread's channels as they lie in memory, one after another.
class Filters {
 public:
  __device__ __forceinline__ Filters(const Element* weight, int channel) {
    unrolled<taps>([&](auto i) { accesses_[i] = Elements<1>::load(weight + i64{channel} * taps + i * CHANNELS); });
  }

  [[nodiscard]] __device__ Sum at(int channel, int summand, int row, int column) const {
    const int tap = FIRST_TAP + row * TAP_ROW_PITCH + column * TAP_COLUMN_PITCH;
    const int index = channel * taps + summand * filter_taps + tap;
    return accesses_[index / CHANNELS].widened(index % CHANNELS);
  }

 private:
  Elements<1> accesses_[taps];
};

extern "C" __global__ void __launch_bounds__(most_threads, 1)
    direct_one_shot(const __grid_constant__ FilterParameters p, const Element* input, const Element* weight,
                    Result* output, const Bias* bias, const Element* residual, const float* weight_scales,
                    const Label* /*input_labels*/, const Label* /*output_labels*/, const Sum* before, const Sum* after,
                    const Element* /*saved_input*/, Sum* /*parts*/) {
  follow_earlier_kernels();
  int block = static_cast<int>(block_index());
  const ThreadPosition position(p.division, block);
  const Piece piece(p.division, block * p.division.workers + position.worker);
  if (!position.is_taken(p.division) || !piece.has_outputs(p.geometry)) return;
  const int channel = position.channel();
  ThreadStages stages({.before = before, .after = after}, input);
  const Source source(p.geometry, p.division, piece, stages);

  Shot<ROWS, SUMMANDS> shot(source, [&](int layer) { return source.layer<SUMMANDS>(input, channel, layer); });
  stages.read(p.stages, channel);
  const Sink sink(p, piece, channel, output, bias, residual, weight_scales, stages);
  Addends addends[ROWS];
  unrolled<ROWS>([&](auto row) { sink.fetch(addends[row], row); });
  const Filters filters(weight, channel);

  Values<COLUMNS> sums[ROWS];
  unrolled<ROWS>([&](auto row) { sums[row] = sink.fresh(); });
  shot.take([&](const Window& window, int row, int row_tap, int layer) {
#pragma unroll
    for (int i = 0; i < COLUMN_TAPS * COLUMNS * CHANNELS; ++i) {
      const int result = i % (COLUMNS * CHANNELS);
      const int tap = i / (COLUMNS * CHANNELS);
      const int column = window_column(result / CHANNELS, tap);
      if (column < 0) continue;
      sums[row].at[result] +=
          window.at[column * CHANNELS + i % CHANNELS] * filters.at(i % CHANNELS, layer, row_tap, tap);
    }
  });
  unrolled<ROWS>([&](auto row) { sink.store(row, sums[row], addends[row]); });
}

}  // namespace chanwise::depthwise::direct
