#include "rankdiff/runtime/string_table.hpp"

#include <algorithm>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/parallel.hpp"
#include "rankdiff/runtime/list_exchange.hpp"

namespace rankdiff {
namespace {

// Calls visit(list, elements) for each column of symbols.
template <class Block, class Visit>
void for_each_text_column(Block& block, Visit&& visit) {
  for (size_t t = 0; t < block.size(); ++t) {
    for (size_t c = 0; c < block[t].columns.size(); ++c) {
      const Column& column = get_schemas()[t].columns[c];
      if (column.holds_symbols()) visit(column.get_text_dataset_index(), view_elements<uint32_t>(block[t].columns[c]));
    }
  }
}

}  // namespace

struct StringTable::StringUse {
  Symbol text{};
  uint32_t list = 0;
  int32_t process = 0;
  uint32_t position = 0;  // among the uses of that process

  void visit_symbols(auto&& visit) { visit(text); }
  uint64_t get_key() const { return uint64_t{get_index(text)} << 32 | list; }
};

std::vector<StringTable::StringUse> StringTable::find_new_strings(const ColumnBlock& block) const {
  std::vector<StringUse> uses;
  std::vector<uint8_t> seen_list_masks(lists_[0].string_indices.size());  // a bit for each list
  seen_list_masks[get_index(Symbol{})] = UINT8_MAX;
  for_each_text_column(block, [&](uint32_t list, std::span<const uint32_t> symbols) {
    for (const uint32_t symbol : symbols) {
      if ((seen_list_masks[symbol] >> list & 1) != 0) continue;
      seen_list_masks[symbol] |= 1 << list;
      if (lists_[list].string_indices[symbol] == 0) uses.push_back({Symbol{symbol}, list});
    }
  });
  return uses;
}

// Most strings occur on most processes. Each string is hashed to one process, which finds its first use and shares
// that.
void StringTable::add_blocks(std::span<const ColumnBlock> local_blocks, Cluster& cluster, Monitor& monitor) {
  for (StringList& list : lists_) list.string_indices.resize(get_symbol_count());
  std::vector<std::vector<StringUse>> by_block(local_blocks.size()), by_owner(cluster.size());
  for_each_index(local_blocks.size(), [&](size_t i) { by_block[i] = find_new_strings(local_blocks[i]); });
  FlatSet<uint64_t> seen;
  for (const std::vector<StringUse>& uses : by_block) {
    for (const StringUse& use : uses) {
      if (!seen.insert(use.get_key()).second) continue;
      by_owner[std::hash<std::string_view>()(get_text(use.text)) % by_owner.size()].push_back(
          {use.text, use.list, cluster.get_process_index(), static_cast<uint32_t>(seen.size())});
    }
  }
  seen.clear();
  std::vector<StringUse> first_uses;
  for (const std::vector<StringUse>& uses : exchange_lists(cluster, std::move(by_owner)))
    std::ranges::copy_if(uses, std::back_inserter(first_uses),
                         [&](const StringUse& use) { return seen.insert(use.get_key()).second; });
  const std::vector<std::string> messages = cluster.gather_all(pack(first_uses));

  monitor.enter_serial_phase(Phase::write);
  for (int process = 0; process < cluster.size(); ++process) {
    if (process != cluster.get_process_index())
      first_uses.append_range(unpack<std::vector<StringUse>>(messages[process]));
  }
  std::ranges::sort(first_uses, {}, [](const StringUse& use) { return std::pair(use.process, use.position); });
  for (StringList& list : lists_) list.string_indices.resize(get_symbol_count());
  for (const StringUse& use : first_uses) {
    StringList& list = lists_[use.list];
    list.string_indices[get_index(use.text)] = list.texts.size();
    list.texts.push_back(use.text);
  }
  monitor.enter_phase(Phase::write);
}

void StringTable::replace_symbols(ColumnBlock& block) const {
  for_each_text_column(block, [&](uint32_t list, std::span<uint32_t> symbols) {
    const uint32_t* string_indices = lists_[list].string_indices.data();
    for (uint32_t& symbol : symbols) symbol = string_indices[symbol];
  });
}

}  // namespace rankdiff
