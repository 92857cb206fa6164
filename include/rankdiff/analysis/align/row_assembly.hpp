#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "rankdiff/analysis/align/match.hpp"
#include "rankdiff/analysis/measure/merged_statistics.hpp"
#include "rankdiff/analysis/measure/tensor_job.hpp"
#include "rankdiff/tensor/row_matrix.hpp"

namespace rankdiff {

// How the shards along one parallel axis make one tensor. The digit is a dimension of the rows.
// With `column_halves`, each shard's row is a slice of a gate followed by a slice of the projection that it gates.
enum class Join : uint8_t {
  replica,
  sum,
  rows_0,
  rows_1,
  halves_0,
  halves_1,
  zigzag_0,
  zigzag_1,
  columns,
  column_halves
};

// One hypothesis about how a slot's members make one tensor. A rank's record does not tell which one holds.
struct RowArrangement {
  Join pieces = Join::replica;  // the slots that are pooled into one operand, as q, k and v are
  Join outer = Join::replica;   // cp; for an expert's parameters, ep
  Join inner = Join::replica;   // tp
  Join data = Join::replica;    // for a parameter's tensors: dp, cp and the micro-batches

  bool uses_join(Join join) const { return pieces == join || outer == join || inner == join; }
};

// A tensor for each micro-batch of a work item; nothing where the micro-batch lacks the slot.
using MicroBatchRows = std::vector<std::optional<RowMatrix>>;

// Whether the slot holds a tensor of a parameter's shape, which does not depend on the order of the samples.
bool is_parameter_shaped(Section section);

// Reads the rows of one operand, and assembles them under a hypothesis.
class RowAssembler {
 public:
  // With `splits_elements`, each element of a stored matrix is a row, as token ids need.
  RowAssembler(const ComparisonInput& input, Side side, const Operand& operand, const Node& node, Section section,
               const DumpDirectories& directories, bool splits_elements);

  // Whether every member has sketches or elements.
  bool has_rows() const { return has_rows_; }
  bool is_sharded_over_model() const { return axes_[outer_level].size > 1 || axes_[inner_level].size > 1; }
  bool varies_over_micro_batches() const { return varies_over_micro_batches_; }

  // For a parameter-shaped slot: whether ranks that hold the same elements hold different values.
  bool has_different_data_replicas() const;

  // The likeliest first.
  std::vector<RowArrangement> list_arrangements() const;

  // The number of elements in all micro-batches together, and in the first one.
  std::array<int64_t, 2> count_elements(const RowArrangement& arrangement) const;

  // Whether `arrangement` concatenates shards that are equal.
  bool concatenates_replicas(const RowArrangement& arrangement) const;

  // How many different tensors the replicas hold.
  int count_variants(const RowArrangement& arrangement) const;

  // Of replicas that differ, uses those of index `variant`. Multiplies each micro-batch by its entry in `factors`,
  // unless that is empty. A parameter-shaped slot gives one tensor. Returns an empty list if the shapes do not fit.
  MicroBatchRows assemble_rows(const RowArrangement& arrangement, int variant, std::span<const float> factors) const;

  // The statistics of all micro-batches' tensors together; a sum has no extremes and no Norm.
  MergedStatistics merge_statistics(const RowArrangement& arrangement, std::span<const float> factors) const;

  // The sorted ranks whose values `variant` stands for.
  std::vector<int> list_variant_ranks(const RowArrangement& arrangement, int variant) const;

 private:
  enum Level : uint8_t { micro_batch_level, piece_level, outer_level, inner_level, data_level };
  struct Shard {
    std::array<int32_t, data_level> index{};  // by Level
    const Value* value = nullptr;
    int32_t rank = 0, micro_batch_index = 0;
  };
  using Shards = std::span<const Shard>;
  struct AxisInfo {
    size_t size = 1;
    bool varies = false;
  };

  static std::vector<Shards> split_shards(Shards shards, int level);
  static Join get_join(const RowArrangement& arrangement, int level);
  static std::vector<std::vector<Shards>> group_equal_replicas(Shards shards, int level);
  std::vector<Shards> select_parts(Shards shards, int level, const RowArrangement& arrangement, int variant) const;
  template <class Visit>
  void visit_leaves(Shards shards, int level, const RowArrangement& arrangement, int variant, Visit&& visit) const;
  void inspect_axes(Shards shards, int level);
  void read_shard(const Shard& shard, const RowArrangement& arrangement, std::optional<RowMatrix>& matrix) const;
  std::optional<RowMatrix> assemble_level(Shards shards, int level, const RowArrangement& arrangement, int variant,
                                          std::span<const float> factors) const;

  const DumpDirectories& directories_;
  Side side_;
  int step_;
  Section section_;
  bool splits_elements_;
  size_t micro_batch_count_;
  std::vector<Shard> shards_;  // sorted by `index`, then rank
  std::array<AxisInfo, data_level + 1> axes_{};
  bool has_rows_ = true, has_pieces_ = false, varies_over_micro_batches_ = false;
};

}  // namespace rankdiff
