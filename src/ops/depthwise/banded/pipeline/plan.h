// One way to run filter.cu, as its planner and its estimate see it.
#pragma once

#include "ops/depthwise/banded/pipeline/pipeline_parameters.h"
#include "ops/depthwise/banded/tiling.h"

namespace chanwise::depthwise::pipeline {

/// What the filter's size decides.
struct Tables {
  int sections;  // of a phase of the filter's rows, each of which is unrolled
  int steps;     // in a section
  int entries;   // in a row
  int passes;    // of a job over the input, at most
  i64 bytes;     // for a channel
};

struct JobShape {
  int pairs;
  int slice_bits;
  int strip_rows;
  TileSizes cell;       // the least box that is made of whole jobs
  TileSizes cell_jobs;  // those
  TileSizes cells;      // in the output

  [[nodiscard]] int strips() const { return job_pieces >> slice_bits; }
};

/// The tiles or the boxes.
struct Buffers {
  TileSizes cells;
  TileSizes size;  // in shared memory
  Pitches pitches;
  int bytes;  // of a slot
  int jobs;
  int slots;
};

struct Roles {
  int loaders;
  int crews;
  int crew_warps;
  int multipliers;
};

struct Arrangement {
  Tables tables;
  JobShape shape;
  Buffers tiles;
  Buffers boxes;
  Roles roles;
  int addends;      // tiles that a box's slot has beside the results
  int groups;       // of channels
  int group_tiles;  // of each
  int sharers;
  int deals;
  int runs;  // of each
  int longest_run;
  int table_slots;
  bool starves_cache;  // by leaving too little of the shared memory to L1
};

/// A job's work, on average over the image.
struct JobWork {
  double passes;
  double sweeps;
  double inputs;  // pairs of rows that a sweep loads
  double products;
};

JobWork work_of(const Oriented& problem, const Tables& tables, const JobShape& shape);

/// Estimates the plans that differ only in their roles and slots.
class Estimate {
 public:
  Estimate(const Oriented& problem, const Arrangement& plan, const JobWork& work);

  [[nodiscard]] double us(const Arrangement& plan) const;

 private:
  /// In accesses of whole warps.
  struct Copy {
    double packets;
    double walk_packets;  // at most
    bool rounds;
    bool through_cache;
    double batch;         // that are in flight together, or 0 for any number
    double instructions;  // but for those that start a walk
    double passes;        // through shared memory and the L1 cache
  };

  [[nodiscard]] Copy copy_of(const TiledTensor& tensor, const TileSizes& size, Direction direction) const;

  const Gpu& gpu_;
  CostWeights weights_;
  bool staged_;    // whether the input passes through a prologue
  double memory_;  // cycles
  Copy load_;
  Copy store_;
  double jobs_;  // that exist, in a tile
  double job_products_;
  double job_instructions_;
  double job_passes_;
  double table_walks_;  // of whole warps, for a group
};

}  // namespace chanwise::depthwise::pipeline
