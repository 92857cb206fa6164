// RFC 4180 as a Boost.Spirit grammar. It has its own translation unit because it compiles slowly.
#include "shapes/csv_record.hpp"

#include <boost/spirit/home/x3.hpp>

namespace rankdiff {

bool consume_csv_record(std::string_view& text, char separator, std::vector<std::string_view>& cells) {
  namespace x3 = boost::spirit::x3;
  const auto append_cell = [&](auto& context) {
    cells.emplace_back(x3::_attr(context).begin(), x3::_attr(context).end());
  };
  const auto record_end = x3::eol | x3::eoi;
  const auto quoted = *x3::lit(' ') >> +('"' >> *~x3::lit('"') >> '"') >> *x3::lit(' ');
  const auto unquoted = !(*x3::lit(' ') >> '"') >> *(~x3::lit(separator) - '\n' - '\r');
  const auto cell = x3::raw[(quoted >> &(separator | record_end)) | unquoted][append_cell];
  cells.clear();
  const char *next = text.data(), *end = next + text.size();
  if (!x3::parse(next, end, cell % separator >> record_end)) return false;
  text = {next, end};
  return true;
}

}  // namespace rankdiff
