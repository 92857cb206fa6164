#pragma once

#include "rankdiff/runtime/cluster.hpp"

namespace rankdiff::test {

// The processes that mpirun started. Each runs every test.
Cluster& get_world();

}  // namespace rankdiff::test
