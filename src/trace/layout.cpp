#include "rankdiff/trace/layout.hpp"

#include <algorithm>
#include <map>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

constexpr int max_shards = 4096, max_stages = 4096;

using AxisSizes = std::map<std::string_view, int>;

int compute_axis_stride(std::string_view order, const AxisSizes& sizes, std::string_view axis) {
  int stride = 1;
  for (const std::string_view current_axis : split(order, '-')) {
    if (current_axis == axis) break;
    stride *= sizes.at(current_axis);
  }
  return stride;
}

void check_order(const std::string& order, const AxisSizes& sizes) {
  const std::vector<std::string_view> axes = split(order, '-');
  for (const std::string_view axis : axes) {
    if (!sizes.contains(axis)) fail("--order {}: unknown axis '{}'; the axes are tp, cp, ep, dp and pp", order, axis);
    if (std::ranges::count(axes, axis) > 1) fail("--order {}: duplicate axis '{}'", order, axis);
  }
  for (const auto& [axis, size] : sizes) {
    if (size > 1 && !std::ranges::contains(axes, axis))
      fail("--order {}: {} is {}, so the order must include it", order, axis, size);
  }
}

}  // namespace

void Layout::finalize() {
  const double model_ranks = static_cast<double>(tp) * cp * pp;
  if (model_ranks > rank_count || rank_count % (tp * cp * pp) != 0) {
    fail("tp {} x cp {} x pp {} = {:.0f} does not divide the {} rank(s) found; check --tp, --cp and --pp", tp, cp, pp,
         model_ranks, rank_count);
  }
  if (tp * cp > max_shards) fail("tp {} x cp {} is above the limit of {}", tp, cp, max_shards);
  if (int64_t{pp} * vpp > max_stages) fail("pp {} x vpp {} is above the limit of {}", pp, vpp, max_stages);
  dp = rank_count / (tp * cp * pp);
  if (vpp > 1 && pp == 1) fail("vpp {} requires pp above 1, but pp is 1; check --vpp and --pp", vpp);
  const int stage_ranks = rank_count / pp;
  if (static_cast<double>(etp) * ep > stage_ranks || stage_ranks % (etp * ep) != 0) {
    fail("etp {} x ep {} does not divide the {} rank(s) found in each pipeline stage; check --etp and --ep", etp, ep,
         stage_ranks);
  }
  order = to_lower_case(order);
  AxisSizes sizes = {{"tp", tp}, {"cp", cp}, {"ep", ep}, {"dp", dp}, {"pp", pp}};
  check_order(order, sizes);
  sizes["ep"] = 1;
  const auto get_dense_stride = [&](std::string_view axis) { return compute_axis_stride(order, sizes, axis); };
  strides_ = {get_dense_stride("tp"), get_dense_stride("cp"), get_dense_stride("dp"), get_dense_stride("pp")};
  ep_stride_ = compute_axis_stride(
      order, {{"tp", etp}, {"cp", 1}, {"ep", ep}, {"dp", stage_ranks / (etp * ep)}, {"pp", pp}}, "ep");
}

Coordinates Layout::get_coordinates(int rank) const {
  return {rank / strides_.tp % tp, rank / strides_.cp % cp, rank / strides_.dp % dp, rank / strides_.pp % pp};
}

int Layout::get_rank(const Coordinates& coordinates) const {
  return coordinates.tp * strides_.tp + coordinates.cp * strides_.cp + coordinates.dp * strides_.dp +
         coordinates.pp * strides_.pp;
}

int Layout::get_stride(std::string_view axis) const {
  return AxisSizes{
      {"tp", strides_.tp}, {"cp", strides_.cp}, {"ep", ep_stride_}, {"dp", strides_.dp}, {"pp", strides_.pp}}
      .at(axis);
}

std::vector<int> Layout::get_group(int rank, std::string_view axis) const {
  const int size = AxisSizes{{"tp", tp}, {"cp", cp}, {"ep", ep}, {"dp", dp}, {"pp", pp}}.at(axis),
            step = get_stride(axis);
  std::vector<int> members(size);
  for (int i = 0; i < size; ++i) members[i] = rank + (i - rank / step % size) * step;
  return members;
}

int Layout::count_replicas_per_expert_group() const {
  if (ep == 1 && etp <= tp) return 1;
  const int expert_span = std::max(ep_stride_ * ep, etp);
  int replicas = 1;
  while (replicas < dp && (dp % replicas != 0 || replicas * strides_.dp % expert_span != 0)) ++replicas;
  return replicas;
}

std::string Layout::format_description() const {
  std::string text = fmt::format("{} rank{}", rank_count, rank_count == 1 ? "" : "s");
  const char* separator = ": ";
  const auto append_axis = [&](std::string_view axis, const auto& value, bool is_shown) {
    if (is_shown) text += fmt::format("{}{} {}", std::exchange(separator, ", "), axis, value);
  };
  append_axis("tp", tp, tp > 1);
  append_axis("cp", cp, cp > 1);
  append_axis("pp", pp, pp > 1);
  append_axis("vpp", vpp, vpp > 1);
  append_axis("dp", dp, dp > 1);
  append_axis("ep", ep, ep > 1);
  append_axis("etp", etp, etp != tp);
  append_axis("order", order, order != default_order);
  return text;
}

}  // namespace rankdiff
