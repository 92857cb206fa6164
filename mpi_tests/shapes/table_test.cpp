#include "rankdiff/shapes/table.hpp"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include <boost/algorithm/string/replace.hpp>
#include <nlohmann/json.hpp>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/file.hpp"
#include "rankdiff/shapes/shape_report.hpp"
#include "support/files.hpp"
#include "support/program.hpp"

namespace rankdiff::test {
namespace {
using boost::replace_all_copy;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Not;

const std::string header = "op,tp,cp,ep,seq_length,input_shape,output_shape\n";
const std::string rows = R"(MatMul,1,1,1,4096,"4096,1024;1024,3072","4096,3072"
MatMul,2,1,1,4096,"4096,1024;1024,1536","4096,1536"
MatMul,1,2,1,4096,"2048,1024;1024,3072","2048,3072"
)";
const std::string example = header + rows;
constexpr std::string_view example_laws = "MatMul    4096/cp,1024;1024,3072/tp → 4096/cp,3072/tp\n";

std::string format_table_laws(std::string_view table) {
  try {
    const ShapeObservations observations = read_shape_tables({"t.csv", table});
    const ShapeModel model = fit_laws(observations);
    std::string text;
    write_shape_text({observations, model}, [&](std::string_view chunk) { text += chunk; });
    return text;
  } catch (const Error& error) {
    return error.what();
  }
}

TEST(ShapeTable, FitsDocumentedExample) {
  EXPECT_THAT(format_table_laws(example), HasSubstr(example_laws));
  EXPECT_THAT(format_table_laws(example), HasSubstr("never varied: ep, seq_length\n"));
}

TEST(ShapeTable, AcceptsSpreadsheetVariants) {
  const std::string with_semicolons =
      "sep=;\noutput_shape;time;cp;tp;input_shape;op\n"
      "4096,3072;0,5;1;1;\"4096,1024;1024,3072\";MatMul\n"
      "4096,1536;0,3;1;2;\"4096,1024;1024,1536\";MatMul\n"
      "2048,3072;\"two\nlines\";2;1;\"2048,1024;1024,3072\";MatMul\n";
  const std::vector<std::string> variants = {"\xef\xbb\xbf" + example,
                                             replace_all_copy(example, "\n", "\r\n"),
                                             replace_all_copy(example, "\n", "\r"),
                                             replace_all_copy(example, "\n", "\n,,,,,,\n\n"),
                                             replace_all_copy(example, "\n", ",,\n"),
                                             replace_all_copy(example, ",4096,", ",\"4,096\","),
                                             replace_all_copy(example, ",4096,", ",4\u202f096,"),
                                             replace_all_copy(example, ",2,1,1,4096,", ",2.00E+00,1E+00,1,4.096E+03,"),
                                             example + "Total,4,4,3,12288,,\n",
                                             replace_all_copy(example, ",1,", ", 1.0 ,"),
                                             replace_all_copy(example, "\"", "\"\"\""),
                                             replace_all_copy(example, "MatMul,2", "MATMUL,2"),
                                             example.substr(0, example.size() - 1),
                                             example + example,
                                             "The \"small\" model, 12\" wide\n\n" + example,
                                             "Op,TP,CP,EP,Seq Length,Input Shapes,Output Shapes\n" + rows,
                                             with_semicolons};
  for (const std::string& variant : variants)
    EXPECT_THAT(format_table_laws(variant), HasSubstr(example_laws)) << variant;
}

TEST(ShapeTable, ReportsRowAndColumnOfInvalidCell) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"A,x,1,1,8,4,4", "row 6, column 2 (tp)"},
      {"A,1,0,1,8,4,4", "row 6, column 3 (cp)"},
      {"A,1,1,1.5,8,4,4", "row 6, column 4 (ep)"},
      {"A,1,1,1,4.000,4,4", "row 6, column 5 (seq_length)"},
      {"A,1,1,1,4.10E+03,4,4", "row 6, column 5 (seq_length)"},
      {",1,1,1,8,4,4", "row 6, column 1 (op)"},
      {"\xe9,1,1,1,8,4,4", "UTF-8"},
      {"A,1,1,1,8,4x4,4", "row 6, column 6 (input_shape): '4x4'"},
      {"A,1,1,1,8,\"4,\",4", "row 6, column 6 (input_shape): '4,'"},
      {"A,1,1,1,8,4,-1", "row 6, column 7 (output_shape): '-1'"},
      {"A,1,1,1,8,4,\"1,024\"", "row 6, column 7 (output_shape): '1,024'"},
      {"A,1,1,1,8,4,99999999999999999999", "limit of 1099511627776"},
      {"A,1,1,1,8,4," + std::string(5000, ';'), "limit of 4096"},
      {"A,1,1,1,8,4", "row 6, column 7 (output_shape)"},
      {"A,1,1,1,8,4,4,4,4", "row 6, column 9:"},
      {"A,1,1,1,8,\"4,4", "row 6, column 6:"}};
  for (const auto& [row, message] : cases)
    EXPECT_THAT(format_table_laws("Title\n" + example + row), HasSubstr(message));
}

TEST(ShapeTable, ReportsInvalidTable) {
  EXPECT_THAT(format_table_laws(" \n"), MatchesRegex("t.csv: .*empty"));
  EXPECT_THAT(format_table_laws(header), MatchesRegex("t.csv: .*row 1"));
  EXPECT_THAT(format_table_laws(rows), MatchesRegex("t.csv: .* 100 .*"));
  EXPECT_THAT(format_table_laws("op,tp,input_shape\n"), MatchesRegex("t.csv: row 1: .*output_shape"));
  EXPECT_THAT(format_table_laws("TP," + example), MatchesRegex("t.csv: row 1: .* 1 .* 3 .*tp"));
  EXPECT_THAT(format_table_laws(std::string_view("\xff\xfeo\0p\0", 6)), MatchesRegex("t.csv: .*UTF-16.*"));
}

TEST(ShapeTable, ListsIrregularSizesAndSignatureMismatches) {
  const std::string text = format_table_laws(header +
                                             "Head,1,1,1,8,9016;;8,\nHead,8,1,1,8,1128;;8,\n"
                                             "Head,2,1,1,8,7,\nHead,4,1,1,8,\"7,7;;8\",\n");
  EXPECT_THAT(text, HasSubstr("Head      ~;;8 →\n    input.0 dimension 0: irregular: 9016 at tp=1; 1128 at tp=8\n"));
  EXPECT_THAT(text, HasSubstr("  Head: row 4: 7 →\n  Head: row 5: 7,7;;8 →\n"));
}

TEST(ShapeTable, ReportsOperatorWithSingleLayout) {
  EXPECT_THAT(format_table_laws(replace_all_copy(example, "MatMul,2", "MatMul.,2")),
              testing::ContainsRegex(R"(Note: 1 operator.* MatMul\.)"));
}

TEST(ShapeTable, FoldsOnlyIdenticalLayers) {
  std::string table = header;
  for (const int layer : {0, 1, 2, 3}) {
    for (const int tp : {1, 2})
      table += fmt::format("layers.{}.fc,{},1,1,8,8,{}\n", layer, tp, layer == 2 ? 64 : 64 / tp);
  }
  EXPECT_THAT(format_table_laws(table),
              HasSubstr("layers.{0-1,3}.fc      3  8 → 64/tp\nlayers.2.fc            1  8 → 64\n"));
}

class ShapeTableCommand : public testing::Test {
 protected:
  ProcessResult run_shapes_command(std::vector<std::string> options, int process_count = 0) {
    options.insert(options.begin(), {"shapes", "--table", table});
    return run_rankdiff(options, process_count);
  }

  TemporaryDirectory scratch;
  std::string table = scratch.write_file("t.csv", example);
};

TEST_F(ShapeTableCommand, PredictsShapesAndBytes) {
  const ProcessResult run =
      run_shapes_command({"--predict", "tp=8,cp=2", "--dtype", "bfloat16", "--json", scratch / "r.json"});
  EXPECT_THAT(run.standard_output, HasSubstr("6.2 MiB  2048,1024;1024,384 → 2048,384\n"));
  const auto row = nlohmann::json::parse(read_file(scratch / "r.json"))["operators"][0];
  EXPECT_EQ(row["bytes"], 2 * (2048 * 1024 + 1024 * 384 + 2048 * 384));
  EXPECT_EQ(row["tensors"][1]["dimensions"][1]["law"], "3072/tp");
  EXPECT_THAT(run_shapes_command({"--predict", "tp=5"}).standard_output,
              HasSubstr("MatMul: input.1 dimension 1: 3072/tp would be 3072/5\n"));
  EXPECT_THAT(run_shapes_command({"--predict", "ep=2"}).standard_output, HasSubstr("?,?;?,? → ?,?\n"));
}

TEST_F(ShapeTableCommand, ChecksAnotherTable) {
  const auto check_row = [&](const std::string& row) {
    return run_shapes_command({"--check", scratch.write_file("c.csv", header + row)});
  };
  EXPECT_EQ(check_row(R"(MatMul,4,4,1,4096,"1024,1024;1024,768","1024,768")").exit_status, 0);
  const ProcessResult unsharded = check_row(R"(MatMul,4,4,1,4096,"1024,1024;1024,768","1024,3072")");
  EXPECT_EQ(unsharded.exit_status, 1);
  EXPECT_THAT(unsharded.standard_output,
              HasSubstr("MatMul: row 2: output.0 dimension 1: 3072 instead of 768 (3072/tp)\n"));
  EXPECT_EQ(check_row("MatMul,4,4,1,4096,5,5").exit_status, 1);
  const ProcessResult other = check_row("Add,4,4,1,4096,5,5");
  EXPECT_EQ(other.exit_status, 2);
  EXPECT_THAT(other.standard_error, HasSubstr("c.csv: "));
}

TEST_F(ShapeTableCommand, EscapesOperatorNames) {
  table = scratch.write_file("t.csv", replace_all_copy(example, "MatMul", "=cmd\x1b[2J"));
  EXPECT_THAT(run_shapes_command({"--csv", scratch / "r.csv"}).standard_output, Not(HasSubstr("\x1b")));
  EXPECT_THAT(read_file(scratch / "r.csv"), HasSubstr(R"("'=cmd\x1b[2J",,,1,"input.0",0,"law","4096/cp")"));
}

TEST_F(ShapeTableCommand, RejectsInvalidOptionsAndPreservesInput) {
  for (const std::vector<std::string>& options : std::vector<std::vector<std::string>>{{"--predict", "dp=2"},
                                                                                       {"--predict", "tp=0"},
                                                                                       {"--predict", "tp=2,tp=4"},
                                                                                       {"--tp", "2"},
                                                                                       {"--dtype", "big"},
                                                                                       {"--csv", table}}) {
    const ProcessResult run = run_shapes_command(options);
    EXPECT_EQ(run.exit_status, 2) << options[1];
    EXPECT_EQ(run.standard_output, "");
  }
  EXPECT_EQ(read_file(table), example);
}

TEST_F(ShapeTableCommand, PrintsOnceUnderMpirun) {
  EXPECT_EQ(run_shapes_command({}, 2).standard_output, format_table_laws(example).replace(13, 5, table));
}

}  // namespace
}  // namespace rankdiff::test
