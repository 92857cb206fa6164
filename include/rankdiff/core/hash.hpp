#pragma once

#include <tsl/robin_map.h>
#include <tsl/robin_set.h>

#include <cstdint>

namespace rankdiff {

// Combines integers, enums and symbols into one well-distributed 64-bit hash.
template <class... Parts>
uint64_t combine_hashes(Parts... parts) {
  uint64_t hash = 0x243f6a8885a308d3;
  const auto mix_part = [&](uint64_t part) {
    hash = (hash ^ part) * 0x9e3779b97f4a7c15;
    hash ^= hash >> 32;
  };
  (mix_part(static_cast<uint64_t>(parts)), ...);
  return hash;
}

struct IntegerHash {
  template <class Key>
  size_t operator()(Key key) const {
    return combine_hashes(key);
  }
};

// For integer keys. With Symbol keys, the iteration order varies between runs: do not rely on it.
template <class Key, class Mapped>
using FlatMap = tsl::robin_map<Key, Mapped, IntegerHash>;
template <class Key>
using FlatSet = tsl::robin_set<Key, IntegerHash>;

// Returns the entry for `key`, and calls compute() to create it on first use. The next insertion invalidates the
// reference.
template <class Key, class Mapped, class Compute>
const Mapped& get_or_compute(FlatMap<Key, Mapped>& cache, Key key, Compute&& compute) {
  const auto found = cache.find(key);
  return found != cache.end() ? found->second : cache.emplace(key, compute()).first->second;
}

template <class Key, class Mapped>
Mapped get_or_default(const FlatMap<Key, Mapped>& map, Key key, const Mapped& fallback) {
  const auto found = map.find(key);
  return found != map.end() ? found->second : fallback;
}

}  // namespace rankdiff
