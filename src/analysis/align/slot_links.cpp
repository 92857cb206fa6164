#include "analysis/align/slot_links.hpp"

#include <algorithm>

#include "rankdiff/graph/match/similarity.hpp"
#include "rankdiff/trace/rule_finder.hpp"

namespace rankdiff {
namespace {

class SlotLinker {
 public:
  explicit SlotLinker(Match& match)
      : match_(match), bundles_(create_bundles(match)), ignore_rules_(match.input->rules->ignore, match.input->step) {
    for (const Side side : match.input->get_sides()) {
      match.link_by_slot[side].assign(match.get_run(side).graph.table.slots.size(), no_link);
      for (const Bundle& bundle : bundles_) {
        for (const SlotOfNode& piece : bundle.pieces[side]) bundle_by_slot_[side][piece.slot] = &bundle;
      }
    }
    for (const Fusion& fusion : match.nodes.fusions) {
      fused_[fusion.fused_side].insert(fusion.fused_module);
      fused_[get_other_side(fusion.fused_side)].insert(fusion.components.begin(), fusion.components.end());
    }
  }

  void link_all_rows() {
    match_.row_links.resize(match_.rows.size());
    match_.links.reserve(match_.get_run(target_side).graph.table.slots.size() * 9 / 8);
    for (int32_t row = 0; row < std::ssize(match_.rows); ++row) link_row(row);
    index_links();
    if (match_.input->has_golden()) complete_gradients();
  }

 private:
  struct SlotCandidate {
    SlotOfNode location;
    const MergedSlot* slot = nullptr;
    bool is_linked = false;
  };

  const SlotTable& get_table(Side side) const { return match_.get_run(side).graph.table; }

  Link& add_link(int32_t row, const MergedSlot& slot) {
    Link& link = match_.links.emplace_back();
    link.name = slot.name;
    link.section = slot.section;
    link.row = row;
    return link;
  }

  void attach_slot(Link& link, Side side, SlotCandidate& candidate) {
    link.locations[side] = candidate.location;
    link.operands[side] = match_.get_run(side).get_operand(match_.get_node(link, side), *candidate.slot);
    candidate.is_linked = true;
  }

  void link_candidates(int32_t row, SlotCandidate& target, SlotCandidate& golden) {
    Link& link = add_link(row, *target.slot);
    attach_slot(link, target_side, target);
    attach_slot(link, golden_side, golden);
  }

  void link_row(int32_t row) {
    const Row& nodes = match_.rows[row];
    RowLinks& row_links = match_.row_links[row];
    row_links.first = match_.links.size();
    for (const Side side : {target_side, golden_side}) {
      candidates_[side].clear();
      const int32_t index = nodes.get_node(side);
      // A fused module appears in the row of each component, but its slots belong only to its primary row.
      if (index == no_node || (fused_[side].contains(index) && match_.row_by_node[side][index] != row)) continue;
      for (const MergedSlot& slot : get_table(side).get_slots(*match_.get_node(row, side)))
        candidates_[side].push_back({{index, get_table(side).get_index(slot)}, &slot});
    }
    if (nodes.is_paired()) {
      row_links.basis = match_.nodes.bases[nodes.target];
      row_links.has_same_slot_names = have_same_slot_names();
    }
    if (!bundles_.empty()) link_bundles(row);
    if (nodes.is_paired()) link_paired_row(row);
    for (const Side side : {target_side, golden_side}) {
      for (SlotCandidate& candidate : candidates_[side]) {
        // Skips a value that passes between the components of a fusion and has the name of a pooled boundary slot.
        const auto has_same_name = [&](const Link& link) {
          return link.is_pooled && link.name == candidate.slot->name;
        };
        if (!candidate.is_linked && (bundles_.empty() || std::none_of(match_.links.begin() + row_links.first,
                                                                      match_.links.end(), has_same_name)))
          attach_slot(add_link(row, *candidate.slot), side, candidate);
      }
    }
    finish_row(row);
    if (nodes.is_paired() && !row_links.has_same_slot_names) compensate_returned_bias(row, match_);
  }

  bool have_same_slot_names() const {
    std::array<uint64_t, 2> names{};
    for (const Side side : {target_side, golden_side}) {
      for (const SlotCandidate& candidate : candidates_[side]) {
        if (is_part_of_interface(candidate.slot->section)) names[side] += combine_hashes(candidate.slot->name);
      }
    }
    return names[target_side] == names[golden_side];
  }

  // A bundle's link is in the row of the target's first piece. Other rows get placeholder links.
  void link_bundles(int32_t row) {
    for (const Side side : {target_side, golden_side}) {
      for (SlotCandidate& candidate : candidates_[side]) {
        const Bundle* bundle =
            get_or_default<uint32_t, const Bundle*>(bundle_by_slot_[side], candidate.location.slot, nullptr);
        if (bundle == nullptr) continue;
        const int32_t bundle_row = match_.row_by_node[target_side][bundle->pieces[target_side][0].node];
        candidate.is_linked = true;
        const bool is_first = side == target_side && candidate.location.slot == bundle->pieces[side][0].slot;
        if (bundle_row == row && !is_first) continue;
        Link& link = add_link(row, *candidate.slot);
        if (bundle_row != row) {
          attach_slot(link, side, candidate);
          link.is_placeholder = true;
          match_.row_links[row].is_fused |=
              !bundle->is_flat_gradient && link.section != Section::input && link.section != Section::output;
          continue;
        }
        for (const Side operand_side : {target_side, golden_side}) {
          link.locations[operand_side] = bundle->pieces[operand_side][0];
          link.operands[operand_side] =
              pool_operands(match_.get_run(operand_side), bundle->pieces[operand_side], match_);
        }
        link.name = format_pooled_name(bundle->pieces[target_side]);
        link.is_pooled = true;
        if (bundle->is_flat_gradient) link.section = Section::gradient;
      }
    }
  }

  // Joins the slot names of the first node's pieces, as in `parameters.weight0+weight1`.
  Symbol format_pooled_name(std::span<const SlotOfNode> pieces) const {
    std::string name;
    for (const auto& [node, slot] : pieces) {
      const std::string_view slot_name = get_text(get_table(target_side).slots[slot].name);
      if (node == pieces[0].node)
        name += name.empty() ? std::string(slot_name) : "+" + std::string(slot_name.substr(slot_name.find('.') + 1));
    }
    return intern(name);
  }

  bool holds_original_outputs(int32_t row, Side side) const {
    return match_.get_run(side).properties.is_sketched && match_.get_node(row, side)->is_recomputed;
  }

  void link_paired_row(int32_t row) {
    const Node &target = *match_.get_node(row, target_side), &golden = *match_.get_node(row, golden_side);
    if (fused_[target_side].contains(match_.rows[row].target)) return link_by_name(row, true);
    const bool is_different_api = target.is_api() && target.type != golden.type;
    if (!is_different_api) link_by_name(row, false);
    if (target.is_api() && !is_different_api && target.name.stem == golden.name.stem) return;
    for (const Section section : {Section::output, Section::input}) {
      // Two losses that different APIs compute may have unrelated inputs.
      if (section == Section::input && is_different_api && match_.row_links[row].basis == Basis::flow) return;
      // The inputs of a recorded recomputation are the outputs of its original call.
      if (section == Section::input &&
          (holds_original_outputs(row, target_side) || holds_original_outputs(row, golden_side)))
        return;
      link_by_value(row, section);
    }
  }

  void link_by_name(int32_t row, bool only_weights) {
    std::vector<SlotCandidate>&targets = candidates_[target_side], &goldens = candidates_[golden_side];
    FlatMap<Symbol, size_t> golden_indices;
    for (size_t i = 0; i < targets.size(); ++i) {
      if (only_weights && targets[i].slot->section != Section::parameter) continue;
      size_t j = i;
      if (j >= goldens.size() || goldens[j].slot->name != targets[i].slot->name) {
        for (size_t k = golden_indices.size(); k < goldens.size() && golden_indices.size() == k; ++k)
          golden_indices.emplace(goldens[k].slot->name, k);
        j = get_or_default(golden_indices, targets[i].slot->name, goldens.size());
      }
      if (j < goldens.size() && !targets[i].is_linked && !goldens[j].is_linked)
        link_candidates(row, targets[i], goldens[j]);
    }
  }

  // Pairs slots whose names differ, as when one code base passes a keyword argument or returns a tuple. Slots with
  // similar values are paired, and then the first float tensors of the two calls, which are assumed to be the data.
  void link_by_value(int32_t row, Section section) {
    constexpr size_t max_candidates = 32;
    std::array<boost::container::small_vector<SlotCandidate*, 4>, 2> unlinked;
    std::array<bool, 2> has_first{};
    for (const Side side : {target_side, golden_side}) {
      for (SlotCandidate& candidate : candidates_[side]) {
        if (candidate.is_linked || candidate.slot->section != section ||
            !get_table(side).get_first_value(*candidate.slot).is_float_tensor())
          continue;
        if (unlinked[side].size() < max_candidates) unlinked[side].push_back(&candidate);
      }
      if (unlinked[side].empty()) return;
      has_first[side] =
          unlinked[side][0]->slot == get_table(side).find_first_float_slot(*match_.get_node(row, side), section);
    }
    const auto get_similarity = [&](Side side, const SlotCandidate& candidate) {
      return compute_similarity(get_table(side), *match_.get_node(row, side), candidate.slot);
    };
    for (SlotCandidate* target : unlinked[target_side]) {
      const Similarity target_similarity = get_similarity(target_side, *target);
      const auto golden = std::ranges::find_if(unlinked[golden_side], [&](const SlotCandidate* candidate) {
        const Similarity golden_similarity = get_similarity(golden_side, *candidate);
        return !candidate->is_linked && target_similarity.has_same_size(golden_similarity) &&
               target_similarity.has_similar_values(golden_similarity);
      });
      if (golden != unlinked[golden_side].end()) link_candidates(row, *target, **golden);
    }
    SlotCandidate &target = *unlinked[target_side][0], &golden = *unlinked[golden_side][0];
    if (has_first[target_side] && has_first[golden_side] && !target.is_linked && !golden.is_linked)
      link_candidates(row, target, golden);
  }

  void finish_row(int32_t row) {
    RowLinks& row_links = match_.row_links[row];
    const auto links = std::span(match_.links).subspan(row_links.first);
    const auto get_sort_key = [](const Link& link) {
      return std::pair(is_result(link.section), link.section == Section::parameter);
    };
    if (!std::ranges::is_sorted(links, {}, get_sort_key)) std::ranges::stable_sort(links, {}, get_sort_key);
    row_links.end = match_.links.size();
    row_links.first_result = row_links.end - std::ranges::count_if(links, is_result, &Link::section);
    for (Link& link : links) {
      const ValueKind kind = link.get_value().kind;
      link.is_ignored = kind == ValueKind::group || kind == ValueKind::device ||
                        ignore_rules_.find(*match_.get_node(row), link.name) != nullptr;
    }
  }

  void index_links() {
    for (const Link& link : match_.links) {
      for (const Side side : match_.input->get_sides()) {
        if (link.is_placeholder || !link.operands[side].exists()) continue;
        uint32_t& link_index = match_.link_by_slot[side][link.locations[side].slot];
        if (link_index == no_link) link_index = match_.get_index(link);
        if (!link.is_pooled) continue;
        for (const SlotOfNode& piece : bundle_by_slot_[side].at(link.locations[side].slot)->pieces[side])
          match_.link_by_slot[side][piece.slot] = match_.get_index(link);
      }
    }
  }

  void complete_gradients() {
    FlatMap<uint64_t, uint32_t> weights;
    const auto get_weight_key = [&](const Link& link, Side side) {
      return combine_hashes(side, compute_weight_key(match_.get_node(link, side),
                                                     match_.get_run(side).get_slot(link.locations[side].slot)));
    };
    for (const Link& link : match_.links) {
      for (const Side side : {target_side, golden_side}) {
        if (link.section == Section::parameter && link.operands[side].exists())
          weights.try_emplace(get_weight_key(link, side), match_.get_index(link));
      }
    }
    for (Link& link : match_.links) {
      if (!is_derived_from_weight(link.section)) continue;
      link.weight = get_or_default(weights, get_weight_key(link, link.get_side()), no_link);
      if (!link.is_paired()) continue;
      for (const Side operand_side : {target_side, golden_side}) add_tied_gradient(link, operand_side);
      if (link.is_placeholder || link.section != Section::gradient) continue;
      if (link.operands[target_side].grid.micro_batch_count > 1 &&
          link.operands[target_side].grid.micro_batch_count == link.operands[golden_side].grid.micro_batch_count)
        continue;
      for (const Side operand_side : {target_side, golden_side}) {
        const Run& run = match_.get_run(operand_side);
        if (run.micro_batch_keys.size() > 1 && !run.properties.records_micro_batch_gradients)
          link.operands[operand_side] = keep_last_running_sums(link.operands[operand_side], match_);
      }
    }
  }

  // If only the run of `side` keeps two copies of a tied weight, pools their gradients, whose sum equals the other's.
  void add_tied_gradient(Link& link, Side side) {
    const MergedGraph& other = match_.get_run(get_other_side(side)).graph;
    const bool may_have_two_copies = match_.input->get_layout(get_other_side(side)).pp > 1 &&
                                     (other.is_partial || other.may_have_unrecorded_tied_weight);
    if (may_have_two_copies || !other.tied_gradients.empty()) return;
    const SlotOfNode local_slot = link.locations[side];
    for (const auto& [first, last] : match_.get_run(side).graph.tied_gradients) {
      if (local_slot.slot != first && local_slot.slot != last) continue;
      // The sum is complete only with the first stage's gradient. If the other run records the same gradient twice, it
      // is compared only in that link.
      const uint32_t first_stage_link = match_.link_by_slot[side][first];
      if (local_slot.slot == last && first_stage_link != no_link && match_.links[first_stage_link].is_paired() &&
          are_identical(link.operands[get_other_side(side)].get_value(),
                        match_.links[first_stage_link].operands[get_other_side(side)].get_value())) {
        for (const Side operand_side : {target_side, golden_side})
          match_.link_by_slot[operand_side][link.locations[operand_side].slot] = first_stage_link;
        link.operands[get_other_side(side)] = {};
        link.is_placeholder = true;
        return;
      }
      const std::array<SlotOfNode, 2> parts = {{{local_slot.node, first}, {local_slot.node, last}}};
      link.operands[side] = pool_operands(match_.get_run(side), parts, match_);
      if (link.section == Section::gradient) link.operands[side].piece_count = 1;
      match_.link_by_slot[side][local_slot.slot == first ? last : first] = match_.get_index(link);
    }
  }

  Match& match_;
  const std::vector<Bundle> bundles_;
  std::array<FlatMap<uint32_t, const Bundle*>, 2> bundle_by_slot_;  // by slot
  std::array<FlatSet<int32_t>, 2> fused_;
  RuleFinder ignore_rules_;
  std::array<std::vector<SlotCandidate>, 2> candidates_;
};

}  // namespace

void link_slots(Match& match) { SlotLinker(match).link_all_rows(); }

}  // namespace rankdiff
