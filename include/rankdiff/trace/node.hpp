#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "rankdiff/trace/call_name.hpp"

namespace rankdiff {

inline constexpr int32_t no_node = -1;

// One call. Nodes are stored in preorder, with siblings in execution order.
struct Node {
  CallName name;
  // A module's attribute path without wrappers and chunk index. For any other call, the path of the enclosing module.
  Symbol path{};
  // A module's class; an API's name without prefix and underscores, so that `Tensor.__add__` is `add`.
  Symbol type{};
  Symbol stack{};
  int32_t parent = no_node;
  int32_t end = 0;  // one past the last descendant
  uint32_t first_slot = 0, slot_count = 0;
  uint32_t time = 0;  // in its rank's program order
  // For a module call that recomputes a forward call: the counter of the original call.
  int32_t repeated_call_counter = -1;
  // The number of optimizer steps that preceded further module calls in this step. Calls of different segments never
  // pair.
  uint16_t segment = 0;
  bool in_backward : 1 = false;  // belongs to the backward pass, even if its name says `forward`
  bool is_recomputed : 1 = false;
  bool in_experts : 1 = false;
  bool in_optimizer : 1 = false;             // or in the gradient clipping before it
  bool has_non_smooth_operator : 1 = false;  // its own code has an operator whose derivative jumps, such as ReLU
  bool has_selecting_operator : 1 = false;   // its own code selects by value, as top-k does
  bool is_compiled : 1 = false;              // in part; its inner calls and operators are unknown
  bool communicates : 1 = false;
  bool is_listed : 1 = false;    // the name is a key of construct.json
  bool is_uncalled : 1 = false;  // a module that was never called: the node only holds its parameters and buffers

  void visit_symbols(auto&& visit) { visit(name.stem), visit(path), visit(type), visit(stack); }
  bool operator==(const Node&) const = default;

  NodeKind get_kind() const { return name.kind; }
  bool is_module() const { return name.kind == NodeKind::module; }
  bool is_api() const { return name.kind == NodeKind::api; }
  // True if `path` and `type` are those of the node's own module: for a module's call, its gradients and its update.
  bool has_own_module() const {
    return is_module() || name.kind == NodeKind::gradient || name.kind == NodeKind::update;
  }
  bool is_repeat() const { return repeated_call_counter >= 0; }
};

// True if `path` ends in an index, like the path of a layer or an expert.
inline bool is_numbered(Symbol path) {
  const std::string_view text = get_text(path), last = text.substr(text.rfind('.') + 1);
  return !last.empty() && last.find_first_not_of("0123456789") == std::string_view::npos;
}

// Removes the numeric components of `path`, so that the result is equal for all layers and all experts.
Symbol strip_indices(Symbol path);

// Sets `end` from `parent`.
template <class AnyNode>
void set_subtree_ends(std::vector<AnyNode>& nodes) {
  for (size_t i = 0; i < nodes.size(); ++i) nodes[i].end = static_cast<int32_t>(i + 1);
  for (size_t i = nodes.size(); i-- > 0;) {
    const int32_t parent = nodes[i].parent;
    if (parent != no_node && nodes[parent].end < nodes[i].end) nodes[parent].end = nodes[i].end;
  }
}

// Calls enter(i) before and leave(i) after the descendants of node i: the order in which inputs and outputs are
// created.
template <class Nodes, class Enter, class Leave>
void walk_nodes(const Nodes& nodes, Enter&& enter, Leave&& leave) {
  const auto count = static_cast<int32_t>(nodes.size());
  for (int32_t i = 0; i < count; ++i) {
    enter(i);
    for (int32_t ancestor = i; ancestor != no_node && nodes[ancestor].end == i + 1; ancestor = nodes[ancestor].parent)
      leave(ancestor);
  }
}

}  // namespace rankdiff
