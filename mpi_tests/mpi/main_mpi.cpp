#include <gtest/gtest.h>

#include "mpi/world.hpp"

rankdiff::Cluster& rankdiff::test::get_world() {
  static Cluster cluster;
  return cluster;
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  rankdiff::test::get_world();
  return RUN_ALL_TESTS();
}
