#include "rankdiff/runtime/cluster.hpp"

#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

constexpr int tag_exchange = 1;
constexpr size_t max_transfer_bytes = size_t{1} << 30;

// MPI counts are ints, so a long message is split. MPI preserves the order of messages with one sender and tag.
template <class Transfer>
void transfer_in_pieces(std::string& message, Transfer&& transfer) {
  for (size_t offset = 0; offset < message.size(); offset += max_transfer_bytes) {
    transfer(message.data() + offset, static_cast<int>(std::min(max_transfer_bytes, message.size() - offset)));
  }
}

// Aborts if out of memory: inside a collective the other processes are already waiting, and cannot receive an error.
std::string allocate_or_abort(uint64_t size) {
  try {
    std::string buffer(size, '\0');
    return buffer;
  } catch (const std::bad_alloc&) {
    std::fputs("rankdiff: out of memory while receiving from another process\n", stderr);
    remove_partial_outputs();
    MPI_Abort(MPI_COMM_WORLD, 2);
    std::_Exit(2);
  }
}

std::string broadcast_from(int sender, bool is_sender, std::string message) {
  uint64_t size = message.size();
  MPI_Bcast(&size, 1, MPI_UINT64_T, sender, MPI_COMM_WORLD);
  if (!is_sender) message = allocate_or_abort(size);
  transfer_in_pieces(message, [&](char* data, int count) { MPI_Bcast(data, count, MPI_BYTE, sender, MPI_COMM_WORLD); });
  return message;
}

bool is_variable_set(const char* variable) { return std::getenv(variable) != nullptr; }

bool is_launched_by_mpi() {
#ifndef OPEN_MPI  // Open MPI is usually built without PMI-1 and PMI-2, and would abort
  if (is_variable_set("PMI_RANK")) return true;
#endif
  return is_variable_set("OMPI_COMM_WORLD_SIZE") || is_variable_set("PMIX_RANK");
}

// Probing network fabrics takes most of Open MPI's start-up time, and a job on one host does not need them.
void disable_network_probing() {
  const char *world_size = std::getenv("OMPI_COMM_WORLD_SIZE"), *local_size = std::getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (world_size != nullptr && local_size != nullptr && std::strcmp(world_size, local_size) == 0)
    setenv("OMPI_MCA_pml", "ob1", /*overwrite=*/0);
}

bool is_later_slurm_task() {
  const char* task = std::getenv("SLURM_PROCID");
  return task != nullptr && is_variable_set("SLURM_STEP_NUM_TASKS") && parse_integer(task).value_or(0) > 0;
}

// Returns the number of cores that this process is bound to, divided by the number of local processes that share them.
int count_available_cores(bool uses_mpi) {
  cpu_set_t affinity;
  if (sched_getaffinity(0, sizeof affinity, &affinity) != 0) std::memset(&affinity, 0xff, sizeof affinity);
  int sharing_count = 1;
  if (uses_mpi) {
    MPI_Comm host = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    int local_process_count = 0;
    MPI_Comm_size(host, &local_process_count);
    std::vector<cpu_set_t> bindings(local_process_count);
    MPI_Allgather(&affinity, sizeof affinity, MPI_BYTE, bindings.data(), sizeof affinity, MPI_BYTE, host);
    MPI_Comm_free(&host);
    sharing_count = static_cast<int>(std::ranges::count_if(bindings, [&](cpu_set_t common) {
      CPU_AND(&common, &common, &affinity);
      return CPU_COUNT(&common) > 0;
    }));
  }
  return std::max(1, std::min<int>(CPU_COUNT(&affinity), sysconf(_SC_NPROCESSORS_ONLN)) / sharing_count);
}

}  // namespace

Cluster::Cluster() : uses_mpi_(is_launched_by_mpi()), is_redundant_task_(!uses_mpi_ && is_later_slurm_task()) {
  if (uses_mpi_) {
    disable_network_probing();
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &process_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }
  thread_count_ = count_available_cores(uses_mpi_);
}

Cluster::~Cluster() {
  if (uses_mpi_) MPI_Finalize();
}

void Cluster::synchronize_errors(const char* error_message) {
  int first_failed = error_message != nullptr ? process_ : size_;
  if (size_ > 1) MPI_Allreduce(MPI_IN_PLACE, &first_failed, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  if (first_failed == size_) return;
  has_failed_ = true;
  const std::string local_message = error_message != nullptr ? error_message : "";
  throw Error(size_ > 1 ? broadcast_from(first_failed, first_failed == process_, local_message) : local_message);
}

void Cluster::run_collectively(const std::function<void()>& work) {
  has_failed_ = false;
  try {
    work();
  } catch (const std::bad_alloc&) {
    synchronize_errors("out of memory; run more processes on more hosts, so that each needs less");
  } catch (const std::exception& error) {
    if (has_failed_) throw;
    synchronize_errors(error.what());
  }
  synchronize_errors();
}

std::string Cluster::broadcast(std::string message) {
  synchronize_errors();
  if (size_ == 1) return message;
  if (is_root()) bytes_sent_ += message.size();
  return broadcast_from(0, is_root(), std::move(message));
}

std::vector<std::string> Cluster::gather_all(std::string message) {
  synchronize_errors();
  std::vector<std::string> messages(size_);
  if (size_ == 1) {
    messages[0] = std::move(message);
    return messages;
  }
  std::vector<uint64_t> sizes(size_, message.size());
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, sizes.data(), 1, MPI_UINT64_T, MPI_COMM_WORLD);
  std::ranges::transform(sizes, messages.begin(), allocate_or_abort);
  // Offsets are ints too, so each round transfers at most max_round_bytes of each message.
  const uint64_t max_round_bytes = max_transfer_bytes / size_, max_size = std::ranges::max(sizes);
  std::vector<int> counts(size_), offsets(size_ + 1);
  for (uint64_t offset = 0; offset < max_size; offset += max_round_bytes) {
    for (int p = 0; p < size_; ++p) {
      counts[p] = static_cast<int>(std::clamp(sizes[p], offset, offset + max_round_bytes) - offset);
      offsets[p + 1] = offsets[p] + counts[p];
    }
    std::string joined = allocate_or_abort(offsets.back());
    MPI_Allgatherv(&message[std::min(offset, message.size())], counts[process_], MPI_BYTE, joined.data(), counts.data(),
                   offsets.data(), MPI_BYTE, MPI_COMM_WORLD);
    for (int p = 0; p < size_; ++p) joined.copy(&messages[p][std::min(offset, sizes[p])], counts[p], offsets[p]);
  }
  bytes_sent_ += message.size();
  return messages;
}

std::vector<std::string> Cluster::exchange(std::vector<std::string> outgoing) {
  synchronize_errors();
  if (size_ == 1) return outgoing;
  std::vector<uint64_t> sizes(size_);
  std::ranges::transform(outgoing, sizes.begin(), &std::string::size);
  MPI_Alltoall(MPI_IN_PLACE, 1, MPI_UINT64_T, sizes.data(), 1, MPI_UINT64_T, MPI_COMM_WORLD);
  std::vector<std::string> incoming(size_);
  incoming[process_] = std::move(outgoing[process_]);
  std::vector<MPI_Request> requests;
  for (int distance = 1; distance < size_; ++distance) {
    const int from = (process_ + size_ - distance) % size_, to = (process_ + distance) % size_;
    incoming[from] = allocate_or_abort(sizes[from]);
    transfer_in_pieces(incoming[from], [&](char* data, int count) {
      MPI_Irecv(data, count, MPI_BYTE, from, tag_exchange, MPI_COMM_WORLD, &requests.emplace_back());
    });
    transfer_in_pieces(outgoing[to], [&](char* data, int count) {
      MPI_Isend(data, count, MPI_BYTE, to, tag_exchange, MPI_COMM_WORLD, &requests.emplace_back());
    });
    bytes_sent_ += outgoing[to].size();
  }
  MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  return incoming;
}

void Cluster::reduce_max(std::span<double> values) {
  synchronize_errors();
  if (size_ == 1) return;
  MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  bytes_sent_ += values.size_bytes();
}

}  // namespace rankdiff
