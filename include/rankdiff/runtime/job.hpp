#pragma once

#include <functional>
#include <string>
#include <vector>

#include "rankdiff/analysis/result/summary.hpp"
#include "rankdiff/core/rules.hpp"
#include "rankdiff/runtime/cluster.hpp"
#include "rankdiff/runtime/monitor.hpp"
#include "rankdiff/store/writer.hpp"

namespace rankdiff {

struct RunOptions {
  std::string path;
  LayoutOptions layout;
  // Tried in order if the layout cannot be inferred. A baseline has no layout options, and uses the other runs'.
  std::vector<LayoutOptions> fallback_layouts;
  std::optional<MatmulPrecision> matmul;
};

struct Job {
  std::vector<RunOptions> runs;  // by Side: the target, then any golden run and baseline
  Rules rules;
  Selection steps, ranks;
  int step_shift = 0;  // the golden run's step that pairs with the target's step 0
};

// Collective. Loads, merges, matches and classifies the runs. Only the root passes a `writer` and gets the summary; it
// must then finish the file.
Summary run_job(const Job& job, Cluster& cluster, Monitor& monitor, ResultWriter* writer);

}  // namespace rankdiff
