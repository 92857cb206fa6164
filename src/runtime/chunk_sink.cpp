#include "rankdiff/runtime/chunk_sink.hpp"

#include "rankdiff/core/error.hpp"
#include "rankdiff/runtime/list_exchange.hpp"

namespace rankdiff {

ChunkSink::ChunkSink(ResultWriter* writer, Cluster& cluster, Monitor& monitor)
    : writer_(writer), cluster_(cluster), monitor_(monitor) {
  path_ = cluster.broadcast(writer != nullptr ? writer->get_file().get_path() : "");
  const std::string partial_path = cluster.broadcast(writer != nullptr ? writer->get_file().get_partial_path() : "");
  try {
    file_.emplace(partial_path);
  } catch (const Error&) {
    // Only the root must be able to open the file.
    if (cluster.is_root()) run_with_error_context([] { throw; });
  }
  for (const std::string& message : cluster.gather_all(file_ ? "open" : ""))
    has_file_access_.push_back(!message.empty());
}

std::vector<uint64_t> ChunkSink::reserve_offsets(std::vector<ChunkEntry> local_chunks) {
  const std::vector<std::vector<ChunkEntry>> requests = gather_lists(cluster_, std::move(local_chunks));
  monitor_.enter_serial_phase(Phase::write);
  std::vector<std::vector<uint64_t>> offsets(cluster_.size());
  for (int process = 0; cluster_.is_root() && process < cluster_.size(); ++process)
    offsets[process] = writer_->reserve_chunks(requests[process], process);
  monitor_.enter_phase(Phase::write);
  return exchange_lists(cluster_, std::move(offsets))[0];
}

void ChunkSink::write_at(uint64_t offset, std::string_view bytes) const {
  run_with_error_context([&] { file_->write_bytes(offset, bytes); });
}

void ChunkSink::write_chunks(const std::vector<Chunk>& local_chunks) {
  std::vector<ChunkEntry> entries;
  for (const Chunk& chunk : local_chunks) entries.emplace_back(chunk.entry).byte_count = chunk.bytes.size();
  const std::vector<uint64_t> offsets = reserve_offsets(std::move(entries));
  for_each_index(local_chunks.size(), [&](size_t i) { write_at(offsets[i], local_chunks[i].bytes); });
}

void ChunkSink::close_file() {
  if (file_) run_with_error_context([&] { file_->close(); });
  cluster_.wait_for_all();
}

void ChunkSink::run_with_error_context(const std::function<void()>& operation) const {
  try {
    operation();
  } catch (const Error& error) {
    fail("{}: cannot write: {}", path_, error.what());
  }
}

}  // namespace rankdiff
