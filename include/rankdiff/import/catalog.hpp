#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "rankdiff/trace/layout.hpp"

namespace rankdiff {

struct RankDirectory {
  int step = 0, rank = 0;
  std::string path;
  uint64_t json_bytes = 0;                            // an estimate if the files are compressed, or are no JSON
  std::string dump_file, construct_file, stack_file;  // file names; empty if absent
  std::vector<RankDirectory> continuation_steps;  // the rank's later steps, if each model call was recorded as a step
  // The numbers in the directories' names, which a trace's header must repeat; -1 if the user named that directory.
  int expected_step = -1, expected_rank = -1;

  void visit_fields(auto& visit) {
    visit(step, rank, path, json_bytes, dump_file, construct_file, stack_file, continuation_steps, expected_step,
          expected_rank);
  }
  std::string get_dump_path() const { return path + "/" + dump_file; }
  // True if `dump_file` is a trace in recorder format 2.
  bool has_native_trace() const { return dump_file.starts_with("trace."); }
};

// The steps and ranks in a run's directory, found from file names and sizes without reading the files.
struct Catalog {
  enum class Depth : uint8_t { root, step, rank };

  std::string path;
  Depth depth = Depth::root;
  std::vector<RankDirectory> directories;        // by step, then rank
  std::vector<std::string> notes;                // messages about skipped directories and assumptions
  std::vector<RankDirectory> empty_directories;  // rank directories without a dump or a trace

  void visit_fields(auto& visit) { visit(path, depth, directories, notes, empty_directories); }
  std::vector<int> get_steps() const;
  std::vector<int> get_ranks() const;
  // Returns null if the run has no directory for `step` and `rank`.
  const RankDirectory* find(int step, int rank) const;
};

// `path` is a dump root, a step directory, a rank directory or a dump.json. Several `proc` directories in one step are
// an error unless `processes_are_ranks` is set, which the user's layout options imply.
Catalog list_run(const std::string& path, bool processes_are_ranks = false);

}  // namespace rankdiff
