#pragma once

#include <cstddef>
#include <functional>

namespace rankdiff {

// Runs work(0) to work(count - 1) on the thread pool, started in ascending order. If several calls throw, the exception
// of the lowest index is rethrown, so that the message does not depend on timing.
void for_each_index(size_t count, const std::function<void(size_t)>& work);

// Runs produce(i) in parallel, and consume(i) serially in ascending order. At most two items per thread are in flight.
void produce_in_order(size_t count, const std::function<void(size_t)>& produce,
                      const std::function<void(size_t)>& consume);

// Limits the thread pool to `count` threads until the process ends.
void limit_threads(int count);
int get_thread_count();

}  // namespace rankdiff
