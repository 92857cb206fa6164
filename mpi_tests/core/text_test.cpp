#include "rankdiff/core/text.hpp"

#include <gtest/gtest.h>

namespace rankdiff {

TEST(Text, EscapesControlCharacters) {
  EXPECT_EQ(escape_control_characters("a\x1b[2J\n\xc2\x9b\xc3\xa9"), "a\\x1b[2J\\x0a\\x9b\xc3\xa9");
}

TEST(Text, EscapesBidirectionalControlsButNotAdjacentCodePoints) {
  // NOLINTNEXTLINE(misc-misleading-bidirectional)
  EXPECT_EQ(escape_control_characters("a\xe2\x80\xae\xe2\x81\xa6\xe2\x80\x8f\xd8\x9c\xe2\x80\xa8z"),
            "a\\u202e\\u2066\\u200f\\u061c\\u2028z");
  for (const char* unescaped : {"\u2027\u202f\u2010\u206a", "\u05d0\u0627\u061b", "\xe2\x80"})
    EXPECT_EQ(escape_control_characters(unescaped), unescaped);
}

TEST(Text, FormatsConsecutiveNumbersAsRanges) {
  EXPECT_EQ(format_ranges(std::vector{0, 1, 2, 3, 8, 10, 11}), "0-3,8,10-11");
}

TEST(Text, WildcardMatchesAnySubstring) {
  EXPECT_TRUE(matches_pattern("*.layers.*.mlp", "decoder.layers.12.mlp"));
  EXPECT_TRUE(matches_pattern("a*", "a"));
  EXPECT_FALSE(matches_pattern("ab*ba", "aba"));
  EXPECT_FALSE(matches_pattern("*b*a*", "ab"));
  EXPECT_FALSE(matches_pattern("*.mlp", "decoder.mlp.fc"));
}

TEST(Text, FindsNearestWordForTypo) {
  const std::vector<std::string_view> words = {"ignore", "tolerances", "order"};
  EXPECT_EQ(find_nearest_word("Tolerence", words), "tolerances");
  const std::vector<std::string_view> paths = {"layers.1.mlp.fc1", "layers.1.mlp", "layers.1.mlp.fc2", "layers.12.mlp"};
  EXPECT_EQ(find_nearest_word("layers.1.mlp.f2", paths), "layers.1.mlp.fc2");
  EXPECT_EQ(find_nearest_word("layer.1.mlp", paths), "layers.1.mlp");
}

}  // namespace rankdiff
