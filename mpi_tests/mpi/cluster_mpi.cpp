#include <gmock/gmock.h>

#include "mpi/world.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/runtime/archive.hpp"

namespace rankdiff {
namespace {
using test::get_world;

std::string make_test_message(int from, int to) {
  return std::string(static_cast<size_t>(from) * 70'000, '.') + fmt::format("{} to {}", from, to);
}

TEST(Cluster, ExchangeDeliversEachMessageToItsProcess) {
  std::vector<std::string> outgoing(get_world().size());
  for (int to = 0; to < get_world().size(); ++to) outgoing[to] = make_test_message(get_world().get_process_index(), to);
  const std::vector<std::string> incoming = get_world().exchange(outgoing);
  for (int from = 0; from < get_world().size(); ++from)
    EXPECT_EQ(incoming[from], make_test_message(from, get_world().get_process_index()));
}

TEST(Cluster, SymbolsKeepTheirTextAcrossProcesses) {
  for (int i = 0; i < get_world().get_process_index() * 3; ++i) intern(fmt::format("padding {}", i));
  std::vector<Symbol> local_data = {intern("shared"), Symbol{},
                                    intern(fmt::format("from {}", get_world().get_process_index()))};
  const std::vector<std::string> messages = get_world().gather_all(pack(local_data));
  for (int from = 0; from < get_world().size(); ++from) {
    EXPECT_THAT(unpack<std::vector<Symbol>>(messages[from]),
                testing::ElementsAre(intern("shared"), Symbol{}, intern(fmt::format("from {}", from))));
  }
}

TEST(Cluster, GathersMessagesOfUnequalSizes) {
  const auto make_gathered_message = [](int from) { return from == 1 ? "" : make_test_message(from, from); };
  const std::vector<std::string> messages =
      get_world().gather_all(make_gathered_message(get_world().get_process_index()));
  for (int from = 0; from < get_world().size(); ++from) EXPECT_EQ(messages[from], make_gathered_message(from));
}

TEST(Cluster, ReducesToElementwiseMaximum) {
  std::vector<double> values = {1.0 * get_world().get_process_index(), -1.0 * get_world().get_process_index()};
  get_world().reduce_max(values);
  EXPECT_THAT(values, testing::ElementsAre(get_world().size() - 1, 0));
}

TEST(Cluster, PropagatesFailureAtNextCollective) {
  const auto work = [] {
    if (get_world().get_process_index() == get_world().size() - 1) fail("injected failure");
    get_world().gather_all("payload");
  };
  EXPECT_THAT([&] { get_world().run_collectively(work); }, testing::ThrowsMessage<Error>("injected failure"));
}

// These take 5 GB of memory in each process, so they run only with --gtest_also_run_disabled_tests.
TEST(Cluster, DISABLED_ExchangesMessageOverTwoGigabytes) {
  constexpr size_t size = (size_t{1} << 31) + 5;
  std::vector<std::string> outgoing(get_world().size());
  if (get_world().is_root()) outgoing.back().assign(size - 1, 'a').push_back('z');
  const std::vector<std::string> incoming = get_world().exchange(std::move(outgoing));
  if (get_world().get_process_index() == get_world().size() - 1) {
    EXPECT_EQ(incoming[0].find_first_not_of('a'), size - 1);
    EXPECT_EQ(incoming[0].back(), 'z');
  }
}

TEST(Cluster, DISABLED_GathersMessageOverTwoGigabytes) {
  constexpr size_t size = (size_t{1} << 31) + 5;
  std::string local_data = "short";
  if (get_world().is_root()) local_data.assign(size - 1, 'a').push_back('z');
  const std::vector<std::string> messages = get_world().gather_all(std::move(local_data));
  EXPECT_EQ(messages[0].find_first_not_of('a'), size - 1);
  EXPECT_EQ(messages.back().back(), get_world().size() > 1 ? 't' : 'z');
}

}  // namespace
}  // namespace rankdiff
