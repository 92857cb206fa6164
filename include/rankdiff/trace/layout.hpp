#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace rankdiff {

inline constexpr int max_ranks = 1 << 20;
inline constexpr std::string_view default_order = "tp-cp-ep-dp-pp";

struct Coordinates {
  int tp = 0, cp = 0, dp = 0, pp = 0;

  bool operator==(const Coordinates&) const = default;
};

// The parallel layout of a run. The first axis of `order` varies fastest.
// Expert layers partition the same ranks differently, as etp * ep * (expert dp) * pp.
struct Layout {
  int rank_count = 1, tp = 1, pp = 1, vpp = 1, cp = 1, ep = 1, etp = 1, dp = 1;
  std::string order{default_order};
  // For a dump written by `export --dump`: the cp size of the original run, which still scales the gradients. Else 0.
  int merged_cp = 0;

  // Derives dp and the strides. Throws Error if the sizes or `order` are inconsistent with `rank_count`.
  void finalize();

  Coordinates get_coordinates(int rank) const;
  int get_rank(const Coordinates& coordinates) const;
  // The rank distance between neighbors along `axis`, which is one of tp, cp, dp, pp and ep.
  int get_stride(std::string_view axis) const;
  int get_expert_rank(int rank) const { return rank / ep_stride_ % ep; }
  // The ranks that differ from `rank` only along `axis`.
  std::vector<int> get_group(int rank, std::string_view axis) const;
  // The number of adjacent dp replicas that share one set of experts, and so must be compared together.
  int count_replicas_per_expert_group() const;
  // For example "4 ranks: tp 2, pp 2".
  std::string format_description() const;

 private:
  Coordinates strides_{1, 1, 1, 1};
  int ep_stride_ = 1;
};

struct InferredLayout {
  Layout layout;
  std::vector<std::string> inferred_axes;  // the axes that were inferred from the dump, not given as options
  std::string assumption;                  // message about what neither the dump nor the options determine
};

// The layout options that the user gave for one run.
struct LayoutOptions {
  std::optional<int> tp, pp, vpp, cp, ep, etp, rank_size;
  std::optional<std::string> order;

  bool implies_several_ranks() const {
    return std::max({tp.value_or(1), pp.value_or(1), cp.value_or(1), ep.value_or(1), rank_size.value_or(1)}) > 1;
  }
};

}  // namespace rankdiff
