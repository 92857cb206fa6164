#pragma once

#include <exception>

#include "rankdiff/store/shared_file.hpp"
#include "store/hdf5.hpp"

namespace rankdiff::hdf5 {

// An HDF5 file driver that writes metadata normally but only allocates space for chunks. One process can then maintain
// the chunk index while all processes write data. Parallel HDF5 would repeat all metadata work on every process.
class ReservingDriver {
 public:
  explicit ReservingDriver(const SharedFile& file);

  // Returns the access property list for H5Fcreate. The file must be closed before this driver is destroyed.
  Handle make_access_list();
  // Adds a chunk to the index of `dataset`, and returns the offset at which process `writer_rank` must write it.
  uint64_t reserve_chunk(hid_t dataset, hsize_t first_row, size_t byte_count, int writer_rank);
  // Throws the first I/O error. Write errors are hidden from HDF5, which could not close the file after one.
  void rethrow_failure() const;

 private:
  struct Callbacks;

  const SharedFile& file_;
  Handle driver_;
  haddr_t end_address_ = 0, last_chunk_offset_ = HADDR_UNDEF;
  int chunk_writer_rank_ = 0, last_writer_rank_ = 0;
  bool is_reserving_ = false;
  std::exception_ptr failure_;
};

}  // namespace rankdiff::hdf5
