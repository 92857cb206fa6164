#pragma once

#include <span>
#include <vector>

#include "rankdiff/trace/message.hpp"

namespace rankdiff {

// A point in a rank's program order at which it synchronizes with other ranks.
struct Rendezvous {
  int32_t rank = 0;
  uint32_t time = 0;
  Symbol channel{};
  uint32_t sequence = 0;
  Operation operation = Operation::send;

  void visit_symbols(auto&& visit) { visit(channel); }
};

// An event that occurs on each of `ranks` at position `time` in their program order.
struct Event {
  std::span<const int> ranks;
  uint32_t time = 0;
};

// Returns, for each event, whether another event happens before it: earlier in a rank's program order, or through a
// chain of messages.
std::vector<bool> find_preceded_events(std::span<const Event> events, std::span<const Rendezvous> rendezvous);

}  // namespace rankdiff
