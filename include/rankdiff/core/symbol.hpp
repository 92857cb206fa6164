#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>

namespace rankdiff {

// A string or a list of integers, interned for the lifetime of the process. Symbol{} is the empty string or list.
// The numeric values depend on thread timing: never sort by them, and never store them.
enum class Symbol : uint32_t {};

Symbol intern(std::string_view text);
Symbol intern_list(std::span<const int64_t> numbers);
uint32_t get_symbol_count();

namespace symbol_detail {
inline constexpr uint32_t page_size = 1U << 16;
extern std::array<std::string_view*, page_size> pages;
}  // namespace symbol_detail

inline uint32_t get_index(Symbol symbol) { return std::to_underlying(symbol); }
inline bool is_empty(Symbol symbol) { return symbol == Symbol{}; }

inline std::string_view get_text(Symbol symbol) {
  using namespace symbol_detail;
  return pages[get_index(symbol) / page_size][get_index(symbol) % page_size];
}

inline std::span<const int64_t> get_list(Symbol symbol) {
  const std::string_view bytes = get_text(symbol);
  return {reinterpret_cast<const int64_t*>(bytes.data()), bytes.size() / sizeof(int64_t)};
}

}  // namespace rankdiff
