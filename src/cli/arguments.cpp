#include <algorithm>
#include <boost/program_options.hpp>
#include <charconv>
#include <cmath>
#include <sstream>

#include "rankdiff/cli/command.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {
namespace po = boost::program_options;

bool is_layout_value(std::string_view arg) {
  const auto is_axis = [](std::string_view part) { return part.size() == 2 && (part[1] == 'p' || part[1] == 'P'); };
  return parse_integer(arg) || std::ranges::all_of(split(arg, '-'), is_axis);
}

po::options_description build_options_description(const Command& command) {
  po::options_description description("Options", 116, 70);
  for (const Option& option : command.options) {
    std::string name(option.name), help(option.help);
    if (option.alias.size() == 1) name += fmt::format(",{}", option.alias);
    if (option.alias.size() > 1) help += fmt::format(" (also -{})", option.alias);
    if (option.arity == Arity::flag) {
      description.add_options()(name.c_str(), help.c_str());
    } else {
      auto* value = po::value<std::vector<std::string>>()->value_name(std::string(option.value_name));
      if (option.arity == Arity::optional_one) value->zero_tokens()->multitoken();
      description.add_options()(name.c_str(), value, help.c_str());
    }
  }
  description.add_options()("help,h", "print this help");
  return description;
}

bool is_option_value(const Option& option, const std::string& arg) {
  return option.choices.empty() ? is_layout_value(arg) : std::ranges::contains(option.choices, to_lower_case(arg));
}

// Rewrites `words` for Boost.Program_options. Each value of a per-run option becomes a separate `--name=value`, because
// `multitoken` would also consume the paths. Multi-letter aliases such as `-tp`, which Boost lacks, become long names.
std::vector<std::string> normalize_arguments(const Command& command, const std::vector<std::string>& args) {
  std::vector<std::string> normalized;
  const Option* current_option = nullptr;
  bool needs_value = false, is_after_separator = false;
  for (const std::string& arg : args) {
    is_after_separator = is_after_separator || arg == "--";
    if (current_option != nullptr &&
        (is_option_value(*current_option, arg) || (needs_value && !arg.starts_with('-')))) {
      if (needs_value) normalized.pop_back();
      normalized.push_back(fmt::format("--{}={}", current_option->name, arg));
      needs_value = false;
      continue;
    }
    const auto option = std::ranges::find_if(command.options, [&](const Option& candidate) {
      return arg == fmt::format("--{}", candidate.name) ||
             (!candidate.alias.empty() && arg == fmt::format("-{}", candidate.alias));
    });
    const bool is_known_option = !is_after_separator && option != command.options.end();
    normalized.push_back(is_known_option ? fmt::format("--{}", option->name) : arg);
    needs_value = is_known_option && option->arity == Arity::per_run;
    current_option = needs_value ? &*option : nullptr;
  }
  return normalized;
}

po::parsed_options run_option_parser(const Command& command, const po::options_description& description,
                                     const std::vector<std::string>& args) {
  try {
    return po::command_line_parser(normalize_arguments(command, args))
        .options(description)
        .style(po::command_line_style::unix_style ^ po::command_line_style::allow_guessing)
        .run();
  } catch (const po::unknown_option& error) {
    std::vector<std::string_view> names = {"help"};
    for (const Option& option : command.options) names.push_back(option.name);
    fail("{}; did you mean --{}?", error.what(), find_nearest_word(error.get_option_name(), names));
  } catch (const po::error& error) {
    fail("{}; see rankdiff {} --help", error.what(), command.name);
  }
}

}  // namespace

Arguments parse_arguments(const Command& command, const std::vector<std::string>& args) {
  const po::options_description description = build_options_description(command);
  Arguments arguments;
  for (const po::option& parsed_option : run_option_parser(command, description, args).options) {
    const auto option = std::ranges::find(command.options, parsed_option.string_key, &Option::name);
    const bool takes_one_value = option != command.options.end() && option->arity == Arity::one;
    if (takes_one_value && arguments.has_option(parsed_option.string_key))
      fail("--{} is given twice; it takes one value", parsed_option.string_key);
    auto& values = parsed_option.string_key.empty() ? arguments.paths : arguments.options[parsed_option.string_key];
    values.append_range(parsed_option.value);
  }
  const size_t path_count = arguments.paths.size();
  if (!arguments.has_option("help") && (path_count < command.min_paths || path_count > command.max_paths)) {
    fail("usage: rankdiff {} {} [options]; {} path{} given", command.name, command.operands, path_count,
         path_count == 1 ? " was" : "s were");
  }
  return arguments;
}

std::string format_help(const Command& command) {
  std::ostringstream text;
  text << fmt::format("Usage: rankdiff {} {} [options]\n\n{}\n\n", command.name, command.operands, command.summary)
       << build_options_description(command) << "\nExamples:\n";
  for (const std::string_view example : command.examples) text << "  " << example << '\n';
  return text.str();
}

const std::vector<std::string>& Arguments::get_values(std::string_view name) const {
  static const std::vector<std::string> no_values;
  const auto found = options.find(name);
  return found == options.end() ? no_values : found->second;
}

std::optional<std::string> Arguments::get_string(std::string_view name) const {
  if (get_values(name).empty()) return std::nullopt;
  return get_values(name).back();
}

std::optional<double> Arguments::get_number(std::string_view name) const {
  const auto arg = get_string(name);
  if (!arg) return std::nullopt;
  double value = 0;
  const auto [end, error] = std::from_chars(arg->data(), arg->data() + arg->size(), value);
  if (error != std::errc() || *end != '\0' || !std::isfinite(value)) fail("--{}: '{}' is not a number", name, *arg);
  return value;
}

std::optional<int64_t> Arguments::get_integer(std::string_view name) const {
  const auto arg = get_string(name);
  if (!arg) return std::nullopt;
  const auto value = parse_integer(*arg);
  if (!value) fail("--{}: '{}' is not an integer", name, *arg);
  return value;
}

}  // namespace rankdiff
