#include "rankdiff/analysis/audit/collective_log.hpp"

#include <algorithm>
#include <optional>

#include "rankdiff/analysis/measure/merged_statistics.hpp"

namespace rankdiff {
namespace {

using MessageParts = std::span<const Message>;

bool is_recorded(const Value& value) {
  return value.known_fields != 0 || (value.dtype != DType::unknown && value.get_element_count() == 0);
}

StatisticsPool pool_message_values(MessageParts parts, Value Message::* value_member) {
  StatisticsPool pool;
  for (const Message& part : parts) pool.add(part.*value_member);
  return pool;
}

class CollectiveCheck {
 public:
  explicit CollectiveCheck(MessageParts parts) : parts_(parts), operation_(parts[0].operation) {
    for (const Message& part : parts) ranks_.push_back(part.rank);
  }

  std::optional<Discrepancy> find_discrepancy() const {
    if (parts_[0].is_point_to_point()) return check_transfer();
    if (auto found = check_arguments()) return found;
    const auto is_checkable = [](const Message& part) {
      return !part.is_deferred && is_recorded(part.sent) && is_recorded(part.received) && !part.sent.is_non_finite();
    };
    const auto may_be_incomplete = [this](const Message& part) { return this->may_be_incomplete(part); };
    if (!std::ranges::all_of(parts_, is_checkable) || std::ranges::all_of(parts_, may_be_incomplete))
      return std::nullopt;
    if (auto found = check_equal_results()) return found;
    return check_reduced_statistics();
  }

 private:
  Discrepancy make_discrepancy(Reason kind, std::vector<int> ranks, ViolationCode code, double expected = NAN,
                               double actual = NAN) const {
    const int32_t node = std::ranges::find(parts_, ranks[0], &Message::rank)->node;
    const Violation violation{.code = code,
                              .operation = operation_,
                              .group_ranks = intern_rank_list(ranks_),
                              .faulty_ranks = intern_rank_list(ranks),
                              .expected = expected,
                              .actual = actual};
    return {kind, node, std::move(ranks), violation};
  }

  // True if `part` looks as it would if the collective was recorded before it completed: its output is its input, a
  // shard of its input, or a buffer that is unrelated to what was sent.
  bool may_be_incomplete(const Message& part) const {
    const Statistics &sent = part.sent.stats, &received = part.received.stats;
    if (are_identical(part.sent, part.received)) return true;
    if (!part.is_coalescible) return false;
    if (operation_ == Operation::all_gather) {
      const auto has_same_result = [&](const Message& other_part) {
        return are_identical(other_part.received, part.received);
      };
      const bool has_completed = received.max == pool_message_values(parts_, &Message::sent).get_stats().max &&
                                 std::ranges::all_of(parts_, has_same_result);
      return !has_completed && !(std::abs(received.mean - compute_expected_mean()) <= compute_mean_tolerance());
    }
    return operation_ == Operation::reduce_scatter && received.max <= sent.max && received.min >= sent.min &&
           received.norm <= sent.norm;
  }

  std::optional<Discrepancy> check_transfer() const {
    const bool first_sends = parts_[0].operation == Operation::send;
    const Message &sender = parts_[first_sends ? 0 : 1], &receiver = parts_[first_sends ? 1 : 0];
    const Value& sent = sender.sent;
    Value received = receiver.received;
    if (sent.known_fields == 0 || received.known_fields == 0 ||
        sent.get_element_count() != received.get_element_count())
      return std::nullopt;
    received.list = sent.list;
    if (do_replicas_agree(sent, received, false)) return std::nullopt;
    return Discrepancy{Reason::value,
                       receiver.node,
                       {receiver.rank},
                       {.code = ViolationCode::transfer_mismatch,
                        .tensors = {make_snapshot(sender.rank, sent), make_snapshot(receiver.rank, received)}}};
  }

  std::optional<Discrepancy> check_arguments() const {
    const auto have_equal_arguments = [&](size_t i, size_t j) {
      const Message &a = parts_[i], &b = parts_[j];
      if (a.sent.dtype == DType::unknown || b.sent.dtype == DType::unknown) return true;
      return a.sent.dtype == b.sent.dtype &&
             (!a.is_reduction() ||
              (a.reduction == b.reduction && a.sent.get_element_count() == b.sent.get_element_count()));
    };
    std::vector<int> minority_ranks = find_minority_ranks(ranks_, have_equal_arguments);
    if (minority_ranks.empty()) return std::nullopt;
    return make_discrepancy(Reason::structure, minority_ranks, ViolationCode::collective_arguments);
  }

  // Returns the Mean of the result that the inputs imply; NaN if their Means do not determine it.
  double compute_expected_mean() const {
    const StatisticsPool sent = pool_message_values(parts_, &Message::sent);
    if ((sent.get_known_fields() & known_mean) == 0) return NAN;
    if (operation_ == Operation::all_gather || operation_ == Operation::all_to_all) return sent.get_stats().mean;
    if (operation_ == Operation::broadcast) {
      const auto root = std::ranges::find(parts_, parts_[0].root, &Message::rank);
      return root != parts_.end() ? root->sent.stats.mean : NAN;
    }
    if (operation_ != Operation::all_reduce && operation_ != Operation::reduce_scatter) return NAN;
    if (parts_[0].reduction == Reduction::average) return sent.get_stats().mean;
    return parts_[0].reduction == Reduction::sum ? sent.get_stats().mean * static_cast<double>(parts_.size()) : NAN;
  }

  // Covers the round-off of the additions and of the recorded statistics.
  double compute_mean_tolerance() const {
    double magnitude = 0;
    for (const Message& part : parts_) {
      const Statistics& stats = part.sent.stats;
      const bool has_norm =
          part.sent.has_field(known_norm) && std::isfinite(stats.norm) && part.sent.get_element_count() > 0;
      magnitude += has_norm ? stats.norm / std::sqrt(part.sent.get_element_count())
                            : std::max(std::abs(stats.max), std::abs(stats.min));
    }
    constexpr double rounding_count = 2, accumulation_count = 32;
    return magnitude *
           (rounding_count * get_epsilon(parts_[0].sent.dtype) + accumulation_count * get_epsilon(DType::float32));
  }

  std::optional<Discrepancy> check_equal_results() const {
    if (operation_ != Operation::all_reduce && operation_ != Operation::all_gather &&
        operation_ != Operation::broadcast)
      return std::nullopt;
    std::vector<int> minority_ranks = find_minority_ranks(
        ranks_, [&](size_t i, size_t j) { return do_replicas_agree(parts_[i].received, parts_[j].received, false); });
    if (minority_ranks.empty()) return std::nullopt;
    const double expected = compute_expected_mean(), tolerance = compute_mean_tolerance();
    std::vector<int> deviating_ranks;
    for (const Message& part : parts_) {
      if (std::abs(part.received.stats.mean - expected) > tolerance || part.received.is_non_finite())
        deviating_ranks.push_back(part.rank);
    }
    if (!deviating_ranks.empty() && deviating_ranks.size() < minority_ranks.size()) minority_ranks = deviating_ranks;
    return make_discrepancy(Reason::replica_mismatch, minority_ranks, ViolationCode::collective_results);
  }

  std::optional<Discrepancy> check_reduced_statistics() const {
    const StatisticsPool sent = pool_message_values(parts_, &Message::sent),
                         received = pool_message_values(parts_, &Message::received);
    const double expected = compute_expected_mean();
    if ((received.get_known_fields() & known_mean) != 0 && std::isfinite(received.get_stats().mean) &&
        std::abs(received.get_stats().mean - expected) > compute_mean_tolerance()) {
      return make_discrepancy(Reason::value, ranks_, ViolationCode::collective_mean, expected,
                              received.get_stats().mean);
    }
    const bool preserves_max = operation_ == Operation::all_gather || operation_ == Operation::all_to_all ||
                               (operation_ == Operation::all_reduce && parts_[0].reduction == Reduction::max);
    if (preserves_max && (sent.get_known_fields() & received.get_known_fields() & known_extremes) != 0 &&
        sent.get_stats().max != received.get_stats().max) {
      return make_discrepancy(Reason::value, ranks_, ViolationCode::collective_max, sent.get_stats().max,
                              received.get_stats().max);
    }
    return std::nullopt;
  }

  MessageParts parts_;
  Operation operation_;
  std::vector<int> ranks_;
};

}  // namespace

Discrepancy make_skipped_collective(const Message& part, std::vector<int> skipping_ranks) {
  const Violation violation{.code = ViolationCode::collective_skipped,
                            .operation = part.operation,
                            .faulty_ranks = intern_rank_list(skipping_ranks),
                            .tensors = {TensorSnapshot{.rank = part.rank}}};
  return {Reason::structure, part.node, std::move(skipping_ranks), violation, part.time};
}

std::vector<int> find_minority_ranks(std::span<const int> ranks, const std::function<bool(size_t, size_t)>& agree) {
  std::vector<size_t> representatives, sizes, set_indices;
  for (size_t i = 0; i < ranks.size(); ++i) {
    set_indices.push_back(
        std::ranges::find_if(representatives, [&](size_t representative) { return agree(representative, i); }) -
        representatives.begin());
    if (set_indices.back() == representatives.size()) representatives.push_back(i);
    sizes.resize(representatives.size());
    ++sizes[set_indices.back()];
  }
  std::vector<int> minority_ranks;
  if (representatives.size() <= 1) return minority_ranks;
  const auto largest = std::ranges::max_element(sizes);
  const bool is_tie = std::ranges::count(sizes, *largest) > 1;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (is_tie || sizes.begin() + static_cast<ptrdiff_t>(set_indices[i]) != largest) minority_ranks.push_back(ranks[i]);
  }
  std::ranges::sort(minority_ranks);
  minority_ranks.erase(std::unique(minority_ranks.begin(), minority_ranks.end()), minority_ranks.end());
  return minority_ranks;
}

std::vector<int> CollectiveLog::get_group_ranks(const Message& message) const {
  std::vector<int> ranks(get_list(message.channel).begin(), get_list(message.channel).end());
  for (int rank = 0; is_empty(message.channel) && rank < world_size_; ++rank) ranks.push_back(rank);
  return ranks;
}

void CollectiveLog::add_message(const Message& message) {
  const size_t size = is_empty(message.channel) ? world_size_ : get_list(message.channel).size();
  if (size < 2) return;
  const auto entry = pending_.try_emplace({message.channel, message.get_operation_family(), message.sequence}).first;
  std::vector<Message>& parts = entry->second;
  parts.insert(std::ranges::upper_bound(parts, message.rank, {}, &Message::rank), message);
  if (parts.size() < size) return;
  if (auto found = CollectiveCheck(parts).find_discrepancy()) {
    found->time = std::ranges::find(parts, found->ranks[0], &Message::rank)->time;
    discrepancies_.push_back(std::move(*found));
  }
  pending_.erase(entry);
}

std::vector<std::vector<Message>> CollectiveLog::get_pending_collectives() const {
  std::vector<std::vector<Message>> pending_collectives;
  pending_collectives.reserve(pending_.size());
  for (const auto& [key, parts] : pending_) pending_collectives.push_back(parts);
  std::ranges::sort(pending_collectives, {}, [](const std::vector<Message>& parts) {
    return std::tuple(parts[0].node, parts[0].rank, parts[0].time, parts[0].operation, parts[0].root,
                      parts[0].sequence);
  });
  return pending_collectives;
}

}  // namespace rankdiff
