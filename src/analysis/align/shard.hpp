#pragma once

#include <optional>

#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/tensor/tensor_file.hpp"

namespace rankdiff {

// One rank's record of a tensor: either its elements (in a tensor file or in the recorder's file) or its sketch.
struct Shard {
  std::optional<TensorFile> file;
  TensorView view;    // for a sketched tensor, only the shape and strides are valid
  TensorView stored;  // the elements, or the values of the sketch
  StoredSketch sketch;
};

// Throws if file.name points outside its directory, or if the stored data does not match file.shape.
Shard open_shard(const ShardFile& file, Side side, int step, const DumpDirectories& directories);

}  // namespace rankdiff
