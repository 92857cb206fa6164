#include "rankdiff/core/parallel.hpp"

#include <tbb/global_control.h>
#include <tbb/parallel_for.h>
#include <tbb/parallel_pipeline.h>
#include <tbb/task_arena.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>

namespace rankdiff {

void for_each_index(size_t count, const std::function<void(size_t)>& work) {
  std::atomic<size_t> next_index = 0, failed_index = count;
  std::exception_ptr failure;
  std::mutex mutex;
  tbb::parallel_for(size_t{0}, std::min<size_t>(count, get_thread_count()), [&](size_t) {
    for (size_t i = 0; (i = next_index++) < failed_index;) {
      try {
        work(i);
      } catch (...) {
        const std::lock_guard lock(mutex);
        if (i > failed_index) return;
        failed_index = i;
        failure = std::current_exception();
      }
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void produce_in_order(size_t count, const std::function<void(size_t)>& produce,
                      const std::function<void(size_t)>& consume) {
  size_t next_index = 0;
  const auto emit_next_index = [&](tbb::flow_control& flow) {
    if (next_index == count) flow.stop();
    return next_index++;
  };
  const auto run_producer = [&](size_t i) {
    produce(i);
    return i;
  };
  // Isolation keeps a thread that waits for a nested loop in `consume` from stealing a `produce` task, which would
  // stall the serial stage.
  const auto run_consumer = [&](size_t i) { tbb::this_task_arena::isolate([&] { consume(i); }); };
  tbb::parallel_pipeline(2 * static_cast<size_t>(get_thread_count()),
                         tbb::make_filter<void, size_t>(tbb::filter_mode::serial_in_order, emit_next_index) &
                             tbb::make_filter<size_t, size_t>(tbb::filter_mode::parallel, run_producer) &
                             tbb::make_filter<size_t, void>(tbb::filter_mode::serial_in_order, run_consumer));
}

void limit_threads(int count) {
  // Never destroyed: removing the limit at exit would start threads needlessly.
  static auto* const limit = new std::optional<tbb::global_control>;
  limit->emplace(tbb::global_control::max_allowed_parallelism, count);
}

int get_thread_count() {
  return static_cast<int>(tbb::global_control::active_value(tbb::global_control::max_allowed_parallelism));
}

}  // namespace rankdiff
