#include "rankdiff/report/ci_output.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <pugixml.hpp>
#include <sstream>

#include "rankdiff/core/text.hpp"
#include "rankdiff/report/json_text.hpp"
#include "rankdiff/report/summary_text.hpp"

namespace rankdiff {
namespace {

// Replaces invalid UTF-8, U+FFFE and U+FFFF, which XML forbids, with U+FFFD.
std::string replace_invalid_xml_characters(std::string_view document) {
  auto text = nlohmann::json::parse(format_json_string(document)).get<std::string>();
  for (const std::string_view character : {"\uFFFE", "\uFFFF"}) {
    for (size_t offset = 0; (offset = text.find(character, offset)) != std::string::npos;)
      text.replace(offset, character.size(), "\uFFFD");
  }
  return text;
}

}  // namespace

// All text from a trace goes into an indented code block, where Markdown syntax has no effect.
std::string format_markdown(const Summary& summary) {
  std::string text = fmt::format("**rankdiff: {}**\n\n", get_name(summary.verdict));
  const std::string brief = format_brief_summary(summary);
  for (const std::string_view line : split(trim(brief), '\n'))
    text += line.empty() ? "\n" : fmt::format("    {}\n", line);
  return text;
}

std::string format_junit(const Summary& summary) {
  const bool is_failure = summary.verdict == Verdict::diverged,
             is_error = !is_failure && summary.verdict != Verdict::same;
  pugi::xml_document document;
  const auto add_element = [](pugi::xml_node parent, const char* name,
                              std::initializer_list<std::pair<const char*, std::string>> attributes) {
    pugi::xml_node child = parent.append_child(name);
    for (const auto& [key, value] : attributes) child.append_attribute(key) = value.c_str();
    return child;
  };
  const auto suite = add_element(
      add_element(document, "testsuites", {}), "testsuite",
      {{"name", "rankdiff"}, {"tests", "1"}, {"failures", is_failure ? "1" : "0"}, {"errors", is_error ? "1" : "0"}});
  const auto test =
      add_element(suite, "testcase",
                  {{"classname", "rankdiff"}, {"name", escape_control_characters(summary.runs[target_side].path)}});
  if (is_failure || is_error) {
    const std::string message = summary.origins.empty() ? format_headline(summary) : summary.origins[0].explanation;
    add_element(test, is_failure ? "failure" : "error",
                {{"type", std::string(get_name(summary.verdict))}, {"message", escape_control_characters(message)}})
        .text() = format_brief_summary(summary).c_str();
  }
  add_element(test, "system-out", {}).text() = format_summary(summary).c_str();
  std::ostringstream text;
  document.save(text, "  ");
  return replace_invalid_xml_characters(text.view());
}

}  // namespace rankdiff
