// Some top-level calls are anchors that determine their own pass: modules, and backward calls through their forward
// counterparts. Each call between two anchors is assigned to the pass of one of them.
#include <algorithm>
#include <map>
#include <optional>
#include <ranges>

#include "import/msprobe/calls.hpp"

namespace rankdiff {
namespace {

class PassFinder {
 public:
  PassFinder(const Calls& calls, std::span<const int32_t> roots, const FlatMap<Symbol, ModuleName>& modules,
             const Rules& rules)
      : calls_(calls), roots_(roots), modules_(modules), rules_(rules), passes_(roots.size()) {
    for (size_t i = 0; i < roots.size(); ++i) root_indices_[roots[i]] = i;
  }

  std::vector<Pass> assign_passes() {
    if (calls_.has_modules) {
      anchor_forward_modules();
    } else {
      anchor_flat_calls();
    }
    std::optional<size_t> previous;
    for (size_t i = 0; i < roots_.size(); ++i) {
      if (!passes_[i] && (get_root_call(i).name.backward || get_root_call(i).is_recomputed))
        passes_[i] = find_backward_pass(i, previous);
      if (!passes_[i]) continue;
      fill_gap(previous, i);
      previous = i;
    }
    fill_tail(previous);
    return passes_ | std::views::transform([](const auto& pass) { return *pass; }) | std::ranges::to<std::vector>();
  }

 private:
  struct ChunkState {
    Symbol first_module{};
    FlatSet<Symbol> modules, seen_modules;
    int32_t micro_batch = -1, micro_step = -1;
    bool has_backward_since_start = false;
  };

  const Call& get_root_call(size_t root_index) const { return calls_[roots_[root_index]]; }
  static bool is_forward_module(const Call& root) { return root.is_module() && !root.in_backward; }

  // Use the pipeline scheduler's micro-step if it is recorded. Otherwise a micro-batch begins when the first module is
  // called again, unless the model uses that module twice within one pass.
  static bool begins_micro_batch(const Call& root, const ChunkState& chunk) {
    if (chunk.micro_batch < 0) return true;
    if (root.micro_step >= 0 && chunk.micro_step >= 0) return root.micro_step != chunk.micro_step;
    return root.name.stem == chunk.first_module &&
           (chunk.has_backward_since_start || chunk.seen_modules.size() == chunk.modules.size());
  }

  void anchor_forward_modules() {
    std::map<int32_t, ChunkState> chunks;
    for (const int32_t root : roots_) {
      const Symbol stem = calls_[root].name.stem;
      if (is_forward_module(calls_[root])) chunks[modules_.at(stem).chunk].modules.insert(stem);
    }
    for (size_t i = 0; i < roots_.size(); ++i) {
      const Call& root = get_root_call(i);
      if (!root.is_module()) continue;
      const int32_t chunk_index = modules_.at(root.name.stem).chunk;
      ChunkState& chunk = chunks[chunk_index];
      if (!is_forward_module(root)) {
        chunk.has_backward_since_start = true;
        continue;
      }
      if (begins_micro_batch(root, chunk)) {
        ++chunk.micro_batch;
        chunk.first_module = root.name.stem;
        chunk.seen_modules.clear();
        chunk.has_backward_since_start = false;
      }
      chunk.micro_step = root.micro_step;
      chunk.seen_modules.insert(root.name.stem);
      passes_[i] = Pass{chunk.micro_batch, chunk_index, false};
    }
  }

  // For dumps without modules. A backward pass visits its forward calls in reverse, so a later forward call means a new
  // pass.
  void anchor_flat_calls() {
    int32_t micro_batch = -1;
    uint32_t latest_forward = 0;
    for (size_t i = 0; i < roots_.size(); ++i) {
      const int32_t forward = get_root_call(i).name.backward ? get_root_call(i).counterpart : no_node;
      if (forward == no_node || calls_[forward].in_backward || !root_indices_.contains(forward)) continue;
      if (micro_batch < 0 || calls_[forward].time > latest_forward) {
        ++micro_batch;
        latest_forward = calls_[forward].time;
      }
      passes_[i] = Pass{micro_batch, 0, true};
      passes_[root_indices_.at(forward)] = Pass{micro_batch, 0, false};
    }
  }

  Pass find_backward_pass(size_t root_index, std::optional<size_t> previous) const {
    // Follow backward calls to their forward counterparts, and recomputations to their originals, until one has a pass.
    int32_t current = roots_[root_index];
    for (int hop = 0; hop < 4; ++hop) {
      current = calls_[current].name.backward ? calls_[current].counterpart : calls_[current].original;
      if (current == no_node) break;
      while (calls_[current].parent != no_node && calls_[current].original == no_node) current = calls_[current].parent;
      const auto found = root_indices_.find(current);
      if (found != root_indices_.end() && passes_[found->second]) return to_backward_pass(*passes_[found->second]);
    }
    return to_backward_pass(previous ? *passes_[*previous] : Pass{});
  }

  static Pass to_backward_pass(Pass pass) { return {pass.micro_batch, pass.chunk, true}; }

  void assign_pass(size_t begin, size_t end, Pass pass) {
    for (size_t i = begin; i < end; ++i) passes_[i] = pass;
  }

  // Returns the index after the last call in [begin, end) that belongs to the previous pass: a gradient hook or a send.
  size_t find_epilogue_end(size_t begin, size_t end) const {
    size_t epilogue_end = begin;
    for (size_t i = begin; i < end; ++i) {
      if (get_root_call(i).in_backward || get_transfer_direction(get_root_call(i), rules_).sends) epilogue_end = i + 1;
    }
    return epilogue_end;
  }

  size_t find_next_pass_start(size_t previous, size_t next) const {
    const size_t begin = previous + 1;
    const size_t epilogue_end = find_epilogue_end(begin, next);
    if (!passes_[next]->backward) {
      if (passes_[previous]->backward || epilogue_end > begin) return epilogue_end;
      for (size_t i = begin; i < next; ++i) {
        if (get_root_call(i).micro_step >= 0 && get_root_call(i).micro_step != get_root_call(previous).micro_step)
          return i;
      }
    }
    for (size_t i = epilogue_end; i < next; ++i) {
      if (get_transfer_direction(get_root_call(i), rules_).receives) return i;
    }
    return next;
  }

  void fill_gap(std::optional<size_t> previous, size_t next) {
    if (!previous) return assign_pass(0, next, *passes_[next]);
    if (*previous + 1 == next) return;
    const size_t start = passes_[*previous] == passes_[next] ? next : find_next_pass_start(*previous, next);
    assign_pass(*previous + 1, start, *passes_[*previous]);
    assign_pass(start, next, *passes_[next]);
  }

  void fill_tail(std::optional<size_t> last) {
    if (!last) return assign_pass(0, roots_.size(), Pass{});
    const Pass pass = *passes_[*last];
    const size_t start = pass.backward ? find_epilogue_end(*last + 1, roots_.size()) : roots_.size();
    assign_pass(*last + 1, start, pass);
    assign_pass(start, roots_.size(), Pass{after_micro_batches, 0, true});
  }

  const Calls& calls_;
  std::span<const int32_t> roots_;
  const FlatMap<Symbol, ModuleName>& modules_;
  const Rules& rules_;
  std::vector<std::optional<Pass>> passes_;
  FlatMap<int32_t, size_t> root_indices_;
};

}  // namespace

std::vector<Pass> assign_passes(const Calls& calls, std::span<const int32_t> roots,
                                const FlatMap<Symbol, ModuleName>& modules, const Rules& rules) {
  return PassFinder(calls, roots, modules, rules).assign_passes();
}

}  // namespace rankdiff
