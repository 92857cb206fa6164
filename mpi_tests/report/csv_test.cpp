#include "rankdiff/report/csv.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace rankdiff {
namespace {

std::string format_cell(std::string_view text) {
  CsvWriter writer;
  writer.add_text(text);
  return writer.take_rows();
}

TEST(Csv, QuotesText) {
  EXPECT_EQ(format_cell(R"(a,"b"\c)"), R"("a,""b""\c")");
  EXPECT_EQ(format_cell("a=b"), R"("a=b")");
  EXPECT_EQ(format_cell(""), "");
}

TEST(Csv, EscapesFormulaPrefixes) {
  for (const std::string formula : {"=1+1", "+1", "-1+1", "@SUM(A1)", "  =1"})
    EXPECT_EQ(format_cell(formula), fmt::format("\"'{}\"", formula));
  EXPECT_EQ(format_cell("\t=1"), R"("'\x09=1")");
  EXPECT_EQ(format_cell("a\r\n=1"), R"("a\x0d\x0a=1")");
}

TEST(Csv, WritesRowsOfNumbers) {
  CsvWriter writer;
  writer.add_blank();
  writer.add_number(-3);
  writer.add_number(0.1F);
  writer.add_number(-2.5e-300);
  writer.end_row();
  for (const double value : {NAN, -NAN, INFINITY, -INFINITY}) writer.add_number(value);
  writer.add_text(intern("=x"));
  writer.end_row();
  EXPECT_EQ(writer.take_rows(), ",-3,0.1,-2.5e-300\nnan,nan,inf,'-inf,\"'=x\"\n");
  EXPECT_EQ(writer.take_rows(), "");
}

}  // namespace
}  // namespace rankdiff
