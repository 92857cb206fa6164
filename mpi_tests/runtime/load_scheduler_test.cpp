#include "rankdiff/runtime/load_scheduler.hpp"

#include <gmock/gmock.h>

namespace rankdiff {
namespace {
using testing::Each;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;
using testing::SizeIs;

constexpr uint64_t megabyte = 1 << 20;

std::vector<uint64_t> get_filled_round(std::vector<uint64_t> costs, const std::vector<uint64_t>& upcoming,
                                       uint64_t batch_bytes) {
  auto next = upcoming.begin();
  fill_round(
      costs, 2, batch_bytes, [&] { return next == upcoming.end() ? std::nullopt : std::optional(*next); },
      [&] { ++next; });
  return costs;
}

TEST(LoadScheduler, FillsRoundUpToLoadOfBusiestProcess) {
  EXPECT_THAT(get_filled_round({20}, {40, 20, 20, 20}, 0), ElementsAre(20, 40, 20));
  EXPECT_THAT(get_filled_round({20}, {20, 20, 20, 20, 20}, 45), SizeIs(4));
}

TEST(LoadScheduler, DoesNotSplitBalancedOrSmallDirectories) {
  const LoadSchedule balanced = schedule_directories(std::vector{200 * megabyte, 400 * megabyte, 200 * megabyte}, 2);
  EXPECT_THAT(balanced.directories, ElementsAre(ElementsAre(0, 2), ElementsAre(1)));
  EXPECT_THAT(balanced.ranges, Each(IsEmpty()));
  EXPECT_THAT(schedule_directories(std::vector{megabyte}, 4).ranges, Each(IsEmpty()));
}

TEST(LoadScheduler, SplitsLargeDirectoryAmongAllProcesses) {
  const LoadSchedule schedule = schedule_directories(std::vector{megabyte / 2, 400 * megabyte}, 2);
  EXPECT_THAT(schedule.ranges, ElementsAre(ElementsAre(FieldsAre(1, 0, 0.5)), ElementsAre(FieldsAre(1, 0.5, 1))));
  EXPECT_THAT(schedule.directories, ElementsAre(ElementsAre(0), ElementsAre(1)));
}

TEST(LoadScheduler, RangesCoverEachDirectoryOnceInOrder) {
  const std::vector costs = {311 * megabyte, 293 * megabyte, 307 * megabyte};
  for (int process_count = 5; process_count < 200; ++process_count) {
    std::vector<double> covered_fractions(costs.size());
    for (const std::vector<FileRange>& ranges : schedule_directories(costs, process_count).ranges) {
      for (const FileRange& range : ranges)
        EXPECT_EQ(std::exchange(covered_fractions[range.directory_index], range.to), range.from);
    }
    EXPECT_THAT(covered_fractions, Each(1)) << process_count;
  }
}

}  // namespace
}  // namespace rankdiff
