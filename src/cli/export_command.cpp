#include <filesystem>
#include <list>
#include <set>

#include "cli/commands.hpp"
#include "cli/html_options.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/report/html.hpp"
#include "rankdiff/report/mapping_file.hpp"
#include "rankdiff/report/merged_dump.hpp"
#include "rankdiff/report/slots_csv.hpp"
#include "rankdiff/report/vis_db.hpp"
#include "rankdiff/store/reader.hpp"

namespace rankdiff {
namespace {

// The result file to export. The full result is read lazily, because the HTML export streams rows and does not need it.
class ExportSource {
 public:
  explicit ExportSource(const Arguments& given_arguments) : arguments(given_arguments) {}

  const Result& get_result() { return result_ ? *result_ : result_.emplace(read_result(arguments.paths[0])); }

  const Arguments& arguments;

 private:
  std::optional<Result> result_;
};

// An export format that writes a single file.
struct Exporter {
  Option option;
  void (*write)(ExportSource&, OutputFile&);
};

const std::vector<Exporter>& get_exporters() {
  static const std::vector<Exporter> exporter_table = {
      {html_option,
       [](ExportSource& source, OutputFile& file) {
         write_html(ResultFile(source.arguments.paths[0]), file, get_html_megabytes(source.arguments));
       }},
      {{"csv", Arity::one, "F.csv", "a CSV table with one row per slot"},
       [](ExportSource& source, OutputFile& file) { write_slots_csv(source.get_result(), file); }},
      {{"mapping", Arity::one, "F.yaml", "the matched module pairs, to edit and pass to --layer-mapping"},
       [](ExportSource& source, OutputFile& file) { write_mapping(source.get_result(), file); }},
      {{"vis-db", Arity::one, "F.vis.db", "the graphs for msprobe's TensorBoard plugin"},
       [](ExportSource& source, OutputFile& file) { write_vis_db(source.get_result(), file, true); }},
  };
  return exporter_table;
}

void check_distinct_output_paths(const Arguments& arguments) {
  std::set<std::filesystem::path> output_paths;
  for (const auto& [name, paths] : arguments.options) {
    std::error_code ignored;
    const auto path = std::filesystem::weakly_canonical(std::filesystem::absolute(paths[0], ignored), ignored);
    if (!path.empty() && !output_paths.insert(path).second)
      fail("{}: two export formats have this output path; use a separate path for each", paths[0]);
  }
}

// Opens all outputs first and commits them last, so that an error in one output leaves no file behind.
ExitStatus run_export_command(const Arguments& arguments, Cluster& /*cluster*/) {
  if (arguments.options.size() == arguments.options.count(html_size_option.name))
    fail("no export format was given, such as --html or --csv; see rankdiff export --help");
  check_distinct_output_paths(arguments);
  std::optional<DumpDirectory> dump;
  if (const auto path = arguments.get_string("dump")) dump.emplace(*path);
  std::list<std::pair<const Exporter*, OutputFile>> files;
  for (const Exporter& exporter : get_exporters()) {
    const auto path = arguments.get_string(exporter.option.name);
    if (path) files.emplace_back(std::piecewise_construct, std::tuple(&exporter), std::tie(*path, arguments.paths));
  }
  ExportSource source(arguments);
  if (dump) write_merged_dump(source.get_result(), *dump);
  for (auto& [exporter, file] : files) exporter->write(source, file);
  for (auto& [exporter, file] : files) file.commit();
  if (dump) dump->commit();
  return exit_same;
}

}  // namespace

Command make_export_command() {
  std::vector<Option> options;
  for (const Exporter& exporter : get_exporters()) options.push_back(exporter.option);
  options.push_back(html_size_option);
  options.push_back({"dump", Arity::one, "DIR", "the merged target run, as an msprobe dump"});
  return {"export",
          "RESULT.h5",
          1,
          1,
          "Export a result file to other formats\n"
          "Only the result file is read. Several formats may be given at once.",
          options,
          {"rankdiff export result.h5 --html report.html --csv slots.csv",
           "rankdiff export result.h5 --vis-db logs/result.vis.db --dump merged"},
          false,
          run_export_command};
}

}  // namespace rankdiff
