#pragma once

#include <boost/crc.hpp>
#include <cstring>
#include <string>

namespace rankdiff::test {

// Sets the CRC-32 of each entry in the central directory to that of its data, so that a reader parses edited members.
inline void repair_zip_checksums(std::string& archive) {
  constexpr size_t central_header_bytes = 46, local_header_bytes = 30;
  const auto read_field = [&](size_t offset, size_t byte_count) {
    size_t number = 0;
    std::memcpy(&number, &archive[offset], byte_count);
    return number;
  };
  for (size_t entry = archive.find("PK\1\2");
       entry != std::string::npos && entry + central_header_bytes <= archive.size();
       entry = archive.find("PK\1\2", entry + central_header_bytes)) {
    const size_t size = read_field(entry + 24, 4), header = read_field(entry + 42, 4);
    if (header + local_header_bytes > archive.size()) continue;
    const size_t data = header + local_header_bytes + read_field(header + 26, 2) + read_field(header + 28, 2);
    if (data + size > archive.size()) continue;
    boost::crc_32_type crc;
    crc.process_bytes(&archive[data], size);
    const uint32_t checksum = crc.checksum();
    std::memcpy(&archive[entry + 16], &checksum, sizeof checksum);
  }
}

}  // namespace rankdiff::test
