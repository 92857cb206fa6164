#include "rankdiff/import/rank_import.hpp"

#include "rankdiff/core/compressed_file.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/import/msprobe/rank_importer.hpp"
#include "rankdiff/import/native/trace.hpp"
#include "rankdiff/tensor/mapped_file.hpp"

namespace rankdiff {
namespace {

Trace read_trace(const RankDirectory& directory, const Rules& rules) {
  const std::string path = directory.get_dump_path();
  if (is_compressed(path)) fail("{}: a trace cannot be read while it is compressed; decompress it", path);
  const MappedFile file(path);
  try {
    Trace trace = parse_trace(file.get_bytes(), rules);
    if (directory.expected_step >= 0 && trace.step != directory.expected_step)
      fail("it is the trace of step {}, but its directory is that of step {}", trace.step, directory.expected_step);
    if (directory.expected_rank >= 0 && trace.rank != directory.expected_rank)
      fail("it is the trace of rank {}, but its directory is that of rank {}", trace.rank, directory.expected_rank);
    return trace;
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

RankGraph import_step(const RankDirectory& directory, int rank, const Rules& rules, std::vector<DumpChunk> chunks) {
  return directory.has_native_trace() ? build_trace_graph(read_trace(directory, rules), rank, rules)
                                      : build_rank_graph(read_rank_dump(directory, std::move(chunks)), rank, rules);
}

}  // namespace

RankGraph import_rank(const RankDirectory& directory, const Rules& rules, std::vector<DumpChunk> chunks) {
  RankGraph graph = import_step(directory, directory.rank, rules, std::move(chunks));
  for (int index = 0; const RankDirectory& continuation_step : directory.continuation_steps) {
    RankGraph continuation = import_step(continuation_step, directory.rank, rules, {});
    check_same_recording(directory, graph.recorder, continuation_step, continuation.recorder);
    append_step(graph, std::move(continuation), index++);
  }
  return graph;
}

void check_same_recording(const RankDirectory& first, const RecorderHeader& first_header, const RankDirectory& second,
                          const RecorderHeader& second_header) {
  if (first_header.run_id == second_header.run_id && first_header.version == second_header.version) return;
  fail("{} and {} come from different recordings; remove the files that do not belong to this run, or record it again",
       first.get_dump_path(), second.get_dump_path());
}

}  // namespace rankdiff
