#include "analysis/align/shards.hpp"

#include <algorithm>

#include "rankdiff/analysis/measure/evidence.hpp"
#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

// Accumulator for `fold`: views into the mapped files, each at its offset in the full tensor.
struct ShardAccumulator {
  Assembly assembly;
  std::array<int, 3> dimensions{};  // by axis: the tensor dimension that it splits
  bool is_compatible = true;

  void join(ShardAccumulator shard, Axis axis) {
    is_compatible =
        is_compatible && shard.is_compatible && append_assembly(assembly, std::move(shard.assembly), dimensions[axis]);
  }
  void add(ShardAccumulator part) {
    is_compatible = is_compatible && part.is_compatible && assembly.shape == part.assembly.shape;
    std::ranges::move(part.assembly.pieces, std::back_inserter(assembly.pieces));
  }
};

TensorView broadcast_over_rows(TensorView vector, const Extents& shape) {
  if (vector.shape.back() != shape.back())
    fail("cannot add a bias of {} elements to a tensor of shape {}: the last dimension differs", vector.shape.back(),
         format_extents(shape));
  vector.strides.insert(vector.strides.begin(), shape.size() - 1, 0);
  vector.shape = shape;
  return vector;
}

Assembly get_assembly_or_fail(ShardAccumulator assembled) {
  if (!assembled.is_compatible)
    fail("cannot combine the ranks' shards of a tensor: one is incompatible with shape {}",
         format_extents(assembled.assembly.shape));
  return std::move(assembled.assembly);
}

}  // namespace

MappedShards::MappedShards(const TensorJob& job, Side side, const DumpDirectories& directories)
    : tensor_(job.sides[side]), gated_width_(job.gated_widths[side]) {
  for (const ShardFile& file : tensor_.files) {
    files_.push_back(open_shard(file, side, job.step, directories));
    if (!is_empty(file.bias) && !get_list(file.shape).empty())
      biases_.emplace(files_.size() - 1,
                      open_shard({file.bias, intern_list(get_list(file.shape).last(1)), file.rank, file.dtype}, side,
                                 job.step, directories));
    if (file.replica_of >= 0) continue;
    for (const Axis axis : all_axes) part_counts_[axis] = std::max<int64_t>(part_counts_[axis], file.index[axis] + 1);
  }
}

void MappedShards::transpose_shards() {
  for (Shard& file : files_) {
    TensorView& shard_view = file.view;
    if (shard_view.shape.size() < 2) continue;
    std::swap(shard_view.shape[0], shard_view.shape[1]);
    std::swap(shard_view.strides[0], shard_view.strides[1]);
  }
  uneven_dimension_ = -1;
}

std::optional<ShardShape> MappedShards::compute_shard_shape() {
  ShardShape shard_shape{get_view(0).shape};
  for (const Axis axis : all_axes) shard_shape.parts[axis] = is_split(axis) ? part_counts_[axis] : 1;
  for (size_t i = 1; i < files_.size(); ++i) {
    const Extents& other = get_view(i).shape;
    if (other.size() != shard_shape.sizes.size()) return std::nullopt;
    for (int d = 0; d < std::ssize(other); ++d) {
      if (other[d] == get_view(0).shape[d]) continue;
      if (!is_split(get_uneven_axis()) || (uneven_dimension_ >= 0 && uneven_dimension_ != d)) return std::nullopt;
      uneven_dimension_ = d;
    }
  }
  if (uneven_dimension_ < 0) return shard_shape;
  shard_shape.parts[get_uneven_axis()] = 1;
  shard_shape.sizes[uneven_dimension_] = 0;
  for (size_t i = 0; i < files_.size(); ++i) {
    const ShardFile& file = tensor_.files[i];
    if (file.replica_of < 0 && file.index[get_uneven_axis() == micro_batch_axis ? outer_axis : micro_batch_axis] == 0 &&
        file.index[inner_axis] == 0)
      shard_shape.sizes[uneven_dimension_] += get_view(i).shape[uneven_dimension_];
  }
  return shard_shape;
}

std::vector<Assembly> MappedShards::assemble_micro_batches(const Arrangement& arrangement, int replica_index) const {
  const auto can_split_in_half = [&](Axis axis) {
    const bool shares_dimension =
        axis == outer_axis && arrangement.dimensions[inner_axis] == arrangement.dimensions[axis];
    return is_split(axis) && std::ranges::all_of(files_, [&](const Shard& shard) {
             return shard.view.shape[arrangement.dimensions[axis]] * (shares_dimension ? part_counts_[inner_axis] : 1) %
                        2 ==
                    0;
           });
  };
  const bool zigzag =
      tensor_.is_zigzag && !arrangement.other_cp_order && uneven_dimension_ < 0 && can_split_in_half(outer_axis);
  const bool has_gated_halves =
      is_split(inner_axis) &&
      (get_view(0).shape[arrangement.dimensions[inner_axis]] == gated_width_) != arrangement.other_tp_order &&
      can_split_in_half(inner_axis);
  std::map<std::pair<int, int>, Assembly> rows;  // by micro-batch and outer index (0 for zigzag shards)
  for (int i = 0; i < std::ssize(files_); ++i) {
    const ShardFile& file = tensor_.files[i];
    if (file.replica_of >= 0) continue;
    std::vector<ShardSpec> partitions;
    const auto add_partition = [&](Axis axis, ShardSpec::Order order) {
      partitions.push_back(
          {arrangement.dimensions[axis], static_cast<int>(part_counts_[axis]), file.index[axis], order});
    };
    if (zigzag) add_partition(outer_axis, ShardSpec::Order::zigzag);
    if (is_split(inner_axis))
      add_partition(inner_axis, has_gated_halves ? ShardSpec::Order::halves : ShardSpec::Order::contiguous);
    const int source = replica_index >= 0 && tensor_.files[replica_index].replica_of == i ? replica_index : i;
    Assembly& row = rows[{file.index[micro_batch_axis], zigzag ? 0 : file.index[outer_axis]}];
    add_shard(row, get_view(source), partitions, source, files_[source].sketch);
    if (const auto bias = biases_.find(source); bias != biases_.end())
      add_shard(row, broadcast_over_rows(bias->second.view, get_view(source).shape), partitions, source);
  }
  std::vector<std::optional<ShardAccumulator>> parts(part_counts_[micro_batch_axis]);
  for (auto& [row_key, row] : rows)
    merge_piece<ShardAccumulator>(parts[row_key.first], ShardAccumulator{std::move(row), arrangement.dimensions},
                                  outer_axis, arrangement.dimensions[outer_axis] < 0);
  std::vector<Assembly> micro_batches;
  for (std::optional<ShardAccumulator>& micro_batch : parts) {
    if (!micro_batch || !micro_batch->is_compatible) return {};
    micro_batches.push_back(set_scale_and_dtype(std::move(micro_batch->assembly)));
  }
  return micro_batches;
}

Assembly MappedShards::assemble_tensor(Arrangement arrangement, int replica_index) const {
  if (uneven_dimension_ >= 0) arrangement.dimensions[get_uneven_axis()] = uneven_dimension_;
  std::optional<ShardAccumulator> assembled;
  for (Assembly& micro_batch : assemble_micro_batches(arrangement, replica_index))
    merge_piece<ShardAccumulator>(assembled, ShardAccumulator{std::move(micro_batch), arrangement.dimensions},
                                  micro_batch_axis, arrangement.dimensions[micro_batch_axis] < 0);
  return get_assembly_or_fail(std::move(assembled).value_or(ShardAccumulator{make_assembly(get_view(0)), {}, false}));
}

Assembly MappedShards::concatenate_files() const {
  std::optional<ShardAccumulator> assembled;
  for (int i = 0; i < std::ssize(files_); ++i) {
    TensorView shard_view = get_view(i);
    if (shard_view.shape.empty()) shard_view = *reshape_view(shard_view, {1});
    merge_piece<ShardAccumulator>(assembled, ShardAccumulator{make_assembly(shard_view, i, files_[i].sketch)},
                                  inner_axis, false);
  }
  return set_scale_and_dtype(get_assembly_or_fail(std::move(*assembled)));
}

Assembly MappedShards::set_scale_and_dtype(Assembly assembled) const {
  assembled.scale = tensor_.scale;
  assembled.computed_dtype = tensor_.dtype;
  return assembled;
}

}  // namespace rankdiff
