#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "rankdiff/analysis/result/tables.hpp"
#include "rankdiff/graph/merge/pooling.hpp"
#include "rankdiff/tensor/assembly.hpp"
#include "rankdiff/tensor/mapped_file.hpp"

namespace rankdiff {

// One rank's file of a slot.
struct ShardFile {
  Symbol name{}, shape{};
  int32_t rank = 0;
  DType dtype = DType::unknown;
  std::array<int32_t, 3> index{};  // per axis: the index among the shards or partial sums
  int32_t replica_of = -1;         // the index of an earlier file that this one should equal

  Symbol bias{};  // the file of a bias vector that must be added to each row

  void visit_symbols(auto&& visit) { visit(name), visit(shape), visit(bias); }
};

struct ShardedTensor {
  std::vector<ShardFile> files;
  std::array<bool, 3> is_sum{};
  double scale = 1;
  DType dtype = DType::unknown;  // the recorded dtype: a file may store bf16 as fp32
  bool is_zigzag = false;        // the outer axis is cp
  Symbol batch_shapes{};         // the row count and length of each micro-batch's token ids, if tokens are paired

  void visit_fields(auto& visit) { visit(files, is_sum, scale, dtype, is_zigzag, batch_shapes); }
};

// The elementwise comparison of one slot. It refers to files by name, so any process can run it.
struct TensorJob {
  int32_t step = 0;
  uint32_t slot = 0;
  uint16_t micro_batch_index = 0;
  uint64_t byte_count = 0;
  double golden_rms = NAN;  // from the statistics, if they include the Norm
  std::vector<ShardedTensor> sides;
  bool rank_by_rank = false;  // both sides are sharded identically, so files are compared pairwise
  Symbol token_ranges{};
  bool needs_tokens = false;  // compare only by token id, because anything else would include padding
  bool by_token = false, are_logits = false, chooses_experts = false;
  bool may_be_interleaved = false;
  bool may_be_transposed = false;  // in the first two dimensions: of a weight, or batch and sequence
  // Indexed by Side: a tp shard of this width holds a slice of the gate projection, then one of the up projection.
  std::array<int64_t, 3> gated_widths{};

  void visit_fields(auto& visit) {
    visit(step, slot, micro_batch_index, byte_count, golden_rms, sides, rank_by_rank, token_ranges, needs_tokens,
          by_token, are_logits, chooses_experts, may_be_interleaved, may_be_transposed, gated_widths);
  }
};

struct RankError {
  int32_t rank = 0;
  double relative_l2 = 0;
};

// The error at one token position, over all sequences.
struct TokenError {
  int32_t position = 0;
  float relative_l2 = 0;
  float log_probability_difference = NAN;  // the maximum
};

struct TensorOutcome {
  bool is_compared = false;
  std::string error_message;  // why a file could not be used; empty if only the shapes did not match
  TensorRow row;
  TensorRow layout_order_row;  // if `row` fits another tp or cp order: the metrics in the order of the layout
  double golden_norm = 0;
  double sketch_round_off = 0;  // the relative error that round-off in the sketches explains
  std::vector<RankError> ranks;
  std::vector<TokenError> tokens;
  std::array<float, 3> error_by_arrival = {NAN, NAN, NAN};   // the relative error of the tokens, indexed by Arrival
  int64_t routed_token_count = 0, rerouted_token_count = 0;  // for a router's expert selection
  int32_t group_count = 0;  // the number of groups in which one side interleaves what the other concatenates
  uint16_t micro_batch_index = 0;
  bool is_by_token = false;  // the tokens were paired by their ids
  bool replicas_differ = false;
  bool is_split = false, is_split_over_cp = false;
  bool fits_other_tp_order = false, fits_other_cp_order = false;

  bool is_estimate() const { return row.is_estimate == OptionalBool::yes; }

  void visit_fields(auto& visit) {
    visit(is_compared, error_message, row, layout_order_row, golden_norm, sketch_round_off, ranks, tokens,
          error_by_arrival, routed_token_count, rerouted_token_count, group_count, micro_batch_index, is_by_token,
          replicas_differ, is_split, is_split_over_cp, fits_other_tp_order, fits_other_cp_order);
  }
};

// A relative error above this suggests that the shards are in the wrong order, which looks like noise.
inline constexpr double wrong_order_error = 0.3;

// Locates the files of a job. All slots of a rank share one sketch file, which is mapped once.
class DumpDirectories {
 public:
  using PathResolver = std::function<std::string(Side side, int step, int rank, int continuation_index)>;
  explicit DumpDirectories(PathResolver resolve_path) : resolve_path_(std::move(resolve_path)) {}

  std::string get_path(Side side, int step, int rank, int continuation_index) const {
    return resolve_path_(side, step, rank, continuation_index);
  }
  // Thread-safe. The returned bytes are valid for the lifetime of this object.
  std::string_view get_sketch_bytes(const std::string& path) const;

 private:
  PathResolver resolve_path_;
  mutable std::mutex mutex_;
  mutable std::map<std::string, MappedFile> sketches_;
};

TensorOutcome run_tensor_job(const TensorJob& job, const DumpDirectories& directories);

}  // namespace rankdiff
