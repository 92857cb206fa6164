#pragma once

#include <vector>

#include "rankdiff/core/parallel.hpp"
#include "rankdiff/runtime/archive.hpp"
#include "rankdiff/runtime/cluster.hpp"

namespace rankdiff {

// Collective. Sends lists[p] to process p; element p of the result came from process p. A process's list for itself is
// never packed.
template <class T>
std::vector<std::vector<T>> exchange_lists(Cluster& cluster, std::vector<std::vector<T>> lists) {
  std::vector<std::string> messages(lists.size());
  const auto local_process = static_cast<size_t>(cluster.get_process_index());
  for_each_index(lists.size(), [&](size_t process) {
    if (process == local_process || lists[process].empty()) return;
    messages[process] = pack(lists[process]);
    lists[process].clear();
  });
  messages = cluster.exchange(std::move(messages));
  for_each_index(lists.size(), [&](size_t process) {
    if (process != local_process) lists[process] = unpack<std::vector<T>>(std::string(std::move(messages[process])));
  });
  return lists;
}

// Collective. Returns every process's list on the root, and empty lists on the other processes.
template <class T>
std::vector<std::vector<T>> gather_lists(Cluster& cluster, std::vector<T> local_list) {
  std::vector<std::vector<T>> lists(cluster.size());
  lists[0] = std::move(local_list);
  return exchange_lists(cluster, std::move(lists));
}

}  // namespace rankdiff
