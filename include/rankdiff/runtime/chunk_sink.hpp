#pragma once

#include <optional>

#include "rankdiff/runtime/cluster.hpp"
#include "rankdiff/runtime/monitor.hpp"
#include "rankdiff/store/shared_file.hpp"
#include "rankdiff/store/writer.hpp"

namespace rankdiff {

struct Chunk {
  ChunkEntry entry;
  std::string bytes;
};

// Lets every process write its chunks directly into the root's file. The root only allocates the offsets.
class ChunkSink {
 public:
  // Collective. Only the root passes a `writer`.
  ChunkSink(ResultWriter* writer, Cluster& cluster, Monitor& monitor);

  // Returns the process that writes for `process`: the root if the file is not accessible on that process's host.
  int get_writing_process(int process) const { return has_file_access_[process] ? process : 0; }
  // Collective. Returns the file offset of each of this process's chunks.
  std::vector<uint64_t> reserve_offsets(std::vector<ChunkEntry> local_chunks);
  // Thread-safe.
  void write_at(uint64_t offset, std::string_view bytes) const;
  // Collective. Reserves and writes.
  void write_chunks(const std::vector<Chunk>& local_chunks);
  // Collective. Returns once all chunks of all processes are in the file.
  void close_file();

 private:
  void run_with_error_context(const std::function<void()>& operation) const;

  ResultWriter* writer_;
  Cluster& cluster_;
  Monitor& monitor_;
  std::string path_;
  std::optional<SharedFile> file_;
  std::vector<bool> has_file_access_;
};

}  // namespace rankdiff
