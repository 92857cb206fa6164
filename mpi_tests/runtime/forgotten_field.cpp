// Must not compile, because visit_fields omits a member.
#include <array>

#include "rankdiff/runtime/archive.hpp"

struct Record {
  std::array<int, 2> indices{};
  std::string visited_text, omitted_text;

  void visit_fields(auto& visit) { visit(indices, visited_text); }
};

std::string serialize_record(Record& record) { return rankdiff::pack(record); }
