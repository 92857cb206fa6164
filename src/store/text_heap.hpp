#pragma once

#include <cstdint>

#include "rankdiff/core/file.hpp"

namespace rankdiff::hdf5 {

// Format version 1 uses variable-length strings. HDF5 stores them in heaps without a checksum and trusts their sizes,
// so one flipped bit can crash it. Throws unless the `count` string references at `offset` match their heaps.
void check_text_heaps(const InputFile& file, uint64_t offset, uint64_t count);

}  // namespace rankdiff::hdf5
