#include "rankdiff/analysis/align/row_assembly.hpp"

#include <algorithm>
#include <bit>
#include <ranges>

#include "analysis/align/stored_rows.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/trace/row_location.hpp"

namespace rankdiff {
namespace {

// May move from the first of `shards`.
std::optional<RowMatrix> join_row_shards(std::span<RowMatrix> shards, Join join) {
  if (shards.size() == 1) return std::move(shards[0]);
  switch (join) {
    case Join::rows_0:
    case Join::rows_1:
      return concatenate_rows(shards, join == Join::rows_1, ShardOrder::contiguous);
    case Join::zigzag_0:
    case Join::zigzag_1:
      return concatenate_rows(shards, join == Join::zigzag_1, ShardOrder::zigzag);
    case Join::halves_0:
    case Join::halves_1:
      return concatenate_rows(shards, join == Join::halves_1, ShardOrder::halves);
    default:
      break;
  }
  for (const RowMatrix& shard : shards | std::views::drop(1)) {
    if (shard.row_shape != shards[0].row_shape) return std::nullopt;
    if (join == Join::columns || join == Join::column_halves) {
      append_columns(shard, shards[0]);
    } else if (shard.column_count == shards[0].column_count) {
      add_rows(shard, 1, shards[0]);
    } else {
      return std::nullopt;
    }
  }
  return std::move(shards[0]);
}

uint64_t hash_shards(auto shards) {
  uint64_t hash = 0;
  for (const auto& shard : shards) hash = combine_hashes(hash, hash_contents(*shard.value));
  return hash;
}

bool has_different_parts(const auto& parts) {
  if (parts.size() < 2) return false;
  const uint64_t first_hash = hash_shards(parts[0]);
  return std::ranges::any_of(parts | std::views::drop(1), [&](auto part) { return hash_shards(part) != first_hash; });
}

int64_t get_piece_begin(const Value& value) { return get_row_location(value.file).value_or(RowLocation{}).piece_begin; }

int64_t count_held_elements(const Value& value) {
  const RowLocation location = get_row_location(value.file).value_or(RowLocation{});
  return location.is_piece() ? location.piece_end - location.piece_begin : value.get_element_count();
}

}  // namespace

bool is_parameter_shaped(Section section) { return section != Section::input && section != Section::output; }

RowAssembler::RowAssembler(const ComparisonInput& input, Side side, const Operand& operand, const Node& node,
                           Section section, const DumpDirectories& directories, bool splits_elements)
    : directories_(directories),
      side_(side),
      step_(input.step),
      section_(section),
      splits_elements_(splits_elements),
      micro_batch_count_(is_parameter_shaped(section) ? 1 : input.runs[side].micro_batch_keys.size()) {
  const Layout& layout = input.get_layout(side);
  const size_t key_count = input.runs[side].micro_batch_keys.size();
  const uint32_t row_size = operand.grid.get_members_per_micro_batch();
  shards_.reserve(operand.get_members().size());
  for (const auto& [cell, member] : std::views::enumerate(operand.get_members())) {
    if (member.value == nullptr) continue;
    // The experts' grid has one row, which holds all micro-batches of each piece.
    const auto micro_batch_index = static_cast<int32_t>(operand.grid.micro_batch_count == key_count
                                                            ? cell / row_size
                                                            : cell % (row_size / operand.piece_count) /
                                                                  (int64_t{layout.cp} * layout.tp) % key_count);
    const Coordinates coordinates = layout.get_coordinates(member.rank);
    const auto piece = static_cast<int32_t>(operand.get_piece_index(cell));
    Shard shard{
        {micro_batch_index, piece, coordinates.cp, coordinates.tp}, member.value, member.rank, micro_batch_index};
    if (is_parameter_shaped(section)) {
      shard.index = {0, piece, node.in_experts ? layout.get_expert_rank(member.rank) : 0,
                     node.in_experts ? coordinates.tp % layout.etp : coordinates.tp};
    }
    shards_.push_back(shard);
    has_rows_ &=
        member.value->is_tensor() && (get_row_location(member.value->file) || member.value->get_element_count() == 0);
    has_pieces_ |= get_piece_begin(*member.value) >= 0;
  }
  std::ranges::stable_sort(shards_, {}, [](const Shard& shard) { return std::pair(shard.index, shard.rank); });
  varies_over_micro_batches_ = has_different_parts(split_shards(shards_, micro_batch_level));
  for (const Shards micro_batch : split_shards(shards_, micro_batch_level)) inspect_axes(micro_batch, piece_level);
}

std::vector<RowAssembler::Shards> RowAssembler::split_shards(Shards shards, int level) {
  const auto is_same_part = [&](const Shard& first, const Shard& second) {
    return level < data_level && first.index[level] == second.index[level];
  };
  return shards | std::views::chunk_by(is_same_part) | std::ranges::to<std::vector<Shards>>();
}

Join RowAssembler::get_join(const RowArrangement& arrangement, int level) {
  return std::array{Join::rows_0, arrangement.pieces, arrangement.outer, arrangement.inner, arrangement.data}[level];
}

// Groups the parts at `level` that hold the same values, in the order of their first ranks.
std::vector<std::vector<RowAssembler::Shards>> RowAssembler::group_equal_replicas(Shards shards, int level) {
  std::vector<std::vector<Shards>> groups;
  FlatMap<uint64_t, size_t> group_by_hash;
  for (const Shards part : split_shards(shards, level)) {
    const size_t index = group_by_hash.try_emplace(hash_shards(part), groups.size()).first->second;
    if (index == groups.size()) groups.emplace_back();
    groups[index].push_back(part);
  }
  return groups;
}

void RowAssembler::inspect_axes(Shards shards, int level) {
  if (shards.size() == 1) return;
  const std::vector<Shards> parts = split_shards(shards, level);
  axes_[level].size = std::max(axes_[level].size, parts.size());
  axes_[level].varies = axes_[level].varies || has_different_parts(parts);
  if (level == data_level) return;
  for (const Shards part : parts) inspect_axes(part, level + 1);
}

std::vector<RowArrangement> RowAssembler::list_arrangements() const {
  using enum Join;
  // Equal shards are replicas, unless they are constants, such as a bias of zeros.
  const auto list_joins = [&](Level level, std::vector<Join> joins) {
    if (axes_[level].size == 1) return std::vector{replica};
    if (!axes_[level].varies) std::erase(joins, sum);
    joins.insert(axes_[level].varies ? joins.end() : joins.begin(), replica);
    return joins;
  };
  const bool is_parameter = is_parameter_shaped(section_);
  const bool should_be_reduced = section_ == Section::reduced_gradient || section_ == Section::final_gradient;
  std::vector<Join> piece_joins = axes_[piece_level].size > 1 ? std::vector{rows_0, columns} : std::vector{replica};
  // The pieces may be the two copies of a tied weight.
  if (should_be_reduced && axes_[piece_level].size == 2) piece_joins.push_back(sum);
  const std::vector<Join> outer_joins = list_joins(
      outer_level, is_parameter ? std::vector{rows_0} : std::vector{zigzag_0, zigzag_1, rows_0, rows_1, sum});
  std::vector<Join> inner_joins = list_joins(inner_level, {rows_0, columns, rows_1, halves_0, sum});
  const auto has_halves = [](const Shard& shard) { return can_split_rows(*shard.value); };
  if (axes_[inner_level].varies && splits_elements_) {
    inner_joins.push_back(halves_1);
  } else if (axes_[inner_level].varies && std::ranges::all_of(shards_, has_halves)) {
    inner_joins.push_back(column_halves);
  }
  if (shards_[0].value->declared_partial && axes_[inner_level].size > 1) inner_joins = {sum};
  std::vector<Join> data_joins = {section_ == Section::gradient ? sum : replica};
  // Format 1 does not say which elements of a parameter a rank holds.
  if (section_ != Section::gradient && axes_[data_level].size > 1 &&
      get_row_location(shards_[0].value->file).value_or(RowLocation{}).format_version == 1)
    data_joins.push_back(rows_0);
  if (should_be_reduced && axes_[data_level].varies && !has_pieces_) data_joins.push_back(sum);
  std::vector<RowArrangement> arrangements;
  for (const auto [data, pieces, outer, inner] :
       std::views::cartesian_product(data_joins, piece_joins, outer_joins, inner_joins))
    arrangements.push_back({pieces, outer, inner, data});
  return arrangements;
}

// Returns the parts that count: all of them or, of replicas, one. Of a parameter that data parallelism shards, one
// replica of each piece counts.
std::vector<RowAssembler::Shards> RowAssembler::select_parts(Shards shards, int level,
                                                             const RowArrangement& arrangement, int variant) const {
  if (shards.size() == 1) return {shards};
  std::vector<Shards> parts = split_shards(shards, level);
  if (parts.size() == 1 || get_join(arrangement, level) != Join::replica) return parts;
  parts.resize(axes_[level].varies ? 0 : 1);
  if (!parts.empty()) return parts;
  std::map<int64_t, std::vector<Shards>> variants_by_piece;
  for (const std::vector<Shards>& group : group_equal_replicas(shards, level))
    variants_by_piece[level == data_level ? get_piece_begin(*group[0][0].value) : 0].push_back(group[0]);
  for (const std::vector<Shards>& variants : variants_by_piece | std::views::values)
    parts.push_back(variants[std::min<size_t>(variant, variants.size() - 1)]);
  return parts;
}

// Calls visit(shard, is_summed) for each shard that counts. `is_summed` is true for all terms of a sum but the first.
template <class Visit>
void RowAssembler::visit_leaves(Shards shards, int level, const RowArrangement& arrangement, int variant,
                                Visit&& visit) const {
  const auto descend = [&](this auto&& self, Shards part, int depth, bool is_summed) -> void {
    if (part.size() == 1) return visit(part[0], is_summed);
    if (depth < data_level && axes_[depth].size == 1 && depth > micro_batch_level)
      return self(part, depth + 1, is_summed);
    for (const auto& [index, inner] : std::views::enumerate(select_parts(part, depth, arrangement, variant)))
      self(inner, depth + 1, is_summed || (index > 0 && get_join(arrangement, depth) == Join::sum));
  };
  descend(shards, level, false);
}

std::array<int64_t, 2> RowAssembler::count_elements(const RowArrangement& arrangement) const {
  std::array<int64_t, 2> counts{};
  visit_leaves(shards_, micro_batch_level, arrangement, 0, [&](const Shard& shard, bool is_summed) {
    const int64_t count = is_summed ? 0 : count_held_elements(*shard.value);
    counts[0] += count;
    counts[1] += shard.index[micro_batch_level] == shards_[0].index[micro_batch_level] ? count : 0;
  });
  return counts;
}

bool RowAssembler::has_different_data_replicas() const {
  const RowArrangement all_shards = {Join::rows_0, Join::rows_0, Join::rows_0, Join::replica};
  return axes_[data_level].varies && count_variants(all_shards) > 1;
}

bool RowAssembler::concatenates_replicas(const RowArrangement& arrangement) const {
  return std::ranges::any_of(std::array{outer_level, inner_level}, [&](Level level) {
    return axes_[level].size > 1 && !axes_[level].varies && get_join(arrangement, level) != Join::replica;
  });
}

int RowAssembler::count_variants(const RowArrangement& arrangement) const {
  const auto count_below = [&](this auto&& self, Shards shards, int level) -> size_t {
    if (shards.size() == 1) return 1;
    size_t count = 1;
    if (axes_[level].varies && get_join(arrangement, level) == Join::replica) {
      std::map<int64_t, size_t> counts_by_piece;
      for (const std::vector<Shards>& group : group_equal_replicas(shards, level))
        count = std::max(count, ++counts_by_piece[level == data_level ? get_piece_begin(*group[0][0].value) : 0]);
    }
    for (const Shards part : split_shards(shards, level)) count = std::max(count, self(part, level + 1));
    return count;
  };
  return std::ranges::any_of(axes_, &AxisInfo::varies) ? static_cast<int>(count_below(shards_, micro_batch_level)) : 1;
}

std::vector<int> RowAssembler::list_variant_ranks(const RowArrangement& arrangement, int variant) const {
  FlatSet<uint64_t> hashes;
  visit_leaves(shards_, micro_batch_level, arrangement, variant,
               [&](const Shard& shard, bool) { hashes.insert(hash_contents(*shard.value)); });
  // What another variant holds too does not set this one apart.
  visit_leaves(shards_, micro_batch_level, arrangement, variant == 0 ? 1 : 0,
               [&](const Shard& shard, bool) { hashes.erase(hash_contents(*shard.value)); });
  std::vector<int> ranks;
  for (const Shard& shard : shards_) {
    if (hashes.contains(hash_contents(*shard.value))) ranks.push_back(shard.rank);
  }
  std::ranges::sort(ranks);
  ranks.erase(std::ranges::unique(ranks).begin(), ranks.end());
  return ranks;
}

void RowAssembler::read_shard(const Shard& shard, const RowArrangement& arrangement,
                              std::optional<RowMatrix>& matrix) const {
  const RowUnit unit = arrangement.inner == Join::column_halves ? RowUnit::half_row
                       : splits_elements_                       ? RowUnit::element
                                                                : RowUnit::row;
  add_stored_rows(*shard.value, {&directories_, side_, step_, shard.rank}, unit, matrix);
}

std::optional<RowMatrix> RowAssembler::assemble_level(Shards shards, int level, const RowArrangement& arrangement,
                                                      int variant, std::span<const float> factors) const {
  std::optional<RowMatrix> whole;
  const bool has_half_rows = arrangement.inner == Join::column_halves;
  if (shards.size() == 1) {
    read_shard(shards[0], arrangement, whole);
    if (!factors.empty()) scale_rows(factors[shards[0].micro_batch_index], *whole);
    return has_half_rows && level <= inner_level ? merge_consecutive_rows(*whole, 2) : std::move(whole);
  }
  if (level < inner_level && axes_[level].size == 1)
    return assemble_level(shards, level + 1, arrangement, variant, factors);
  const Join join = get_join(arrangement, level);
  const std::vector<Shards> parts = select_parts(shards, level, arrangement, variant);
  if (level == data_level && join == Join::replica) {
    for (const Shards part : parts) {
      if (part[0].value->list != parts[0][0].value->list) return std::nullopt;
      read_shard(part[0], arrangement, whole);
    }
  } else {
    std::vector<RowMatrix> matrices;
    matrices.reserve(join == Join::sum ? 2 : parts.size());
    for (const Shards part : parts) {
      std::optional<RowMatrix> matrix = assemble_level(part, level + 1, arrangement, variant, factors);
      if (!matrix) return std::nullopt;
      if (matrix->get_row_count() > 0 || (matrices.empty() && part.data() == parts.back().data()))
        matrices.push_back(std::move(*matrix));
      // A sum over all micro-batches has many terms, so they are added one by one.
      if (join != Join::sum || matrices.size() < 2) continue;
      matrix = join_row_shards(matrices, join);
      if (!matrix) return std::nullopt;
      matrices.clear();
      matrices.push_back(std::move(*matrix));
    }
    whole = join_row_shards(matrices, join);
    if (whole && has_half_rows && level == inner_level) whole = merge_consecutive_rows(*whole, 2);
  }
  if (whole && join == Join::replica && !has_pieces_ && split_shards(shards, level).size() > 1)
    std::ranges::fill(whole->ranks, RowMatrix::several_ranks);
  return whole;
}

MicroBatchRows RowAssembler::assemble_rows(const RowArrangement& arrangement, int variant,
                                           std::span<const float> factors) const {
  MicroBatchRows tensors(micro_batch_count_);
  for (const Shards shards : split_shards(shards_, micro_batch_level)) {
    std::optional<RowMatrix>& tensor = tensors[shards[0].index[micro_batch_level]];
    tensor = assemble_level(shards, piece_level, arrangement, variant, factors);
    if (!tensor) return {};
  }
  return tensors;
}

MergedStatistics RowAssembler::merge_statistics(const RowArrangement& arrangement,
                                                std::span<const float> factors) const {
  MergedStatistics merged{.stats = {-INFINITY, INFINITY, 0, 0}, .known_fields = shards_[0].value->known_fields};
  const auto keep_nan = [](double a, double b, double otherwise) {
    return std::isnan(a + b) && !(std::isinf(a) && std::isinf(b)) ? NAN : otherwise;
  };
  visit_leaves(shards_, micro_batch_level, arrangement, 0, [&](const Shard& shard, bool is_summed) {
    const auto count = static_cast<double>(count_held_elements(*shard.value));
    if (count == 0) return;
    const double factor = factors.empty() ? 1 : factors[shard.micro_batch_index];
    const Statistics& part = shard.value->stats;
    Statistics& total = merged.stats;
    total = {keep_nan(total.max, part.max, std::max(total.max, part.max * factor)),
             keep_nan(total.min, part.min, std::min(total.min, part.min * factor)),
             total.mean + part.mean * count * factor, std::hypot(total.norm, part.norm * factor)};
    merged.element_count += is_summed ? 0 : count;
    merged.is_sum |= is_summed;
  });
  merged.stats.mean /= std::max(merged.element_count, 1.0);
  if (merged.is_sum) merged.known_fields &= known_mean;
  const auto get_placement = [&](int level) {
    const Join join = get_join(arrangement, level);
    if (axes_[level].size == 1) return Placement::single;
    if (join == Join::sum) return Placement::partial;
    return join != Join::replica || (level == data_level && has_pieces_) ? Placement::sharded : Placement::replicated;
  };
  merged.tp_placement = get_placement(inner_level);
  // Partial outranks sharded, which outranks replicated.
  merged.placement =
      std::max({merged.tp_placement, get_placement(outer_level), get_placement(data_level),
                split_shards(shards_, micro_batch_level).size() > 1 ? Placement::sharded : Placement::single});
  return merged;
}

}  // namespace rankdiff
