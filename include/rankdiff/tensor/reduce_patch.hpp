#pragma once

#include <tbb/blocked_range.h>
#include <tbb/parallel_reduce.h>
#include <tbb/task_arena.h>

#include "rankdiff/tensor/overlay.hpp"

namespace rankdiff {

// Calls measure(begin, end) in parallel on ranges of the patch's elements, and combines the results with Result::add.
// The ranges and the order of the additions depend only on the patch, so the result is bitwise reproducible.
template <class Result, class Measure>
Result reduce_patch(const Patch& patch, Measure measure) {
  constexpr int64_t elements_per_task = int64_t{1} << 18;
  const int64_t count = count_elements(patch.shape);
  if (count <= elements_per_task) return measure(0, count);
  const auto combine_results = [](Result left, const Result& right) {
    left.add(right);
    return left;
  };
  const auto measure_task = [&](const tbb::blocked_range<int64_t>& task, const Result& accumulated) {
    return combine_results(accumulated,
                           measure(task.begin() * elements_per_task, std::min(task.end() * elements_per_task, count)));
  };
  const tbb::blocked_range<int64_t> tasks(0, (count + elements_per_task - 1) / elements_per_task);
  // Without isolation, a waiting thread could start the caller's next tensor while these files are still mapped.
  return tbb::this_task_arena::isolate(
      [&] { return tbb::parallel_deterministic_reduce(tasks, Result(), measure_task, combine_results); });
}

}  // namespace rankdiff
