// The weights of the cost model: what the things that planners count cost on an H100.
//
// bench/fit_costs.py fits them to the timings beside it, and can rewrite this table.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "runtime/gpu.h"

namespace chanwise {

struct CostWeight {
  std::string_view name;
  double value;
};

inline constexpr auto cost_weights = std::to_array<CostWeight>({
    // Any kernel, in cycles unless said
    {"grid.shared_pass", 0.6},          // for 128 bytes of shared memory or L1
    {"grid.line", 1.9},                 // of L2
    {"grid.sector", 0.73},              // that moves singly between the caches
    {"grid.round_trip", 800},           // to global memory
    {"grid.bytes_per_cycle", 9},        // that one block can stage
    {"grid.copy_latency", 6.25},        // for each instruction of a warp that copies
    {"grid.product_latency", 9.4},      // for each matrix product of a warp
    {"grid.instruction_latency", 2.9},  // for each other instruction
    {"grid.exposed", 0.6},              // the share of a lone block's time that others do not hide
    {"grid.draining", 0.1},             // the share of a wave that the last blocks add
    // direct, in instructions of a thread unless said
    {"direct.setup", 450},
    {"direct.product", 0.52},         // towards an image
    {"direct.weight_product", 0.83},  // towards a weight gradient
    {"direct.access", 2.4},
    {"direct.conversion", 1.3},
    {"direct.step", 15},
    {"direct.stage", 2},  // for an element that passes through one, beside its activation
    {"direct.clamp", 2},
    {"direct.curve", 6},
    {"direct.norm_gradient", 3},
    {"direct.convolved_again", 2},  // for each tap, in a gate's backward pass
    {"direct.sums", 2},
    {"direct.sums_setup", 1200},  // for adding up a block's sums
    {"direct.label_test", 1.2},
    {"direct.row_test", 5},         // where rows of padding are skipped
    {"direct.patch_tap", 0.85},     // read from shared memory
    {"direct.halo_sectors", 0.6},   // the share of a halo that misses L1
    {"direct.store_sectors", 1.8},  // for each one stored
    {"direct.line_passes", 0.4},    // through L1, for each line
    {"direct.scatter", 0.024},      // traffic, for each row of a band
    {"direct.traffic", 0.9},        // over that of moving each tensor once
    {"direct.reread", 0.1},         // the share of a band's halo that misses L2
    {"direct.run_bytes", 4.25},     // lost on each run
    {"direct.step_trips", 1.9},     // round trips of a step that is not fetched ahead
    {"direct.total_word", 7.5},     // summed in shared memory
    {"direct.worker_trips", 0.02},
    {"direct.filter_word", 20},  // staged in shared memory
    {"direct.filter_trips", 0.3},
    {"direct.patch_word", 130},   // for the place of each tap
    {"direct.shot_setup", 74.9},  // The rest are for one shot.
    {"direct.shot_row", 5.76},
    {"direct.shot_product", 0.383},
    {"direct.shot_weight_product", 0.899},
    {"direct.shot_access", 1.27},
    {"direct.shot_conversion", 0.528},
    {"direct.shot_filter_passes", 0.315},  // through L1, for each line of each tap
    {"direct.shot_traffic", 0.846},
    {"direct.shot_run_bytes", 4.32},
    {"direct.shot_trips", 0.408},
    {"direct.shot_block", 1.8},  // cycles of the whole card, to start one
    // overlap, in instructions of a thread unless said
    {"overlap.setup", 300},
    {"overlap.step", 5},  // of each pass, beside its products
    {"overlap.stage", 7},
    {"overlap.access", 45},
    {"overlap.traffic", 1.05},  // over that of moving each tensor once
    // banded, in instructions of a warp unless said
    {"banded.filter_passes", 27},  // through shared memory, for each load of the filter
    {"banded.setup", 145},
    {"banded.filter_load", 265},
    {"banded.filter_trips", 0.5},
    {"banded.rounds", 0.1},  // the power of the channels that a team takes in turn
    {"banded.tile", 125},
    {"banded.sweep", 60},
    {"banded.store", 9},
    {"banded.pass", 30},
    {"banded.row_load", 12},
    {"banded.walk", 50},  // of a copy
    {"banded.packet", 7},
    {"banded.transposed_access", 40},  // to shared memory
    {"banded.plain_access", 5},
    {"banded.short_run_sectors", 1.6},
    // The banded kernel on warpgroups, in cycles of one team unless said
    {"banded_warpgroup.start", 6260},
    {"banded_warpgroup.table", 1770},
    {"banded_warpgroup.table_matrix", 7.9},
    {"banded_warpgroup.row", 3.37},  // of a product
    {"banded_warpgroup.product", 7.51},
    {"banded_warpgroup.step", 113},
    {"banded_warpgroup.matrix_load", 11.1},  // of a diagonal, like the next three
    {"banded_warpgroup.pair_load", 52.4},
    {"banded_warpgroup.single_load", 118},
    {"banded_warpgroup.split", 86},
    {"banded_warpgroup.chunk", 403},
    {"banded_warpgroup.job", 2770},
    {"banded_warpgroup.pair_store", 25.7},  // of a row, like the next
    {"banded_warpgroup.single_store", 268},
    {"banded_warpgroup.span", 92.7},        // of its feeder
    {"banded_warpgroup.traffic", 1.17},     // over that of moving each tensor once
    {"banded_warpgroup.shared", 0.188},     // the share of its other work that holds up the other teams
    {"banded_warpgroup.last_job", 0.0984},  // the share that nothing overlaps
    // The banded kernel that turns pixels into planes, in cycles of a multiprocessor unless said
    {"banded_planes.start", 1830},
    {"banded_planes.table_word", 0.16},
    {"banded_planes.product", 1.89},
    {"banded_planes.job", 89.9},
    {"banded_planes.pair", 3.03},
    {"banded_planes.sweep", 11.1},
    {"banded_planes.step", 1.75},
    {"banded_planes.matrix", 2.97},  // that is turned
    {"banded_planes.tile", 1040},
    {"banded_planes.pixel", 1.81},         // that the copy engine moves
    {"banded_planes.narrow_pixel", 2.59},  // the same, of half a sector
    {"banded_planes.round_trip", 1100},
    {"banded_planes.traffic", 1.2},    // over that of moving each tensor once
    {"banded_planes.shared", 0.327},   // the share of a block's pauses that a second block does not fill
    {"banded_planes.exposed", 0.223},  // that of a tile's copies, with one slot
    {"banded_planes.ends", 0.312},     // and that of the first tile's and the last's
    // The banded pipeline, on an H200, in cycles unless said
    {"banded_pipeline.block", 1930},
    {"banded_pipeline.round_trip", 976},
    {"banded_pipeline.table_walk", 1430},
    {"banded_pipeline.issue", 0.235},   // of the multiprocessor, for an instruction other than a product
    {"banded_pipeline.latency", 3.66},  // of a multiplier's instruction
    {"banded_pipeline.product_latency", 8.54},
    {"banded_pipeline.copy_latency", 3.29},  // of a copying warp's instruction
    {"banded_pipeline.loaded_line", 1.17},
    {"banded_pipeline.stored_line", 1.6},
    {"banded_pipeline.short_run", 0.796},  // for a store of less than a sector
    // The same, as factors
    {"banded_pipeline.product", 0.993},  // of the card's product_cycles
    {"banded_pipeline.traffic", 1.11},   // over that of moving each tensor once
    {"banded_pipeline.copy_pass", 3.75},
    {"banded_pipeline.job_pass", 0.725},
    {"banded_pipeline.starved_pass", 0.641},  // of a load that waits for room in L1
    {"banded_pipeline.arrival", 1.47},        // round trips, until a tile has landed
    {"banded_pipeline.tile_held", 0.724},
    {"banded_pipeline.box_held", 0.761},
    {"banded_pipeline.first_tile", 1.23},
    {"banded_pipeline.last_tile", 0.2},
    {"banded_pipeline.last_job", 0.403},
    {"banded_pipeline.last_box", 1.05},
    // The same, in instructions of a warp
    {"banded_pipeline.box", 332},     // or tile, that it copies
    {"banded_pipeline.start", 91.2},  // of a walk
    {"banded_pipeline.round", 14.2},
    {"banded_pipeline.copy", 2.96},
    {"banded_pipeline.load", 5.78},
    {"banded_pipeline.store", 6.58},
    {"banded_pipeline.turn", 1.37},  // for each word, like the next
    {"banded_pipeline.stage", 8},
    {"banded_pipeline.job", 186},
    {"banded_pipeline.pass", 20.1},
    {"banded_pipeline.sweep", 11.5},
    {"banded_pipeline.step", 3.61},
    {"banded_pipeline.input", 3.22},
    {"banded_pipeline.pair", 29.8},
    // The banded weight gradient, on an H100 and an H200, in cycles unless said
    {"banded_gradient.start", 1330},
    {"banded_gradient.item", 1340},
    {"banded_gradient.tile_latency", 308},
    {"banded_gradient.product", 0.769},         // in units of the card's product_cycles
    {"banded_gradient.product_latency", 5.51},  // the same, for a warp alone
    {"banded_gradient.instruction", 0.334},
    {"banded_gradient.latency", 4.24},       // of a multiplier's instruction
    {"banded_gradient.load_latency", 1.89},  // of a loader's
    {"banded_gradient.shared_pass", 0.807},
    {"banded_gradient.round_trip", 1400},
    {"banded_gradient.line", 1.01},               // passes through shared memory, for each line of the cache
    {"banded_gradient.traffic", 1.08},            // over that of moving each tensor once
    {"banded_gradient.reread", 0.583},            // the same, for what several blocks read
    {"banded_gradient.sector", 0.81},             // the share of a sector's unused bytes that counts
    {"banded_gradient.stall", 0.457},             // the share of the shorter phase that a ring of one slot exposes
    {"banded_gradient.uneven", 0.312},            // the share of a warp's wait for the last turn that counts
    {"banded_gradient.band_instruction", 0.936},  // a factor
    // The same, in instructions of a warp
    {"banded_gradient.tile", 156},
    {"banded_gradient.piece", 76.3},
    {"banded_gradient.result", 6.5},
    {"banded_gradient.kept", 5.54},  // sum
    {"banded_gradient.copy", 5.15},
    {"banded_gradient.load", 21.6},
    {"banded_gradient.block", 89.8},   // that is shifted into place
    {"banded_gradient.finish", 35.4},  // a block, in place
    {"banded_gradient.stage", 160},
    {"banded_gradient.slide", 3.91},  // for each block of the window
    // Its Gram product, mostly on an H200, in cycles unless said
    {"banded_gram.start", 2880},
    {"banded_gram.item", 272},  // for each job of a warp, like the next
    {"banded_gram.tile", 436},
    {"banded_gram.product", 5.79},         // of a scheduler, for a block of the gradient
    {"banded_gram.paired_product", 3.56},  // the same, of a warpgroup
    {"banded_gram.split", 1.87},           // a factor on those, in float32
    {"banded_gram.line", 4.48},            // of the input, that a warp loads
    {"banded_gram.turn", 1.61},            // that the multipliers lose to the loaders, for each 128 bytes
    {"banded_gram.kept", 3.32},            // block of totals
    {"banded_gram.paired_kept", 3.12},
    {"banded_gram.result", 7.49},      // for 32 of them
    {"banded_gram.traffic", 1.08},     // over that of moving each tensor once
    {"banded_gram.vector", 1.53},      // of channels
    {"banded_gram.run_vector", 1.34},  // of columns
    {"banded_gram.finish", 0.472},     // of the loaders, for each 128 bytes
    {"banded_gram.round_trip", 853},
    {"banded_gram.together", 0.872},  // the share of the second crew's first tile that arrives with the first's
    // banded_last, in cycles unless said
    {"banded_last.gradient_setup", 6100},
    {"banded_last.setup", 4300},
    {"banded_last.step", 290},
    {"banded_last.product", 7.5},   // for each matrix product of a warp, in those of a multiprocessor
    {"banded_last.piece", 16},      // that a step copies
    {"banded_last.box_piece", 2},   // the same, by the copy engine
    {"banded_last.traffic", 1.24},  // over that of moving each tensor once
    {"banded_last.reread", 0.33},   // the share of a band's halo that misses L2
    {"banded_last.halo", 0.08},     // the cost of the columns that a strip reads of its neighbour
    {"banded_last.overlap", 2.5},   // the power in the norm of the two phases' times
    // streaming, in instructions of a thread unless said
    {"streaming.setup", 70},
    {"streaming.backward_setup", 100},
    {"streaming.aligned_access", 15},
    {"streaming.shifted_access", 45},
    {"streaming.edge_access", 45},
    {"streaming.reread", 0.3},  // the share of a segment's halo that misses L2
    {"streaming.column_access", 7},
    {"streaming.run_bytes", 6.25},   // lost on each run
    {"streaming.line_passes", 1.3},  // through L1, for each line
    {"streaming.batch_trips", 3.1},  // round trips for each batch of loads

    // Tiled causal kernels, in instructions unless said
    {"causal_tiled.setup", 300},
    {"causal_tiled.chunk", 24},
    {"causal_tiled.element", 2},
    {"causal_tiled.access", 8},
    {"causal_tiled.activation", 10},
    {"causal_tiled.run_bytes", 12},  // lost on each run
    {"causal_tiled.tile_trips", 1},  // round trips for each tile
    // The implicit matrix product, in cycles unless said
    {"gemm.warpgroup_pair", 140},  // of panels
    {"gemm.warp_pair", 210},
    {"gemm.scalar_pair", 2600},
    {"gemm.panel_from_l2", 200},
    {"gemm.copy_issue", 30},  // for each panel
    {"gemm.rewrite_issue", 50},
    {"gemm.team_issue", 60},
    {"gemm.round_trip", 1100},
    {"gemm.setup", 2500},
    {"gemm.traffic", 1.15},  // over that of moving each tensor once
});

/// A card's weights, by name. A name that the table lacks does not compile.
class CostWeights {
 public:
  struct Name {
    consteval Name(const char* name) {
      while (cost_weights.at(index).name != name) ++index;
    }
    std::size_t index = 0;
  };

  explicit CostWeights(const Gpu& gpu) : own_(gpu.cost_weights) {}

  double operator[](Name name) const { return own_.empty() ? cost_weights[name.index].value : own_[name.index]; }

 private:
  std::span<const double> own_;
};

}  // namespace chanwise
