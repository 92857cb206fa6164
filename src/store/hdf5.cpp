#include "store/hdf5.hpp"

#include "rankdiff/core/error.hpp"

namespace rankdiff::hdf5 {

void initialize_library() {
  // HDF5's exit handler would retry closing the objects that a corrupt file left open, and print errors or crash.
  H5dont_atexit();
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

int64_t check_result(int64_t result) {
  if (result >= 0) return result;
  std::string reason = "an HDF5 call failed";
  const auto copy_innermost_error = [](unsigned depth, const H5E_error2_t* error, void* output) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(output) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, copy_innermost_error, &reason);
  // HDF5 reports a failed system call with many details. Keep only the strerror text.
  constexpr std::string_view message_prefix = "error message = '";
  if (const size_t offset = reason.find(message_prefix); offset != std::string::npos) {
    reason.erase(0, offset + message_prefix.size());
    reason.resize(std::min(reason.size(), reason.find('\'')));
  }
  throw Error(reason);
}

hid_t get_native_type(Column::Type type) {
  const std::array<hid_t, 6> types = {H5T_NATIVE_UINT8, H5T_NATIVE_INT32, H5T_NATIVE_UINT32,
                                      H5T_NATIVE_INT64, H5T_NATIVE_FLOAT, H5T_NATIVE_DOUBLE};
  return types[static_cast<int>(type)];
}

Handle make_text_type(size_t byte_count) {
  Handle type(H5Tcopy(H5T_C_S1));
  check_result(H5Tset_size(type, byte_count));
  check_result(H5Tset_strpad(type, H5T_STR_NULLPAD));
  check_result(H5Tset_cset(type, H5T_CSET_UTF8));
  return type;
}

Handle make_unlocked_access_list() {
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  check_result(H5Pset_file_locking(access, false, true));
  return access;
}

}  // namespace rankdiff::hdf5
