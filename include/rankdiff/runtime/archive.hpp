#pragma once

#include <cstring>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "rankdiff/core/symbol.hpp"

// Serializes values into messages between the processes of one job. Symbols are sent as the sender's indices together
// with their texts, and the receiver maps them to its own indices.
//
// A type is serializable in one of three ways:
//   - it is an aggregate, and `void visit_fields(auto& visit)` passes all its members to one call of `visit`;
//   - it is trivially copyable, and `void visit_symbols(auto&& visit)` passes its symbols;
//   - it is trivially copyable, and holds no symbol.
namespace rankdiff {

struct AnyMember {
  template <class T>
  operator T() const;
};

// Counts the members of an aggregate as the largest number of initializers that it accepts.
template <class T, class... Members>
consteval size_t count_members() {
  static_assert(std::is_aggregate_v<T>);
  if constexpr (requires { T{Members{}..., AnyMember{}}; }) {
    return count_members<T, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

template <class Archive>
class FieldVisitor {
 public:
  template <class... Parts>
  void operator()(Parts&... parts) {
    (visit_items(&parts, 1), ...);
  }

 private:
  friend Archive;
  FieldVisitor() = default;

  template <class T>
  void visit_items(T* items, size_t count) {
    auto& archive = static_cast<Archive&>(*this);
    const auto handle_symbol = [&](Symbol& symbol) { archive.visit_symbol(symbol); };
    if constexpr (requires { items->visit_fields(*this); }) {
      const auto handle_fields = [this](auto&... fields) -> void {
        static_assert(sizeof...(fields) == count_members<T>(), "visit_fields() must list every member of its struct");
        (*this)(fields...);
      };
      for (size_t i = 0; i < count; ++i) items[i].visit_fields(handle_fields);
    } else if constexpr (requires { items->resize(0); }) {
      for (size_t i = 0; i < count; ++i) {
        size_t size = items[i].size();
        archive.visit_bytes(&size, sizeof size);
        items[i].resize(size);
        visit_items(items[i].data(), size);
      }
    } else {
      static_assert(std::is_trivially_copyable_v<T>);
      if (count > 0) archive.visit_bytes(items, count * sizeof(T));
      if constexpr (std::is_same_v<T, Symbol>) {
        for (size_t i = 0; i < count; ++i) handle_symbol(items[i]);
      } else if constexpr (requires { items->visit_symbols(handle_symbol); }) {
        for (size_t i = 0; i < count; ++i) items[i].visit_symbols(handle_symbol);
      }
    }
  }
};

class SizeCounter : public FieldVisitor<SizeCounter> {
 public:
  void visit_bytes(const void* /*data*/, size_t count) { size += count; }
  void visit_symbol(Symbol /*symbol*/) {}

  size_t size = 0;
};

class Packer : public FieldVisitor<Packer> {
 public:
  explicit Packer(size_t body_bytes);
  void visit_bytes(const void* data, size_t size) { message_.append(static_cast<const char*>(data), size); }
  void visit_symbol(Symbol symbol) { is_used_[get_index(symbol)] = 1; }
  std::string finish_message();

 private:
  std::string message_;
  std::vector<uint8_t> is_used_ = std::vector<uint8_t>(get_symbol_count());
};

class Unpacker : public FieldVisitor<Unpacker> {
 public:
  explicit Unpacker(std::string_view message);
  void visit_bytes(void* data, size_t size) { std::memcpy(data, std::exchange(next_, next_ + size), size); }
  void visit_symbol(Symbol& symbol) const { symbol = local_symbols_[get_index(symbol)]; }

 private:
  const char* next_;
  std::vector<Symbol> local_symbols_;
};

// `value` is not changed.
template <class T>
std::string pack(T& value) {
  SizeCounter counter;
  counter(value);
  Packer packer(counter.size);
  packer(value);
  return packer.finish_message();
}

// An empty message gives an empty value.
template <class T>
T unpack(std::string_view message) {
  T value{};
  if (!message.empty()) Unpacker{message}(value);
  return value;
}

}  // namespace rankdiff
