// msprobe records correct forward parents, but a backward parent is whichever module's hook fired last. The backward
// parents are therefore rebuilt, so that the backward tree mirrors the forward tree.
#include <algorithm>
#include <deque>

#include "import/msprobe/calls.hpp"

namespace rankdiff {
namespace {

class ParentRepairer {
 public:
  ParentRepairer(Calls& calls, const Rules& rules) : calls_(calls), rules_(rules), is_orphan_(calls.all.size()) {}

  void repair_parents() {
    for (int32_t i = 0; i < std::ssize(calls_.all); ++i) assign_forward_parent(i);
    find_recomputations();
    for (const int32_t i : calls_.timeline) {
      if (calls_[i].name.backward && calls_[i].name.kind != NodeKind::gradient) assign_backward_parent(i);
    }
    // In a snapshot, the last modules may occur only as the parents of other calls.
    for (int32_t i = 0; i < std::ssize(calls_.all); ++i) {
      if (calls_[i].name.backward && !calls_[i].is_listed && calls_[i].entry == nullptr) assign_backward_parent(i);
    }
    assign_gradient_parents();
    assign_orphan_parents();
  }

 private:
  bool is_open_at(int32_t module, uint32_t time) const {
    return calls_[module].entry != nullptr && calls_[module].recorded_at >= time;
  }

  bool is_backward_stack(Symbol stack) {
    return get_or_compute(backward_stacks_, stack, [&] { return rules_.backward_frames.matches(get_text(stack)); });
  }

  void assign_forward_parent(int32_t index) {
    Call& call = calls_[index];
    call.in_backward = call.name.backward;
    if (call.name.backward) return;
    const int32_t parent = call.listed_parent;
    if (parent != no_node && !calls_[parent].name.backward) {
      call.parent = parent;
    } else if (call.name.kind == NodeKind::api) {
      // Custom backward functions and gradient hooks make `.forward` calls.
      const bool is_inside_parent = parent != no_node && calls_[parent].is_module() && is_open_at(parent, call.time);
      if (is_inside_parent) call.parent = parent;
      call.in_backward = is_inside_parent || is_backward_stack(call.stack);
      is_orphan_[index] = static_cast<char>(!is_inside_parent);
    }
  }

  bool is_recomputation(const Call& call, const std::deque<int32_t>& earlier_calls, bool has_backward_started) {
    if (call.entry != nullptr && call.entry->is_recompute) return true;
    if (!is_empty(call.stack)) return is_backward_stack(call.stack);
    const bool inside_backward = call.listed_parent != no_node && is_open_at(call.listed_parent, call.time);
    if (inside_backward) return true;
    return has_backward_started && calls_[earlier_calls.front()].parent != no_node;
  }

  std::deque<int32_t>::const_iterator find_call_with_same_input(const Call& call,
                                                                const std::deque<int32_t>& earlier_calls) const {
    constexpr size_t max_attempts = 256;
    const uint64_t input = compute_first_input_fingerprint(call);
    const auto end = earlier_calls.begin() + static_cast<ptrdiff_t>(std::min(earlier_calls.size(), max_attempts));
    const auto found = std::find_if(earlier_calls.begin(), end,
                                    [&](int32_t i) { return compute_first_input_fingerprint(calls_[i]) == input; });
    return found == end ? earlier_calls.end() : found;
  }

  void find_recomputations() {
    FlatMap<Symbol, std::deque<int32_t>> unmatched_calls;
    bool has_backward_started = false;
    for (const int32_t index : calls_.timeline) {
      Call& call = calls_[index];
      has_backward_started |= call.name.backward;
      if (!call.is_module() || call.name.backward) continue;
      if (call.parent == no_node) {
        const auto earlier_calls = unmatched_calls.find(call.name.stem);
        if (earlier_calls != unmatched_calls.end() && !earlier_calls->second.empty() &&
            is_recomputation(call, earlier_calls->second, has_backward_started)) {
          link_to_original(call, earlier_calls.value());
          continue;
        }
      }
      if (has_backward_started && is_inside_recomputation(call)) continue;
      unmatched_calls[call.name.stem].push_back(index);
    }
    for (const int32_t index : recomputations_) {
      const int32_t parent = get_or_create_backward_parent(calls_[calls_[index].original].parent);
      calls_[index].parent = parent;
    }
  }

  // A child's key may precede its parent's, so `is_recomputed` may not be set on the outermost module yet: check its
  // stack too.
  bool is_inside_recomputation(const Call& call) {
    const Call* root = &call;
    while (root->parent != no_node) root = &calls_[root->parent];
    return root->is_recomputed || (root != &call && is_backward_stack(root->stack));
  }

  // Selects the earlier call with the same input, or else the oldest one, since schedules run backward passes in order.
  void link_to_original(Call& call, std::deque<int32_t>& earlier_calls) {
    auto original = find_call_with_same_input(call, earlier_calls);
    if (original == earlier_calls.end()) original = earlier_calls.begin();
    call.original = *original;
    call.is_recomputed = call.in_backward = true;
    earlier_calls.erase(original);
    recomputations_.push_back(static_cast<int32_t>(&call - calls_.all.data()));
  }

  // Returns the parent for the backward counterparts of the children of `forward`, and creates it if necessary.
  int32_t get_or_create_backward_parent(int32_t forward) {
    if (forward == no_node || calls_[forward].name.kind == NodeKind::scope) return no_node;
    if (calls_[forward].name.backward) return forward;
    if (calls_[forward].counterpart == no_node) {
      // Backward hooks do not fire for every module, and which ones fire depends on the layout.
      calls_[forward].counterpart = static_cast<int32_t>(calls_.all.size());
      calls_.all.push_back(
          {.name = calls_[forward].name.get_counterpart(), .stack = calls_[forward].stack, .counterpart = forward});
      calls_.all.back().in_backward = true;
      is_orphan_.push_back(0);
      assign_backward_parent(calls_[forward].counterpart);
    }
    return calls_[forward].counterpart;
  }

  void assign_backward_parent(int32_t index) {
    const int32_t forward = calls_[index].counterpart;
    if (forward == no_node) {
      is_orphan_[index] = static_cast<char>(!calls_[index].is_module());
    } else if (is_orphan_[forward] != 0) {
      is_orphan_[index] = 1;
    } else {
      const int32_t original = calls_[forward].original;
      const int32_t parent = get_or_create_backward_parent(calls_[original != no_node ? original : forward].parent);
      calls_[index].parent = parent;
    }
  }

  // A gradient's parent is its module's backward call with the same index, or else the one recorded nearest to it.
  // The gradient of a tied weight is recorded long after that call.
  void assign_gradient_parents() {
    struct ModuleCalls {
      std::vector<int32_t> forward, backward;
      size_t assigned_gradient_count = 0, total_gradient_count = 0;
    };
    FlatMap<Symbol, ModuleCalls> modules;
    const auto is_gradient = [&](int32_t index) { return calls_[index].name.kind == NodeKind::gradient; };
    for (const int32_t index : calls_.timeline) {
      if (is_gradient(index)) ++modules[calls_[index].name.stem].total_gradient_count;
    }
    for (const int32_t index : calls_.timeline) {
      const Call& call = calls_[index];
      const auto found = call.is_module() ? modules.find(call.name.stem) : modules.end();
      if (found == modules.end()) continue;
      if (!call.name.backward && call.original == no_node) found.value().forward.push_back(index);
      if (call.name.backward && call.entry != nullptr) found.value().backward.push_back(index);
    }
    for (const int32_t index : calls_.timeline) {
      if (!is_gradient(index)) continue;
      ModuleCalls& module = modules[calls_[index].name.stem];
      int32_t parent = no_node;
      // A dump may end between a gradient and its backward call.
      const bool is_backward_pending = module.assigned_gradient_count >= module.backward.size() &&
                                       module.assigned_gradient_count < module.forward.size();
      if (module.total_gradient_count == module.backward.size()) {
        parent = module.backward[module.assigned_gradient_count];
      } else if (!module.backward.empty() && !is_backward_pending) {
        parent = find_nearest_entry(module.backward, calls_[index].entry_index);
      } else if (!module.forward.empty()) {
        parent = get_or_create_backward_parent(
            module.forward[std::min(module.assigned_gradient_count, module.forward.size() - 1)]);
      }
      ++module.assigned_gradient_count;
      calls_[index].parent = parent;
      if (parent != no_node) calls_[index].stack = calls_[parent].stack;
    }
  }

  int32_t find_nearest_entry(const std::vector<int32_t>& candidates, int64_t entry_index) const {
    const auto get_entry_index = [&](int32_t call) { return int64_t{calls_[call].entry_index}; };
    auto next = std::ranges::lower_bound(candidates, entry_index, {}, get_entry_index);
    if (next == candidates.end() || (next != candidates.begin() &&
                                     entry_index - get_entry_index(next[-1]) < get_entry_index(*next) - entry_index)) {
      --next;
    }
    return *next;
  }

  std::vector<int32_t> get_ancestors(int32_t call) const {
    std::vector<int32_t> chain;
    for (; call != no_node && chain.size() <= calls_.all.size(); call = calls_[call].parent) chain.push_back(call);
    return chain;
  }

  int32_t find_common_backward_module(int32_t first, int32_t second) const {
    const std::vector<int32_t> a = get_ancestors(first), b = get_ancestors(second);
    int32_t common = no_node;
    for (auto i = a.rbegin(), j = b.rbegin(); i != a.rend() && j != b.rend() && *i == *j; ++i, ++j) {
      if (calls_[*i].is_module() && calls_[*i].name.backward) common = *i;
    }
    return common;
  }

  // Assigns each call without a reliable parent to the innermost backward module that contains both its neighbors in
  // time.
  void assign_orphan_parents() {
    const std::vector<int32_t>& timeline = calls_.timeline;
    for (size_t first = 1, end = 0; first < timeline.size(); first = end + 1) {
      for (end = first; end < timeline.size() && is_orphan_[timeline[end]] != 0;) ++end;
      if (end == first || end == timeline.size() || is_orphan_[timeline[first - 1]] != 0) continue;
      const int32_t parent = find_common_backward_module(timeline[first - 1], timeline[end]);
      for (size_t i = first; i < end; ++i) calls_[timeline[i]].parent = parent;
    }
  }

  Calls& calls_;
  const Rules& rules_;
  std::vector<char> is_orphan_;
  std::vector<int32_t> recomputations_;
  FlatMap<Symbol, bool> backward_stacks_;
};

}  // namespace

void repair_parents(Calls& calls, const Rules& rules) { ParentRepairer(calls, rules).repair_parents(); }

}  // namespace rankdiff
