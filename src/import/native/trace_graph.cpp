// Builds the trees of a trace's passes. The backward tree mirrors the forward tree, and siblings are ordered by the
// first call in their subtree.
#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include "import/native/call_passes.hpp"
#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

// A node whose position in its slice is not yet known.
struct DraftNode {
  Node node;
  int32_t call = no_index;  // supplies the slots; none for an ancestor that no gradient reached
  int32_t backward_pass_index = 0;
  bool has_settings = true;
  std::vector<int32_t> children;
};

struct DraftSlice {
  Pass pass;
  std::vector<int32_t> roots, recomputations;
};

class TraceGraphBuilder {
 public:
  TraceGraphBuilder(const Trace& trace, int rank)
      : trace_(trace),
        rank_(rank),
        passes_(assign_call_passes(trace)),
        drafts_by_call_(trace.calls.size(), no_index),
        backward_drafts_(trace.calls.size(), no_index),
        first_forward_calls_(trace.modules.size(), no_index) {
    drafts_.reserve(trace.calls.size());
  }

  RankGraph build_graph(const Rules& rules) {
    for (int32_t index = 0; index < std::ssize(trace_.calls); ++index) add_call(index);
    close_recomputations(no_index);
    add_uncalled_modules();
    add_updates();
    number_messages();
    RankGraph graph{rank_, "sketch", "L0", "rankdiff_record", 0, trace_.header};
    graph.slices.reserve(slices_.size());
    for (DraftSlice& slice : slices_) graph.slices.push_back(create_slice(slice));
    mark_program_end(graph);
    graph.properties = detect_run_properties(graph, rules);
    return graph;
  }

 private:
  DraftSlice& get_slice(Pass pass) {
    const auto [entry, is_new] = slice_indices_.try_emplace(pass, slices_.size());
    if (is_new) slices_.push_back({pass});
    return slices_[entry->second];
  }

  std::vector<int32_t> list_calls_in_module_order(CallKind kind) const {
    std::vector<int32_t> indices;
    for (int32_t index = 0; index < std::ssize(trace_.calls); ++index) {
      if (trace_.calls[index].kind == kind && trace_.calls[index].slot_count > 0) indices.push_back(index);
    }
    std::ranges::stable_sort(
        indices, {}, [&](int32_t index) { return std::pair(trace_.calls[index].segment, trace_.calls[index].module); });
    return indices;
  }

  // Counts the calls of one name within a micro-batch, so that all micro-batches have the same names.
  int32_t get_next_counter(Symbol stem, NodeKind kind, Pass pass) {
    return counters_[combine_hashes(stem, kind, pass.micro_batch)]++;
  }

  Node create_node(int32_t call_index, CallName name) const {
    const TraceCall& call = trace_.calls[call_index];
    return {.name = name,
            .stack = call.stack,
            .time = static_cast<uint32_t>(call_index),
            .segment = call.segment,
            .has_non_smooth_operator = call.has_flag(TraceCall::non_smooth_operator),
            .has_selecting_operator = call.has_flag(TraceCall::selecting_operator),
            .is_compiled = call.has_flag(TraceCall::compiled),
            .is_listed = true};
  }

  Node create_module_node(int32_t call_index, NodeKind kind, int32_t counter) const {
    const TraceCall& call = trace_.calls[call_index];
    const TraceModule& module = trace_.modules[call.module];
    Node node = create_node(call_index, {module.stem, counter, kind, kind != NodeKind::module});
    node.path = module.path;
    node.type = module.type;
    node.in_experts = module.in_experts;
    return node;
  }

  int32_t add_draft(const Node& node, int32_t call_index) {
    const auto draft = static_cast<int32_t>(drafts_.size());
    drafts_.push_back({node, call_index, backward_pass_index_});
    if (call_index != no_index) drafts_by_call_[call_index] = draft;
    return draft;
  }

  int32_t append_draft(const Node& node, int32_t call_index, int32_t parent, Pass pass) {
    const int32_t draft = add_draft(node, call_index);
    if (parent != no_index) {
      drafts_[parent].children.push_back(draft);
    } else {
      get_slice(pass).roots.push_back(draft);
    }
    return draft;
  }

  void add_call(int32_t index) {
    const TraceCall& call = trace_.calls[index];
    if (call.kind != CallKind::collective) close_recomputations(call.parent);
    if (!passes_[index] || call.kind == CallKind::update) return;
    if (call.kind == CallKind::recomputation) return open_recomputations_.push_back(index);
    if (call.kind == CallKind::forward) add_forward_call(index, *passes_[index]);
    if (call.kind == CallKind::backward) add_backward_call(index);
    if (call.kind == CallKind::gradient) add_gradient(index, *passes_[index]);
    if (call.kind == CallKind::loss) add_loss(index, *passes_[index]);
    if (call.kind == CallKind::collective) add_collective(index, *passes_[index]);
    last_call_ = index;
  }

  static uint64_t compute_module_key(int32_t module, Pass pass) { return combine_hashes(module, pass.micro_batch); }

  void add_forward_call(int32_t index, Pass pass) {
    const TraceCall& call = trace_.calls[index];
    const int32_t counter = get_next_counter(trace_.modules[call.module].stem, NodeKind::module, pass);
    const int32_t draft = append_draft(create_module_node(index, NodeKind::module, counter), index,
                                       call.parent != no_index ? drafts_by_call_[call.parent] : no_index, pass);
    drafts_[draft].has_settings =
        first_micro_batches_.try_emplace(combine_hashes(call.module, call.segment), pass.micro_batch).first->second ==
        pass.micro_batch;
    gradient_owners_.try_emplace(compute_module_key(call.module, pass), index);
    if (first_forward_calls_[call.module] == no_index) first_forward_calls_[call.module] = index;
  }

  // Returns the counterpart of `forward_call` in the current backward pass. `cause` is the call that needs it.
  int32_t get_or_create_backward_draft(int32_t forward_call, int32_t cause) {
    if (forward_call == no_index) return no_index;
    const int32_t draft = backward_drafts_[forward_call];
    if (draft != no_index && drafts_[draft].backward_pass_index == backward_pass_index_) return draft;
    const int32_t parent = get_or_create_backward_draft(trace_.calls[forward_call].parent, cause);
    Node node = drafts_[drafts_by_call_[forward_call]].node;
    node.name.backward = true;
    node.time = cause;
    node.segment = trace_.calls[cause].segment;
    node.is_listed = false;
    const Pass pass = {passes_[forward_call]->micro_batch, passes_[forward_call]->chunk, true};
    return backward_drafts_[forward_call] = append_draft(node, no_index, parent, pass);
  }

  void add_backward_call(int32_t index) {
    const int32_t forward_call = trace_.calls[index].forward_call;
    if (backward_drafts_[forward_call] != no_index && drafts_[backward_drafts_[forward_call]].call != no_index)
      backward_drafts_[forward_call] = no_index;
    const int32_t draft = drafts_by_call_[index] = get_or_create_backward_draft(forward_call, index);
    drafts_[draft].call = index;
    drafts_[draft].node.is_listed = true;
    gradient_owners_[compute_module_key(trace_.calls[forward_call].module, *passes_[index])] = forward_call;
  }

  // Returns the backward node of the module's latest call, or else of its nearest ancestor's, in the micro-batch.
  std::pair<int32_t, bool> find_gradient_parent(int32_t index, Pass pass) {
    const int32_t own_module = trace_.calls[index].module;
    for (int32_t module = own_module; module != no_index; module = trace_.modules[module].parent) {
      const int32_t forward_call = get_or_default(gradient_owners_, compute_module_key(module, pass), no_index);
      if (forward_call != no_index) return {get_or_create_backward_draft(forward_call, index), module == own_module};
    }
    return {no_index, false};
  }

  void add_gradient(int32_t index, Pass pass) {
    auto [parent, is_own_call] = find_gradient_parent(index, pass);
    if (!is_own_call) {
      // The gradient gets the same parent as in a run that calls its module.
      Node module = create_module_node(index, NodeKind::module, 0);
      module.name.backward = module.is_uncalled = true;
      module.is_listed = false;
      parent = append_draft(module, no_index, parent, pass);
    }
    const Symbol stem = trace_.modules[trace_.calls[index].module].stem;
    Node node = create_module_node(index, NodeKind::gradient, get_next_counter(stem, NodeKind::gradient, pass));
    node.stack = drafts_[parent].node.stack;
    append_draft(node, index, parent, pass);
  }

  void add_loss(int32_t index, Pass pass) {
    ++backward_pass_index_;
    const Symbol stem = intern("Loss");
    Node node = create_node(index, {stem, get_next_counter(stem, NodeKind::api, pass), NodeKind::api, true});
    node.type = intern("loss");
    append_draft(node, index, no_index, pass);
  }

  void add_collective(int32_t index, Pass pass) {
    const TraceCall& call = trace_.calls[index];
    const Symbol stem = get_or_compute(collective_stems_, call.function,
                                       [&] { return intern("Distributed." + std::string(get_text(call.function))); });
    Node node = create_node(index, {stem, get_next_counter(stem, NodeKind::api, pass), NodeKind::api, false});
    node.type = call.function;
    node.communicates = true;
    const int32_t parent = call.parent != no_index ? drafts_by_call_[call.parent] : no_index;
    if (parent != no_index) {
      node.path = drafts_[parent].node.path;
      node.in_experts = drafts_[parent].node.in_experts;
    }
    append_draft(node, index, parent, pass);
  }

  const TraceSlot* find_original_slot(const TraceCall& recomputation, const TraceSlot& slot) const {
    const std::span<const TraceSlot> slots = trace_.get_slots(trace_.calls[recomputation.forward_call]);
    const auto found = std::ranges::find(slots, slot.name, &TraceSlot::name);
    return slot.section == Section::output && found != slots.end() ? &*found : nullptr;
  }

  // Ends the recomputations inside `parent`, innermost first. Only those that differ from their originals get a node.
  void close_recomputations(int32_t parent) {
    for (; !open_recomputations_.empty() && open_recomputations_.back() != parent; open_recomputations_.pop_back()) {
      const int32_t index = open_recomputations_.back();
      const TraceCall& call = trace_.calls[index];
      const auto differs_from_original = [&](const TraceSlot& slot) {
        const TraceSlot* original = find_original_slot(call, slot);
        return original != nullptr && !are_identical(trace_.values[original->value], trace_.values[slot.value]);
      };
      if (std::ranges::none_of(trace_.get_slots(call), differs_from_original)) continue;
      Node node = drafts_[drafts_by_call_[call.forward_call]].node;
      node.repeated_call_counter =
          std::exchange(node.name.counter, get_next_counter(node.name.stem, NodeKind::module, *passes_[index]));
      node.is_recomputed = true;
      node.time = index;
      const int32_t draft = add_draft(node, index);
      get_slice(*passes_[index]).recomputations.push_back(draft);
    }
  }

  void add_uncalled_modules() {
    const auto is_setting = [](const TraceSlot& slot) { return slot.section == Section::setting; };
    for (const int32_t index : list_calls_in_module_order(CallKind::state)) {
      const TraceCall& call = trace_.calls[index];
      if (first_forward_calls_[call.module] != no_index || std::ranges::all_of(trace_.get_slots(call), is_setting))
        continue;
      int32_t ancestor = call.module;
      while (ancestor != no_index && first_forward_calls_[ancestor] == no_index)
        ancestor = trace_.modules[ancestor].parent;
      const int32_t parent = ancestor != no_index ? drafts_by_call_[first_forward_calls_[ancestor]] : no_index;
      Node node = create_module_node(index, NodeKind::module, 0);
      node.is_uncalled = true;
      node.time = parent != no_index ? drafts_[parent].node.time : 0;
      node.segment = parent != no_index ? drafts_[parent].node.segment : 0;
      append_draft(node, index, parent, {0, trace_.modules[call.module].chunk, false});
    }
  }

  void add_updates() {
    for (const int32_t index : list_calls_in_module_order(CallKind::update)) {
      Node node = create_module_node(index, NodeKind::update, trace_.calls[index].segment);
      const int32_t forward_call = first_forward_calls_[trace_.calls[index].module];
      if (is_empty(node.stack) && forward_call != no_index) node.stack = trace_.calls[forward_call].stack;
      append_draft(node, index, no_index, *passes_[index]);
    }
  }

  // A collective that gets no node still advances the sequence number of its channel.
  void number_messages() {
    messages_ = trace_.messages;
    FlatMap<uint64_t, uint32_t> sequence_counters;
    for (const auto& [index, call] : std::views::enumerate(trace_.calls)) {
      if (call.message == no_index) continue;
      Message& message = messages_[call.message];
      if (message.is_point_to_point()) {
        const bool sends = message.operation == Operation::send;
        message.channel =
            intern_list(std::array<int64_t, 2>{sends ? rank_ : message.root, sends ? message.root : rank_});
      }
      message.rank = rank_;
      message.time = index;
      message.sequence = sequence_counters[combine_hashes(message.channel, message.operation)]++;
    }
  }

  // Settings come last, so that the other slots have the same indices in all micro-batches.
  void append_slots(const DraftNode& draft, Slice& slice) const {
    const TraceCall& call = trace_.calls[draft.call];
    const auto append_slot = [&](Slot slot, uint32_t value) {
      slice.slots.push_back(slot);
      slice.values[0].push_back(trace_.values[value]);
    };
    const auto append_matching_slots = [&](auto is_selected) {
      for (const TraceSlot& slot : trace_.get_slots(call)) {
        if (is_selected(slot.section)) append_slot(slot, slot.value);
      }
    };
    if (call.kind == CallKind::recomputation) {
      for (const TraceSlot& slot : trace_.get_slots(call)) {
        const std::string_view name = get_text(slot.name);
        if (const TraceSlot* original = find_original_slot(call, slot))
          append_slot({intern("original" + std::string(name.substr(std::string_view("output").size())))},
                      original->value);
      }
      return append_matching_slots([](Section section) { return section == Section::output; });
    }
    append_matching_slots([](Section section) { return !is_result(section) && section != Section::setting; });
    append_matching_slots(is_result);
    if (draft.has_settings) append_matching_slots([](Section section) { return section == Section::setting; });
  }

  // Uncalled modules come first among their siblings, and gradients last.
  void sort_siblings(std::span<int32_t> siblings) const {
    const auto get_group = [&](int32_t draft) {
      const Node& node = drafts_[draft].node;
      return node.get_kind() == NodeKind::gradient ? 2 : node.is_uncalled && !node.name.backward ? 0 : 1;
    };
    if (!std::ranges::is_sorted(siblings, {}, get_group)) std::ranges::stable_sort(siblings, {}, get_group);
  }

  void append_subtree(int32_t draft_index, int32_t parent, Slice& slice) {
    DraftNode& draft = drafts_[draft_index];
    const auto node_index = static_cast<int32_t>(slice.nodes.size());
    Node& node = slice.nodes.emplace_back(draft.node);
    node.parent = parent;
    node.in_backward = slice.pass.backward;
    node.first_slot = slice.slots.size();
    if (draft.call != no_index) append_slots(draft, slice);
    node.slot_count = slice.slots.size() - node.first_slot;
    if (node.communicates && trace_.calls[draft.call].message != no_index)
      slice.messages.emplace_back(messages_[trace_.calls[draft.call].message]).node = node_index;
    sort_siblings(draft.children);
    for (const int32_t child : draft.children) append_subtree(child, node_index, slice);
  }

  Slice create_slice(DraftSlice& draft) {
    Slice slice{.pass = draft.pass, .ranks = {rank_}, .values = {{}}};
    sort_siblings(draft.roots);
    // A recomputation precedes the gradients that depend on it.
    const auto first_module =
        std::ranges::find_if(draft.roots, [&](int32_t root) { return !drafts_[root].node.is_api(); });
    draft.roots.insert_range(first_module, draft.recomputations);
    for (const int32_t root : draft.roots) append_subtree(root, no_node, slice);
    slice.values[0].shrink_to_fit();
    set_subtree_ends(slice.nodes);
    std::ranges::sort(slice.messages, {}, &Message::time);
    return slice;
  }

  void mark_program_end(RankGraph& graph) const {
    if (graph.slices.empty()) return;
    const bool has_calls = last_call_ != no_index;
    Slice& last_slice = graph.slices[has_calls ? slice_indices_.at(*passes_[last_call_]) : 0];
    last_slice.ends_program = true;
    last_slice.is_unfinished = trace_.header.is_incomplete;
    graph.last_call =
        format_name(has_calls ? drafts_[drafts_by_call_[last_call_]].node.name : last_slice.nodes[0].name);
  }

  const Trace& trace_;
  int rank_;
  std::vector<std::optional<Pass>> passes_;  // by call
  std::vector<DraftNode> drafts_;
  std::vector<DraftSlice> slices_;
  std::map<Pass, size_t> slice_indices_;
  std::vector<Message> messages_;
  std::vector<int32_t> drafts_by_call_;
  std::vector<int32_t> backward_drafts_;      // by forward call: the latest one
  std::vector<int32_t> first_forward_calls_;  // by module
  // By module and micro-batch: the forward call whose backward node receives the module's gradients.
  FlatMap<uint64_t, int32_t> gradient_owners_;
  FlatMap<uint64_t, int32_t> first_micro_batches_;  // by module and segment
  FlatMap<uint64_t, int32_t> counters_;
  FlatMap<Symbol, Symbol> collective_stems_;
  std::vector<int32_t> open_recomputations_;
  int32_t backward_pass_index_ = 0, last_call_ = no_index;
};

}  // namespace

RankGraph build_trace_graph(const Trace& trace, int rank, const Rules& rules) {
  return TraceGraphBuilder(trace, rank).build_graph(rules);
}

}  // namespace rankdiff
