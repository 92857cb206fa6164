#include "store/reserving_driver.hpp"

#include <unistd.h>

#include <limits>

namespace rankdiff::hdf5 {

struct ReservingDriver::Callbacks {
  // HDF5's record of an open file, extended by a pointer to the driver.
  struct File : H5FD_t {
    ReservingDriver* driver;
  };
  struct Info {
    ReservingDriver* driver;
  };

  static ReservingDriver& get_driver(const H5FD_t* file) { return *static_cast<const File*>(file)->driver; }

  template <class Function>
  static herr_t run_deferring_errors(const H5FD_t* file, Function&& function) {
    try {
      if (!get_driver(file).failure_) function(get_driver(file).file_);
    } catch (...) {
      get_driver(file).failure_ = std::current_exception();
    }
    return 0;
  }

  static H5FD_t* open_file(const char* /*name*/, unsigned /*flags*/, hid_t access, haddr_t /*limit*/) {
    return new (std::nothrow) File{{}, static_cast<const Info*>(H5Pget_driver_info(access))->driver};
  }

  static herr_t close_file(H5FD_t* file) {
    delete static_cast<File*>(file);
    return 0;
  }

  static herr_t query_features(const H5FD_t* /*file*/, unsigned long* features) {
    *features = H5FD_FEAT_AGGREGATE_METADATA | H5FD_FEAT_ACCUMULATE_METADATA;
    return 0;
  }

  // NFS may write back whole pages, so each change of writer starts a new page.
  static haddr_t allocate_space(H5FD_t* file, H5FD_mem_t type, hid_t /*transfer*/, hsize_t byte_count) {
    static const haddr_t page_size = sysconf(_SC_PAGESIZE);
    ReservingDriver& driver = get_driver(file);
    const int writer_rank = type == H5FD_MEM_DRAW ? driver.chunk_writer_rank_ : 0;
    if (std::exchange(driver.last_writer_rank_, writer_rank) != writer_rank)
      driver.end_address_ = (driver.end_address_ + page_size - 1) / page_size * page_size;
    return std::exchange(driver.end_address_, driver.end_address_ + byte_count);
  }

  static haddr_t get_end_address(const H5FD_t* file, H5FD_mem_t /*type*/) { return get_driver(file).end_address_; }

  static herr_t set_end_address(H5FD_t* file, H5FD_mem_t /*type*/, haddr_t end_address) {
    get_driver(file).end_address_ = end_address;
    return 0;
  }

  static herr_t read_bytes(H5FD_t* file, H5FD_mem_t /*type*/, hid_t /*transfer*/, haddr_t offset, size_t byte_count,
                           void* output) {
    run_deferring_errors(
        file, [&](const SharedFile& shared) { shared.read_bytes(offset, byte_count, static_cast<char*>(output)); });
    return get_driver(file).failure_ ? -1 : 0;
  }

  static herr_t write_bytes(H5FD_t* file, H5FD_mem_t type, hid_t /*transfer*/, haddr_t offset, size_t byte_count,
                            const void* data) {
    if (type != H5FD_MEM_DRAW || !get_driver(file).is_reserving_)
      return run_deferring_errors(file, [&](const SharedFile& shared) {
        shared.write_bytes(offset, {static_cast<const char*>(data), byte_count});
      });
    get_driver(file).last_chunk_offset_ = offset;
    return 0;
  }

  static herr_t truncate_file(H5FD_t* file, hid_t /*transfer*/, hbool_t /*is_closing*/) {
    return run_deferring_errors(file,
                                [&](const SharedFile& shared) { shared.set_size(get_driver(file).end_address_); });
  }

  static hid_t register_driver() {
    H5FD_class_t driver_class{};
#ifdef H5FD_CLASS_VERSION
    driver_class.version = H5FD_CLASS_VERSION;
    driver_class.value = H5_VFD_RESERVED;  // the first id that the library does not use; it is not stored in the file
#endif
    driver_class.name = "reserving";
    driver_class.maxaddr = std::numeric_limits<off_t>::max();
    driver_class.fc_degree = H5F_CLOSE_WEAK;
    driver_class.fapl_size = sizeof(Info);
    driver_class.open = open_file;
    driver_class.close = close_file;
    driver_class.query = query_features;
    driver_class.alloc = allocate_space;
    driver_class.get_eoa = driver_class.get_eof = get_end_address;
    driver_class.set_eoa = set_end_address;
    driver_class.read = read_bytes;
    driver_class.write = write_bytes;
    driver_class.truncate = truncate_file;
    return H5FDregister(&driver_class);
  }
};

ReservingDriver::ReservingDriver(const SharedFile& file) : file_(file) {
  initialize_library();
  driver_ = Handle(Callbacks::register_driver());
}

Handle ReservingDriver::make_access_list() {
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  const Callbacks::Info info = {this};
  check_result(H5Pset_driver(access, driver_, &info));
  check_result(H5Pset_meta_block_size(
      access, 64 << 10));  // few large metadata blocks, since each change of writer wastes part of a page
  return access;
}

uint64_t ReservingDriver::reserve_chunk(hid_t dataset, hsize_t first_row, size_t byte_count, int writer_rank) {
  chunk_writer_rank_ = writer_rank;
  is_reserving_ = true;
  check_result(H5Dwrite_chunk(dataset, H5P_DEFAULT, 0, &first_row, byte_count, "never read"));
  is_reserving_ = false;
  chunk_writer_rank_ = 0;
  return last_chunk_offset_;
}

void ReservingDriver::rethrow_failure() const {
  if (failure_) std::rethrow_exception(failure_);
}

}  // namespace rankdiff::hdf5
