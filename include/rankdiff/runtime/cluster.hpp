#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace rankdiff {

// The processes of one job. Without a launcher there is one, and MPI is never started.
//
// Every operation below is collective: all processes call it, in the same order, from the main thread. Each first
// checks whether any process has failed, and if so throws that process's error on all of them.
// Messages may have any size.
class Cluster {
 public:
  Cluster();
  ~Cluster();
  Cluster(const Cluster&) = delete;
  Cluster& operator=(const Cluster&) = delete;

  int get_process_index() const { return process_; }
  int size() const { return size_; }
  bool is_root() const { return process_ == 0; }
  // True for all but the first task if srun started them without MPI. The first task then runs the whole job.
  bool is_redundant_task() const { return is_redundant_task_; }
  // The number of cores that this process may use.
  int get_thread_count() const { return thread_count_; }
  uint64_t get_bytes_sent() const { return bytes_sent_; }

  // Runs `work`, which may call collectives. If it throws on any process, this function throws on all.
  void run_collectively(const std::function<void()>& work);

  void wait_for_all() { synchronize_errors(); }
  // Returns the root's message on every process.
  std::string broadcast(std::string message);
  // Returns every process's message on every process.
  std::vector<std::string> gather_all(std::string message);
  // Sends outgoing[p] to process p; element p of the result came from process p.
  std::vector<std::string> exchange(std::vector<std::string> outgoing);
  // Replaces each element by its maximum over all processes.
  void reduce_max(std::span<double> values);

 private:
  void synchronize_errors(const char* error_message = nullptr);

  bool uses_mpi_ = false, is_redundant_task_ = false, has_failed_ = false;
  int process_ = 0, size_ = 1, thread_count_ = 1;
  uint64_t bytes_sent_ = 0;
};

}  // namespace rankdiff
