#include "rankdiff/import/topology/inference.hpp"

#include <algorithm>
#include <boost/crc.hpp>

#include "import/topology/peers.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"
#include "rankdiff/import/catalog.hpp"

namespace rankdiff {
namespace {

template <class... Args>
[[noreturn]] void fail_ambiguous(fmt::format_string<Args...> message, Args&&... args) {
  throw AmbiguousLayoutError(fmt::format(message, std::forward<Args>(args)...));
}

// One parallel axis, as observed in the dump.
struct ObservedAxis {
  std::string_view name;
  std::vector<int> group;  // empty if the dump does not show it
  int observed_rank = 0;   // the rank on which `group` was observed

  bool is_observed() const { return !group.empty(); }
  int size() const { return std::max<int>(1, static_cast<int>(group.size())); }
  int get_stride() const { return group[1] - group[0]; }
};

// msprobe's `group_id` is the CRC-32 of the group's ranks as Python prints them.
uint32_t compute_group_id(const std::vector<int>& group) {
  const std::string text = format_list(std::vector<int64_t>(group.begin(), group.end()));
  boost::crc_32_type crc;
  crc.process_bytes(text.data(), text.size());
  return crc.checksum();
}

bool have_different_modules(const RankProfile& a, const RankProfile& b) {
  return a.first_module != b.first_module && !a.is_unfinished && !b.is_unfinished && a.has_modules && b.has_modules;
}

class LayoutInference {
 public:
  LayoutInference(const std::vector<int>& recorded_ranks, const LayoutOptions& options, const ProfileSource& source)
      : recorded_ranks_(recorded_ranks),
        options_(options),
        get_profile_(source),
        min_world_size_(recorded_ranks.back() + 1) {
    const auto recorded = std::ranges::find_if(recorded_ranks, [&](int rank) { return !source(rank).is_empty; });
    probed_rank_ = recorded != recorded_ranks.end() ? *recorded : recorded_ranks[0];
    probed_profile_ = source(probed_rank_);
    sampled_ranks_ = {probed_rank_};
    if (probed_profile_.is_unfinished ||
        (probed_profile_.pass_count < 2 && (probed_profile_.has_modules || !probed_profile_.communicates)))
      sample_more_ranks();
  }

  InferredLayout infer_layout() {
    for (const int rank : sampled_ranks_) read_groups(rank);
    for (const int rank : sampled_ranks_) read_pipeline(rank);
    get_layout().tp = resolve_axis_size(tp_, options_.tp);
    get_layout().cp = resolve_axis_size(cp_, options_.cp);
    get_layout().pp = resolve_axis_size(pp_, options_.pp);
    get_layout().ep = resolve_axis_size(ep_, options_.ep);
    resolve_expert_sizes();
    resolve_chunk_count();
    resolve_rank_count();
    get_layout().order = options_.order.value_or(std::string(default_order));
    if (!options_.order && !matches_observed_groups()) infer_order();
    get_layout().finalize();
    check_groups();
    check_weights();
    return result_;
  }

 private:
  Layout& get_layout() { return result_.layout; }
  bool is_recorded(int rank) const { return peers_.is_recorded(rank); }

  // A rank that stopped early may not have used all its groups, so also sample ranks spread evenly over the run.
  void sample_more_ranks() {
    constexpr size_t max_sampled_ranks = 16;
    const size_t count = std::min(recorded_ranks_.size(), max_sampled_ranks);
    for (size_t i = 1; i < count; ++i) {
      const int rank = recorded_ranks_[i * (recorded_ranks_.size() - 1) / (count - 1)];
      if (rank != probed_rank_ && !get_profile_(rank).is_empty) sampled_ranks_.push_back(rank);
    }
    std::ranges::stable_sort(sampled_ranks_, std::greater(), [&](int rank) {
      return std::pair(get_profile_(rank).pass_count, get_profile_(rank).call_count);
    });
    probed_profile_ = get_profile_(probed_rank_ = sampled_ranks_[0]);
  }

  // Follows `next` from `start` until the chain ends, forms a cycle or reaches a rank that was not recorded.
  std::vector<int> follow_chain(int start, int (PeerFinder::*next)(int) const) const {
    std::vector<int> chain = {start};
    for (int current = (peers_.*next)(start); current >= 0 && !std::ranges::contains(chain, current);
         current = (peers_.*next)(current)) {
      chain.push_back(current);
      if (!is_recorded(current)) break;
    }
    return chain;
  }

  void read_groups(int rank) {
    const RankProfile& profile = get_profile_(rank);
    const auto observe_axis = [&](ObservedAxis& axis, std::vector<int> group) {
      std::ranges::sort(group);
      if (!axis.is_observed() && std::ranges::binary_search(group, rank)) axis = {axis.name, std::move(group), rank};
    };
    const std::vector<std::vector<int>> groups = peers_.find_tensor_groups(rank);
    // Without modules, a group could also be an expert group, so the user's options take precedence.
    if (!profile.has_modules && groups.size() > 1 && !options_.tp)
      fail_ambiguous(
          "the dump records no modules, so its process groups cannot be assigned to parallel axes: give --tp, and --cp "
          "and --ep if they are used");
    if (!groups.empty() && (profile.has_modules || !(options_.tp || (options_.cp && profile.weights.empty()))))
      observe_axis(tp_, groups[0]);
    observe_axis(cp_, resolve_context_group(rank));
    observe_axis(ep_, peers_.get_group_ranks(profile.expert_group));
  }

  // Replicas may exchange activations too, and part of a cp group may be unobservable. In both cases --cp takes
  // precedence.
  std::vector<int> resolve_context_group(int rank) const {
    std::vector<int> group = peers_.find_context_group(rank);
    if (!options_.cp || std::ssize(group) == *options_.cp) return group;
    group = peers_.find_context_group(rank, true);
    return group.empty() || *options_.cp % std::ssize(group) == 0 ? std::vector<int>() : group;
  }

  // True if the dump of `rank` is missing, or ends before its first send to the next pipeline stage.
  bool may_hide_next_stage(int rank, int stride) const {
    if (!is_recorded(rank)) return true;
    const RankProfile& profile = get_profile_(rank);
    return peers_.find_next_stage(rank) < 0 && profile.pass_count < 2 &&
           (profile.is_empty || profile.is_unfinished || profile.has_modules != probed_profile_.has_modules ||
            (is_recorded(rank + stride) && peers_.find_previous_stage(rank + stride) == rank));
  }

  void read_pipeline(int start) {
    if (pp_.is_observed()) return;
    std::vector<int> chain = follow_chain(start, &PeerFinder::find_next_stage);
    for (const int rank : follow_chain(start, &PeerFinder::find_previous_stage)) {
      if (!std::ranges::contains(chain, rank)) chain.push_back(rank);
    }
    if (chain.size() == 1) return;
    std::ranges::sort(chain);
    pp_ = {pp_.name, chain, start};
    const auto may_hide_more_stages = [&](int rank) {
      return may_hide_next_stage(rank, pp_.get_stride()) && (rank != chain[0] || rank >= pp_.get_stride());
    };
    if (std::ranges::none_of(chain, may_hide_more_stages)) return;
    // The pipeline may extend beyond the recorded ranks. Find its size from the group's checksum, or else from --pp.
    constexpr int max_stages = 256;
    const int stride = pp_.get_stride();
    for (int first = chain[0]; first >= 0 && first > chain[0] - max_stages * stride; first -= stride) {
      for (int size = (chain.back() - first) / stride + 1; size <= max_stages; ++size) {
        std::vector<int> group = make_arithmetic_sequence(first, stride, size);
        if (group.back() >= max_ranks || compute_group_id(group) != get_profile_(start).pipeline_group_id) continue;
        pp_.group = std::move(group);
        return;
      }
    }
    // pp is usually the slowest axis, so by default assume that the group spans all ranks.
    const int spanning_size = std::max(chain.back(), recorded_ranks_.back()) / stride + 1;
    const int size = std::max(pp_.size(), std::min(options_.pp.value_or(spanning_size), max_ranks / stride));
    pp_.group = make_arithmetic_sequence(chain[0] - chain[0] / stride % size * stride, stride, size);
  }

  int resolve_axis_size(const ObservedAxis& axis, std::optional<int> option_value) {
    if (option_value && axis.is_observed() && *option_value != axis.size()) {
      fail("--{} {} was given, but the dump shows {} {}: the group of rank {} is rank(s) {}", axis.name, *option_value,
           axis.name, axis.size(), axis.observed_rank, format_ranges(axis.group));
    }
    if (!option_value && axis.size() > 1) result_.inferred_axes.emplace_back(axis.name);
    return option_value.value_or(axis.size());
  }

  // The group that counts the experts' tokens holds etp * ep ranks.
  void resolve_expert_sizes() {
    get_layout().etp = options_.etp.value_or(get_layout().tp);
    if (!probed_profile_.has_experts && probed_profile_.has_modules && get_layout().ep > 1) {
      fail(
          "--ep {} was given, but no module name matches the `experts` patterns; add the name of the expert modules to "
          "`experts` in --config",
          get_layout().ep);
    }
    if (!probed_profile_.has_experts) return;
    const int dispatch_size =
        std::max<int>(1, static_cast<int>(peers_.get_group_ranks(probed_profile_.dispatch_group).size()));
    if (dispatch_size == 1) return resolve_experts_without_groups();
    if (!ep_.is_observed() && !options_.ep && dispatch_size > get_layout().etp &&
        dispatch_size % get_layout().etp == 0) {
      get_layout().ep = dispatch_size / get_layout().etp;
      result_.inferred_axes.emplace_back("ep");
    }
    if (dispatch_size % get_layout().ep != 0) {
      fail("--ep {} was given, but the dump shows that {} rank(s) share their experts", get_layout().ep, dispatch_size);
    }
    const int etp = dispatch_size / get_layout().ep;
    if (etp == get_layout().etp || etp > get_layout().tp) return;
    if (options_.etp) fail("--etp {} was given, but the dump shows etp {}", *options_.etp, etp);
    get_layout().etp = etp;
    result_.inferred_axes.emplace_back("etp");
  }

  // No process group was recorded next to the experts: the dump level records none, or the tokens are exchanged outside
  // the framework's collectives.
  void resolve_experts_without_groups() {
    if (probed_profile_.communicates && !options_.etp && get_layout().etp > 1) {
      get_layout().etp = 1;
      result_.inferred_axes.emplace_back("etp");
    }
    if (options_.ep) return;
    // If etp < tp, the ranks of one tp group may already hold different experts.
    const int holder_count = peers_.count_expert_holders(probed_rank_, get_layout().tp);
    const bool spans_tp =
        get_layout().etp < get_layout().tp && is_recorded(probed_rank_ + 1) &&
        compute_common_fraction(probed_profile_.expert_weights, get_profile_(probed_rank_ + 1).expert_weights) == 0;
    get_layout().ep = holder_count * (spans_tp ? get_layout().tp : 1);
    if (get_layout().ep > 1) result_.inferred_axes.emplace_back("ep");
  }

  void resolve_chunk_count() {
    int chunk_count = 1;
    for (const int rank : sampled_ranks_) chunk_count = std::max(chunk_count, get_profile_(rank).chunk_count);
    if (pp_.is_observed() && !probed_profile_.has_backward && probed_profile_.has_modules &&
        is_recorded(pp_.group.back())) {
      // If the last stage sends its output, the receiver is a chunk that no rank has reached yet.
      const RankProfile& last = get_profile_(pp_.group.back());
      if (last.sends_last_chunk_output && !last.has_backward) chunk_count = std::max(chunk_count, last.chunk_count + 1);
    }
    const bool has_all_chunks = probed_profile_.has_modules &&
                                (probed_profile_.has_backward || !probed_profile_.is_unfinished) &&
                                probed_profile_.pass_count > 1;
    if (options_.vpp &&
        (*options_.vpp < chunk_count || (has_all_chunks && get_layout().pp > 1 && *options_.vpp > chunk_count))) {
      fail("--vpp {} was given, but rank {} holds {} model chunk(s)", *options_.vpp, probed_rank_, chunk_count);
    }
    get_layout().vpp = options_.vpp.value_or(get_layout().pp > 1 ? chunk_count : 1);
    if (!options_.vpp && get_layout().vpp > 1) result_.inferred_axes.emplace_back("vpp");
  }

  // Only a subset of the ranks may be recorded: the groups name other ranks, and a gap in the rank numbers means that
  // the last ranks may be missing too.
  void resolve_rank_count() {
    int ranks = std::max(min_world_size_, probed_profile_.recorder.world_size);
    for (const ObservedAxis* axis : {&tp_, &cp_, &pp_, &ep_}) {
      if (axis->size() == 1) continue;
      const int64_t span = int64_t{axis->get_stride()} * axis->size();
      ranks = static_cast<int>(
          std::min<int64_t>(max_ranks, (std::max(ranks, axis->group.back() + 1) + span - 1) / span * span));
    }
    const double model_ranks = static_cast<double>(get_layout().tp) * get_layout().cp * get_layout().pp;
    if (std::ssize(recorded_ranks_) < min_world_size_ && model_ranks < max_ranks) {
      ranks = static_cast<int>(std::ceil(ranks / model_ranks) * model_ranks);
    }
    const bool is_subset = std::ssize(recorded_ranks_) < ranks;
    if (options_.rank_size && (is_subset ? *options_.rank_size < ranks : *options_.rank_size != ranks)) {
      fail("--rank-size {} was given, but the dump has {} rank(s){}", *options_.rank_size, ranks,
           is_subset ? fmt::format(", of which {} were recorded", format_ranges(recorded_ranks_)) : "");
    }
    get_layout().rank_count = options_.rank_size.value_or(ranks);
  }

  const ObservedAxis* find_mismatched_axis(const Layout& candidate) const {
    for (const ObservedAxis* axis : {&tp_, &cp_, &pp_, &ep_}) {
      if (axis->size() > 1 && candidate.get_group(axis->observed_rank, axis->name) != axis->group) return axis;
    }
    return nullptr;
  }

  bool matches_observed_groups() {
    get_layout().finalize();
    return find_mismatched_axis(get_layout()) == nullptr;
  }

  // Tries all 120 orders lexicographically from the default, and keeps the first that matches the observed groups.
  void infer_order() {
    const std::vector<std::string_view> axes = split(default_order, '-');
    std::vector<int> permutation = make_arithmetic_sequence(0, 1, static_cast<int>(axes.size()));
    while (std::ranges::next_permutation(permutation).found) {
      get_layout().order.clear();
      for (const int axis : permutation)
        get_layout().order.append(get_layout().order.empty() ? "" : "-").append(axes[axis]);
      if (!matches_observed_groups()) continue;
      result_.inferred_axes.emplace_back("order");
      return;
    }
    get_layout().order = default_order;
  }

  void check_groups() {
    if (const ObservedAxis* axis = find_mismatched_axis(get_layout())) {
      fail("{} puts rank {} in the {} group {}, but the dump shows {}",
           options_.order ? "--order " + *options_.order : "no --order matches the recorded groups: the default order",
           axis->observed_rank, axis->name, format_ranges(get_layout().get_group(axis->observed_rank, axis->name)),
           format_ranges(axis->group));
    }
  }

  // Returns the highest other recorded rank in the probed rank's group along `axis`, or -1 if it is missing or empty.
  int find_peer_along_axis(std::string_view axis) {
    const std::vector<int> group = get_layout().get_group(probed_rank_, axis);
    const auto peer =
        std::find_if(group.rbegin(), group.rend(), [&](int rank) { return rank != probed_rank_ && is_recorded(rank); });
    return peer != group.rend() && !get_profile_(*peer).is_empty ? *peer : -1;
  }

  // For an axis without a recorded group, the weights still distinguish replicas from shards and stages.
  void check_weights() {
    for (const ObservedAxis* axis : {&tp_, &pp_}) {
      const int peer = axis->is_observed() ? -1 : find_peer_along_axis(axis->name);
      if (peer < 0) continue;
      const int size = axis == &tp_ ? get_layout().tp : get_layout().pp;
      if (compute_common_fraction(probed_profile_.weights, get_profile_(peer).weights) == 1) {
        fail("--{} {} was given, but ranks {} and {} hold the same weights", axis->name, size, probed_rank_, peer);
      }
      if (axis == &tp_ && have_different_modules(probed_profile_, get_profile_(peer))) {
        fail("--tp {} was given, but ranks {} and {} run different modules", size, probed_rank_, peer);
      }
    }
    // A rank that completed a pass has used all its groups, provided that the dump records communication.
    const bool records_groups = (probed_profile_.communicates || probed_profile_.properties.is_sketched) &&
                                (probed_profile_.pass_count > 1 || !probed_profile_.is_unfinished);
    if (get_layout().dp > 1 && !records_groups && !(options_.tp && options_.pp)) check_replicas();
  }

  void check_replicas() {
    if (probed_profile_.merged_cp > 0) return;
    const int peer = find_peer_along_axis("dp");
    if (probed_profile_.is_unfinished && probed_profile_.pass_count < 2 && !pp_.is_observed() && !options_.pp &&
        (peer < 0 || !(compute_common_fraction(probed_profile_.weights, get_profile_(peer).weights) >= 0.5))) {
      fail_ambiguous("the ranks stopped too early to infer their layout (rank {} last reached {}): give --tp and --pp",
                     probed_rank_, probed_profile_.last_call);
    }
    if (peer < 0 || (probed_profile_.is_unfinished && pp_.is_observed() && (tp_.is_observed() || options_.tp))) return;
    const RankProfile& other = get_profile_(peer);
    const double common_fraction = compute_common_fraction(probed_profile_.weights, other.weights);
    if (common_fraction < 0.5 || have_different_modules(probed_profile_, other)) {
      fail_ambiguous("the dump shows no process groups, and ranks {} and {} hold different weights: give --tp and --pp",
                     probed_rank_, peer);
    }
    if (std::isnan(common_fraction) && !options_.tp && !options_.pp && !options_.cp && !options_.ep &&
        !tp_.is_observed()) {
      fail_ambiguous("the dump shows neither process groups nor weights for its {} ranks: give --tp and --pp",
                     get_layout().rank_count);
    }
    if (!options_.ep && get_layout().ep == 1 &&
        compute_common_fraction(probed_profile_.expert_weights, other.expert_weights) < 0.5) {
      fail_ambiguous("the dump shows no process groups, and ranks {} and {} hold different experts: give --ep",
                     probed_rank_, peer);
    }
    if (!options_.cp)
      result_.assumption =
          "ranks with equal weights are assumed to be dp replicas; give --cp if they split the sequence";
  }

  const std::vector<int>& recorded_ranks_;
  const LayoutOptions& options_;
  const ProfileSource& get_profile_;
  const PeerFinder peers_{recorded_ranks_, get_profile_};
  int min_world_size_, probed_rank_ = 0;
  RankProfile probed_profile_;
  std::vector<int> sampled_ranks_;  // the ranks whose groups are read; the first is the probed rank
  ObservedAxis tp_{"tp"}, cp_{"cp"}, pp_{"pp"}, ep_{"ep"};
  InferredLayout result_;
};

}  // namespace

InferredLayout infer_layout(const std::vector<int>& recorded_ranks, const LayoutOptions& options,
                            const ProfileSource& source) {
  return LayoutInference(recorded_ranks, options, source).infer_layout();
}

}  // namespace rankdiff
