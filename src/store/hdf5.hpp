#pragma once

#include <hdf5.h>

#include <string>
#include <utility>

#include "rankdiff/store/schema.hpp"

// Error checking and RAII handles for HDF5's C API. The library is not thread-safe: call it from one thread at a time.
namespace rankdiff::hdf5 {

// Call on each thread before any other HDF5 function: a thread-safe build keeps its settings per thread.
void initialize_library();

// Returns `result`, or throws an Error with HDF5's message if it is negative.
int64_t check_result(int64_t result);

class Handle {
 public:
  Handle() = default;
  explicit Handle(hid_t id) : id_(check_result(id)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(id_, other.id_);
    return *this;
  }
  ~Handle() {
    if (id_ >= 0) H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }
  bool is_open() const { return id_ >= 0; }
  // Unlike the destructor, throws on failure, which matters because closing flushes buffered data.
  void close() { check_result(H5Idec_ref(std::exchange(id_, H5I_INVALID_HID))); }

 private:
  hid_t id_ = H5I_INVALID_HID;
};

hid_t get_native_type(Column::Type type);
// Returns a UTF-8 string type that is NUL-padded to `byte_count` bytes, or of variable length for H5T_VARIABLE.
Handle make_text_type(size_t byte_count);
// Shared file systems often lack locking, and none is needed: a result file is never written under its final name.
Handle make_unlocked_access_list();

}  // namespace rankdiff::hdf5
