#include "rankdiff/analysis/result/tabulate.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "rankdiff/analysis/classify/coverage.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/trace/stack.hpp"

namespace rankdiff {
namespace {

// The same few names, shapes and stacks recur in every work item, so each thread caches their formatted text.
struct TextCache {
  FlatMap<uint64_t, Symbol> names;
  FlatMap<Symbol, Symbol> shapes, ranks, sources;
  FlatMap<uint64_t, Symbol> scalars;
  const Rules* rules = nullptr;

  Symbol get_name_pattern(CallName call) {
    call.counter = std::min(call.counter, 0);
    return get_or_compute(names, call.get_key(), [&] { return intern(rankdiff::get_name_pattern(call)); });
  }
  Symbol get_rank_ranges(Symbol list) {
    return get_or_compute(ranks, list, [&] {
      return intern(format_ranges(std::vector<int>(get_list(list).begin(), get_list(list).end())));
    });
  }
  Symbol get_source_line(Symbol stack) {
    return get_or_compute(sources, stack,
                          [&] { return intern(rankdiff::get_source_line(get_text(stack), rules->library_frames)); });
  }
  Symbol get_value_text(const Value& value) {
    if (value.is_tensor())
      return get_or_compute(shapes, value.list, [&] { return intern(format_list(value.get_shape())); });
    const uint64_t key =
        combine_hashes(std::bit_cast<uint64_t>(value.stats.max), value.list, value.detail, value.dtype, value.kind);
    return get_or_compute(scalars, key, [&] { return intern(format_scalar(value)); });
  }
};

Statistics mask_unrecorded_statistics(const Statistics& stats, uint8_t known) {
  const auto get_if_known = [&](KnownField statistic, double value) { return (known & statistic) != 0 ? value : NAN; };
  return {get_if_known(known_extremes, stats.max), get_if_known(known_extremes, stats.min),
          get_if_known(known_mean, stats.mean), get_if_known(known_norm, stats.norm)};
}

std::array<double, 4> to_statistics_array(const Statistics& stats) {
  return {stats.max, stats.min, stats.mean, stats.norm};
}

class TableBuilder {
 public:
  TableBuilder(const Match& match, const Measurements& measurements, const Classification& classification,
               TextCache& text_cache)
      : match_(match), measurements_(measurements), classification_(classification), text_cache_(text_cache) {}

  Tables build_rows() {
    tables_.nodes.reserve(match_.rows.size());
    tables_.slots.reserve(match_.links.size());
    for (int32_t row = 0; row < std::ssize(match_.rows); ++row) add_node(row);
    for (const Side side : match_.input->get_sides()) add_links(side);
    std::ranges::stable_sort(tables_.links, {}, &LinkRow::node);
    return std::move(tables_);
  }

 private:
  // Returns msprobe's overflow level, except that masks, ignored buffers and integer tensors do not count.
  Overflow classify_overflow(int32_t row, Side side) const {
    constexpr double max_norm_growth = 100, max_mask_value = -1e4;
    std::array<bool, 2> has_overflow{};
    std::array<double, 2> largest_norm{};
    for (const Link& link : match_.get_links(row)) {
      if (link.is_ignored || link.section == Section::parameter || !link.operands[side].exists() ||
          !link.operands[side].get_value().is_float_tensor())
        continue;
      const bool is_output = is_result(link.section);
      if (classification_.slots[match_.get_index(link)].reason != Reason::within_tolerance) {
        has_overflow[is_output] |= std::ranges::any_of(link.operands[side].get_members(), [](const Member& member) {
          return member.value != nullptr && member.value->has_overflow();
        });
      }
      const Statistics& stats = measurements_[match_.get_index(link)].statistics[side].stats;
      const bool is_masked = stats.min <= max_mask_value && -stats.min > max_norm_growth * std::abs(stats.max);
      if (std::isfinite(stats.norm) && !(is_output && is_masked))
        largest_norm[is_output] = std::max(largest_norm[is_output], stats.norm);
    }
    if (has_overflow[1]) return has_overflow[0] ? Overflow::high : Overflow::critical;
    if (has_overflow[0]) return Overflow::medium;
    return largest_norm[0] > 0 && largest_norm[1] > max_norm_growth * largest_norm[0] ? Overflow::high : Overflow::none;
  }

  void add_node(int32_t row) {
    const RowVerdict& row_verdict = classification_.rows[row];
    const MicroBatchKey micro_batch_key = match_.get_run(target_side).micro_batch_keys[0];
    NodeRow& output_row = tables_.nodes.emplace_back();
    output_row.parent = match_.rows[row].parent;
    output_row.first_slot = match_.row_links[row].first;
    output_row.slot_count = match_.get_links(row).size();
    output_row.step = match_.input->step;
    output_row.replica = micro_batch_key.replica;
    output_row.micro_step = micro_batch_key.micro_batch;
    output_row.status = row_verdict.status;
    output_row.cause = row_verdict.cause;
    output_row.reason = row_verdict.reason;
    output_row.precision_index = get_precision_index(row_verdict.status);
    output_row.basis = match_.row_links[row].basis;
    output_row.absence = classify_absence(match_, classification_, row);
    const MergedNode* node = match_.get_node(row);
    output_row.direction = (node != nullptr ? node : match_.get_node(row + 1))->in_backward ||
                                   micro_batch_key.micro_batch == after_micro_batches
                               ? Direction::backward
                               : Direction::forward;
    if (node == nullptr) return fill_collection_row(row, output_row);
    output_row.kind = node->get_kind();
    output_row.module = node->path;
    output_row.source = text_cache_.get_source_line(node->stack);
    for (const Side side : {target_side, golden_side}) {
      const MergedNode* side_node = match_.get_node(row, side);
      if (side_node == nullptr) continue;
      output_row.sides[side] = {text_cache_.get_name_pattern(side_node->name), side_node->name.counter,
                                text_cache_.get_rank_ranges(side_node->ranks), side_node->stack,
                                classify_overflow(row, side)};
    }
    if (const MergedNode* golden = match_.get_node(row, golden_side)) {
      output_row.golden_parent = golden->parent != no_node ? match_.row_by_node[golden_side][golden->parent]
                                 : output_row.parent != no_row && match_.get_node(match_.rows[row].parent) == nullptr
                                     ? output_row.parent
                                     : no_row;
    }
    if (match_.rows[row].target != no_node) {
      output_row.recorded_name = node->recorded_stem == node->name.stem
                                     ? output_row.sides[target_side].name
                                     : text_cache_.get_name_pattern({node->recorded_stem, node->name.counter,
                                                                     node->get_kind(), node->name.backward});
      if (row_verdict.status == Status::error || row_verdict.status == Status::warning)
        output_row.blamed_ranks =
            text_cache_.get_rank_ranges(is_empty(row_verdict.faulty_ranks) ? node->ranks : row_verdict.faulty_ranks);
    }
    for (const Link& slot : match_.get_links(row)) add_slot(slot, output_row);
  }

  void fill_collection_row(int32_t row, NodeRow& output_row) {
    output_row.kind = NodeKind::collection;
    for (int32_t child = row + 1; child < match_.rows[row].end; ++child) {
      for (const Side side : {target_side, golden_side}) {
        if (match_.rows[child].get_node(side) != no_node)
          output_row.sides[side] = {collection_name_, collection_count_};
      }
    }
    ++collection_count_;
  }

  void add_slot(const Link& slot, NodeRow& node) {
    const uint32_t index = match_.get_index(slot);
    const Measurement& measurement = measurements_[index];
    const SlotVerdict& verdict = classification_.slots[index];
    SlotRow& output_row = tables_.slots.emplace_back();
    output_row.node = slot.row;
    output_row.name = slot.name;
    output_row.section = slot.section;
    output_row.kind = slot.get_value().kind;
    output_row.status = verdict.status;
    output_row.reason = verdict.reason;
    output_row.error = measurement.error;
    output_row.tolerance = measurement.tolerance;
    for (const Side side : {target_side, golden_side}) {
      if (slot.operands[side].exists()) output_row.sides[side] = make_slot_side(slot, side, index);
    }
    if (slot.is_paired()) {
      const auto target = to_statistics_array(output_row.sides[target_side].stats),
                 golden = to_statistics_array(output_row.sides[golden_side].stats);
      for (size_t i = 0; i < target.size(); ++i) {
        const double difference = target[i] / measurement.scale - golden[i];
        output_row.difference[i] = static_cast<float>(difference);
        output_row.relative[i] = static_cast<float>(difference == 0 ? 0 : std::abs(difference / golden[i]));
      }
    }
    if (const TensorOutcome* outcome = measurements_.elements.find(index)) {
      const bool has_wrong_order =
          verdict.status != Status::pass && (outcome->fits_other_tp_order || outcome->fits_other_cp_order);
      tables_.tensors.push_back(has_wrong_order ? outcome->layout_order_row : outcome->row);
      tables_.tensors.back().slot = index;
      for (const TokenError& token : outcome->tokens) {
        if (slot.section == Section::output)
          tables_.tokens.push_back({index, token.position, token.relative_l2, token.log_probability_difference});
      }
    }
    if (is_judged(verdict.status) && verdict.reason != Reason::drift && measurement.tolerance > 0 &&
        !(measurement.error / measurement.tolerance <= node.error / node.tolerance)) {
      node.error = measurement.error;
      node.tolerance = measurement.tolerance;
    }
  }

  SlotSide make_slot_side(const Link& slot, Side side, uint32_t index) {
    const Operand& operand = slot.operands[side];
    const MergedStatistics& merged_statistics = measurements_[index].statistics[side];
    const Value& value = operand.get_value();
    const auto is_different = [&](const Member& member) {
      return member.value != nullptr && !are_identical(*member.value, value);
    };
    if (operand.grid.size() > 1 && value.known_fields != 0 &&
        std::ranges::any_of(operand.get_members(), is_different)) {
      for (const Member& member : operand.get_members()) {
        if (member.value == nullptr) continue;
        RankValueRow& rank_value =
            tables_.rank_values.emplace_back(RankValueRow{.slot = index, .rank = member.rank, .side = side});
        std::ranges::copy(
            to_statistics_array(mask_unrecorded_statistics(member.value->stats, member.value->known_fields)),
            rank_value.stats.begin());
      }
    }
    const OptionalBool requires_grad = !value.records_requires_grad ? OptionalBool::unrecorded
                                       : value.requires_grad        ? OptionalBool::yes
                                                                    : OptionalBool::no;
    const auto known = static_cast<uint8_t>(merged_statistics.known_fields & ~known_checksum);
    return {mask_unrecorded_statistics(merged_statistics.stats, known),
            static_cast<int64_t>(std::min(merged_statistics.element_count, 0x1p62)),
            text_cache_.get_value_text(value),
            merged_statistics.placement,
            merged_statistics.tp_placement,
            value.dtype,
            requires_grad,
            known};
  }

  void add_links(Side side) {
    const Symbol default_group_name = intern("all");
    for (const Message& message : match_.get_run(side).graph.messages) {
      const auto endpoints = get_list(message.channel);
      const Symbol channel = message.is_point_to_point() ? intern(fmt::format("{}>{}", endpoints[0], endpoints[1]))
                             : endpoints.empty()         ? default_group_name
                                                         : text_cache_.get_rank_ranges(message.channel);
      tables_.links.push_back({static_cast<uint32_t>(match_.row_by_node[side][message.node]), message.rank, channel,
                               message.sequence, message.root, message.operation, side});
      // The slots of a batched transfer are ignored, because they include receive buffers.
      Overflow& overflow = tables_.nodes[tables_.links.back().node].sides[side].overflow;
      if (message.operation == Operation::send && message.sent.has_overflow() && overflow == Overflow::none)
        overflow = Overflow::medium;
    }
  }

  const Match& match_;
  const Measurements& measurements_;
  const Classification& classification_;
  TextCache& text_cache_;
  Tables tables_;
  const Symbol collection_name_ = intern("Apis_Between_Modules.{}");
  int32_t collection_count_ = 0;
};

}  // namespace

Tables build_tables(const Match& match, const Measurements& measurements, const Classification& classification) {
  thread_local TextCache text_cache;
  if (std::exchange(text_cache.rules, match.input->rules) != match.input->rules) text_cache.sources.clear();
  return TableBuilder(match, measurements, classification, text_cache).build_rows();
}

}  // namespace rankdiff
