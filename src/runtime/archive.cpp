#include "rankdiff/runtime/archive.hpp"

#include <algorithm>

namespace rankdiff {

// Reserves extra capacity for the symbol table, because growing a large message would copy it. Unused capacity is never
// touched, so it takes no physical memory.
Packer::Packer(size_t body_bytes) { message_.reserve(body_bytes + std::min<size_t>(body_bytes, 1 << 20)); }

// Appends (index, length, text) for each used symbol in ascending order, and then the size of the body.
std::string Packer::finish_message() {
  const size_t body_size = message_.size();
  for (uint32_t index = 0; index < is_used_.size(); ++index) {
    if (is_used_[index] == 0) continue;
    const std::string_view text = get_text(Symbol{index});
    const size_t size = text.size();
    visit_bytes(&index, sizeof index);
    visit_bytes(&size, sizeof size);
    message_ += text;
  }
  visit_bytes(&body_size, sizeof body_size);
  return std::move(message_);
}

Unpacker::Unpacker(std::string_view message) : next_(message.data() + message.size() - sizeof(size_t)) {
  const char* const end = next_;
  size_t size = 0;
  visit_bytes(&size, sizeof size);
  for (next_ = message.data() + size; next_ < end; next_ += size) {
    uint32_t index = 0;
    visit_bytes(&index, sizeof index);
    visit_bytes(&size, sizeof size);
    local_symbols_.resize(index + 1);
    local_symbols_[index] = intern({next_, size});
  }
  next_ = message.data();
}

}  // namespace rankdiff
