#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

namespace rankdiff {

// A pickle parsed as data: calls are recorded and never executed. Values point into this object and into `bytes`.
class Pickle {
 public:
  struct Value {
    enum class Kind { other, integer, text, tuple, collection, global, persistent_id, call };
    Kind kind = Kind::other;
    int64_t integer = 0;
    std::string_view module, text;  // `text` is also a global's name
    // A tuple's or list's items; a persistent id's one value; a call's function and its tuple of arguments.
    std::vector<const Value*> items;
    // Alternating keys and values of a dictionary, or of the call that creates an OrderedDict.
    std::vector<const Value*> entries;
  };
  using AllowList = bool (*)(std::string_view module, std::string_view name);

  // Throws on a global that `is_allowed` rejects, and on opcodes that saved tensors do not use.
  Pickle(std::string_view bytes, AllowList is_allowed);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const Value& get_root() const { return *root_; }

 private:
  class Interpreter;
  std::deque<Value> values_;
  const Value* root_ = nullptr;
};

}  // namespace rankdiff
