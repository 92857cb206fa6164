#pragma once

#include <map>
#include <optional>

#include "analysis/align/shard.hpp"
#include "rankdiff/analysis/align/split.hpp"
#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/graph/merge/pooling.hpp"

namespace rankdiff {

struct Arrangement {
  std::array<int, 3> dimensions = {-1, -1, -1};  // by axis: the tensor dimension that it splits
  bool other_tp_order = false, other_cp_order = false;
};

// The memory-mapped files of one side of a TensorJob.
class MappedShards {
 public:
  MappedShards(const TensorJob& job, Side side, const DumpDirectories& directories);

  const ShardedTensor& get_tensor() const { return tensor_; }
  const TensorView& get_view(size_t file) const { return files_[file].view; }
  const TensorView& get_stored_view(size_t file) const { return files_[file].stored; }
  bool is_split(Axis axis) const { return part_counts_[axis] > 1 && !tensor_.is_sum[axis]; }
  bool is_zigzag() const { return tensor_.is_zigzag && is_split(outer_axis); }
  // Swaps the first two dimensions of each file.
  void transpose_shards();

  // Returns the shard shape, or nullopt if the shards are incompatible. One dimension may vary between shards (the
  // tokens of experts, the widths of fused projections, a prefill and its decode steps); its total size is returned.
  std::optional<ShardShape> compute_shard_shape();

  // If `replica_index` is not -1, that file is used instead of the file that it replicates.
  Assembly assemble_tensor(Arrangement arrangement, int replica_index = -1) const;
  // Assembles each micro-batch separately. Returns an empty vector if the shards do not fit `arrangement`.
  std::vector<Assembly> assemble_micro_batches(const Arrangement& arrangement, int replica_index = -1) const;
  // Concatenates the files along dimension 0, ignoring their placement.
  Assembly concatenate_files() const;

 private:
  Axis get_uneven_axis() const { return is_split(outer_axis) ? outer_axis : micro_batch_axis; }
  Assembly set_scale_and_dtype(Assembly assembled) const;

  const ShardedTensor& tensor_;
  int64_t gated_width_;
  std::vector<Shard> files_;
  std::map<size_t, Shard> biases_;  // by file
  std::array<int64_t, 3> part_counts_ = {1, 1, 1};
  int uneven_dimension_ = -1;
};

}  // namespace rankdiff
