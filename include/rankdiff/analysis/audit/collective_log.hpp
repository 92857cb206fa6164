#pragma once

#include <functional>
#include <map>
#include <vector>

#include "rankdiff/analysis/audit/violation.hpp"
#include "rankdiff/trace/message.hpp"

namespace rankdiff {

// A communication whose ranks' parts are inconsistent.
struct Discrepancy {
  Reason kind = Reason::value;
  int32_t node = 0;  // of the first blamed rank
  std::vector<int> ranks;
  Violation violation;
  uint32_t time = 0;  // of that node
};

// Returns the discrepancy of a collective that `skipping_ranks` of its group did not call.
Discrepancy make_skipped_collective(const Message& part, std::vector<int> skipping_ranks);

// Collects the ranks' parts of each communication of one run and step, and checks it when the last part arrives.
// Each work item has a log; the communications that stay incomplete there are added to the step's log.
class CollectiveLog {
 public:
  explicit CollectiveLog(int world_size) : world_size_(world_size) {}

  void add_message(const Message& message);
  const std::vector<Discrepancy>& get_discrepancies() const { return discrepancies_; }
  // Returns the parts of each incomplete communication, ordered by their first node and rank.
  std::vector<std::vector<Message>> get_pending_collectives() const;
  std::vector<int> get_group_ranks(const Message& message) const;

 private:
  int world_size_;
  std::map<std::tuple<Symbol, Operation, uint32_t>, std::vector<Message>> pending_;
  std::vector<Discrepancy> discrepancies_;
};

// Returns the ranks outside the largest set of agreeing ranks; all ranks if several sets are equally large.
std::vector<int> find_minority_ranks(std::span<const int> ranks, const std::function<bool(size_t, size_t)>& agree);

}  // namespace rankdiff
