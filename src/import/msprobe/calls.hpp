#pragma once

#include <span>
#include <vector>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/import/msprobe/rank_dump.hpp"
#include "rankdiff/import/native/trace.hpp"
#include "rankdiff/trace/module_names.hpp"
#include "rankdiff/trace/rank_graph.hpp"

namespace rankdiff {

// One call, joined from dump.json, construct.json and stack.json, with the attributes derived during the import.
struct Call {
  CallName name;
  Symbol stack{};
  int32_t listed_parent = no_node, parent = no_node;
  int32_t counterpart = no_node;  // the same call in the other direction
  int32_t original = no_node;     // for the outermost module of a recomputation: the call that it repeats
  int32_t micro_step = -1;
  uint32_t time = 0;
  uint32_t recorded_at = 0;  // the time at which its entry was written: for a module, when it returned
  uint32_t entry_index = 0;
  const Entry* entry = nullptr;
  const DumpChunk* dump_chunk = nullptr;
  bool is_listed = false, in_backward = false, is_recomputed = false;

  bool is_module() const { return name.kind == NodeKind::module; }
  std::span<const Slot> get_slots() const {
    return entry != nullptr ? std::span(dump_chunk->slots).subspan(entry->first_slot, entry->slot_count)
                            : std::span<const Slot>();
  }
  std::span<const Value> get_values() const {
    return entry != nullptr ? std::span(dump_chunk->values).subspan(entry->first_slot, entry->slot_count)
                            : std::span<const Value>();
  }
};

struct Calls {
  std::vector<Call> all;
  std::vector<int32_t> timeline;  // the recorded calls in program order
  bool has_modules = false;

  Call& operator[](int32_t index) { return all[index]; }
  const Call& operator[](int32_t index) const { return all[index]; }
};

uint64_t compute_first_input_fingerprint(const Call& call);

// Joins the three files by call name. Throws Error on duplicate names and on a cycle of parents.
Calls gather_calls(const RankDump& dump);

// Sets `listed_parent` of the forward calls that construct.json lacks.
void nest_unlisted_calls(Calls& calls);

// True if the last call, or a module that encloses it, never returned.
bool ends_inside_call(const Calls& calls);

// Returns the last call that has an entry, if later listed calls should have entries too. Otherwise no_node.
int32_t find_early_end_of_entries(const Calls& calls);

// True if a training rank is missing a backward pass, or its last backward pass is incomplete.
bool has_missing_backward_calls(const std::vector<Slice>& slices);

// Sets `parent` of each call, and adds the backward module calls that were not recorded.
void repair_parents(Calls& calls, const Rules& rules);

// Returns the pass of each of `roots`, which are the top-level calls in program order.
std::vector<Pass> assign_passes(const Calls& calls, std::span<const int32_t> roots,
                                const FlatMap<Symbol, ModuleName>& modules, const Rules& rules);

// Reads the communication calls of one rank.
class MessageReader {
 public:
  MessageReader(int rank, const Rules& rules) : rank_(rank), rules_(rules) {}

  // Appends the messages of `call`. Call it in program order, which determines the sequence numbers.
  void read_messages(const Call& call, std::vector<Message>& messages);
  uint32_t get_batch_group_id() const { return batch_group_id_; }

 private:
  void read_batch(const Call& call, std::vector<Message>& messages);
  void add_message(Message message, const Call& call, std::vector<Message>& messages);

  int rank_;
  const Rules& rules_;
  FlatMap<uint64_t, uint32_t> sequence_counters_;
  FlatMap<Symbol, bool> deferred_stacks_;
  FlatMap<Symbol, const Collective*> collectives_;
  uint32_t batch_group_id_ = 0;
};

// Whether a call performs point-to-point sends or receives.
struct TransferDirection {
  bool sends = false, receives = false;
};
TransferDirection get_transfer_direction(const Call& call, const Rules& rules);

}  // namespace rankdiff
