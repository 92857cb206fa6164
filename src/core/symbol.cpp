#include "rankdiff/core/symbol.hpp"

#include <tsl/robin_map.h>

#include <atomic>
#include <cstring>
#include <memory_resource>
#include <mutex>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace rankdiff {
namespace {
using symbol_detail::page_size;

std::array<std::string_view, page_size> first_page;

struct TextHash {
  size_t operator()(std::string_view text) const { return XXH3_64bits(text.data(), text.size()); }
};

struct SymbolTable {
  std::mutex mutex;
  std::pmr::monotonic_buffer_resource storage;
  tsl::robin_map<std::string_view, Symbol, TextHash> symbols;
  std::atomic<uint32_t> count = 1;
};

SymbolTable& get_symbol_table() {
  static auto* const shared = new SymbolTable;  // never freed: worker threads may outlive main
  return *shared;
}

Symbol intern_shared(std::string_view text, size_t hash) {
  SymbolTable& table = get_symbol_table();
  const std::lock_guard lock(table.mutex);
  if (const auto found = table.symbols.find(text, hash); found != table.symbols.end()) return found->second;
  const uint32_t index = table.count;
  std::string_view*& page = symbol_detail::pages[index / page_size];
  if (page == nullptr) page = static_cast<std::string_view*>(table.storage.allocate(sizeof(first_page)));
  void* copy = std::memcpy(table.storage.allocate(text.size(), alignof(int64_t)), text.data(), text.size());
  page[index % page_size] = {static_cast<const char*>(copy), text.size()};
  table.symbols.emplace(page[index % page_size], Symbol{index});
  ++table.count;
  return Symbol{index};
}

}  // namespace

constinit std::array<std::string_view*, page_size> symbol_detail::pages = {first_page.data()};

Symbol intern(std::string_view text) {
  if (text.empty()) return {};
  // A dump repeats a few thousand strings, so nearly every call hits this thread-local cache and takes no lock.
  struct CacheEntry {
    uint32_t hash;
    Symbol symbol;
  };
  constexpr size_t cache_size = 1U << 15;
  thread_local std::array<CacheEntry, cache_size> cache;
  const size_t hash = TextHash()(text);
  const auto tag = static_cast<uint32_t>(hash >> 32);
  CacheEntry* cache_set = &cache[hash % cache_size & ~size_t{1}];
  for (const CacheEntry& entry : {cache_set[0], cache_set[1]}) {
    if (entry.hash == tag && get_text(entry.symbol) == text) return entry.symbol;
  }
  cache_set[1] = cache_set[0];
  cache_set[0] = {tag, intern_shared(text, hash)};
  return cache_set[0].symbol;
}

Symbol intern_list(std::span<const int64_t> numbers) {
  return intern({reinterpret_cast<const char*>(numbers.data()), numbers.size_bytes()});
}

uint32_t get_symbol_count() { return get_symbol_table().count; }

}  // namespace rankdiff
