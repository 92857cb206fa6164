// The structures are those of "Global Heap" in the HDF5 file format, with addresses and lengths of 8 bytes.
#include "store/text_heap.hpp"

#include <cstring>
#include <map>

#include "rankdiff/core/error.hpp"

namespace rankdiff::hdf5 {
namespace {

// The size of a string reference, of a heap header and of an object header.
constexpr uint64_t header_bytes = 16;

void require_valid_heap(bool condition) {
  if (!condition) fail("the heap of variable-length strings is corrupt");
}

std::string read_bytes_at(const InputFile& file, uint64_t offset, uint64_t count) {
  require_valid_heap(offset <= file.size() && count <= file.size() - offset);
  std::string bytes(count, '\0');
  file.read(offset, count, bytes.data());
  return bytes;
}

template <class Number>
Number read_number_at(const std::string& bytes, uint64_t offset) {
  Number number = 0;
  std::memcpy(&number, &bytes[offset], sizeof number);
  return number;
}

// Returns the size of each object in the heap at `address`, keyed by object index.
std::map<uint32_t, uint64_t> read_object_sizes(const InputFile& file, uint64_t address) {
  const std::string heap =
      read_bytes_at(file, address, read_number_at<uint64_t>(read_bytes_at(file, address, header_bytes), 8));
  require_valid_heap(heap.size() >= header_bytes && heap.starts_with("GCOL"));
  std::map<uint32_t, uint64_t> sizes;
  for (uint64_t position = header_bytes; position + header_bytes <= heap.size();) {
    const auto object = read_number_at<uint16_t>(heap, position);
    const auto size = read_number_at<uint64_t>(heap, position + 8);
    if (object == 0) {  // object 0 is the free space, whose size includes its header
      require_valid_heap(size == heap.size() - position);
      break;
    }
    position += header_bytes;
    require_valid_heap(size <= heap.size() - position && sizes.emplace(object, size).second);
    position += (size + 7) / 8 * 8;
  }
  return sizes;
}

}  // namespace

void check_text_heaps(const InputFile& file, uint64_t offset, uint64_t count) {
  const std::string references = read_bytes_at(file, offset, count * header_bytes);
  std::map<uint64_t, std::map<uint32_t, uint64_t>> heaps;
  for (uint64_t position = 0; position < references.size(); position += header_bytes) {
    const auto address = read_number_at<uint64_t>(references, position + 4);
    if (address == 0) continue;  // null string
    const auto [heap, is_new] = heaps.try_emplace(address);
    if (is_new) heap->second = read_object_sizes(file, address);
    const auto object = heap->second.find(read_number_at<uint32_t>(references, position + 12));
    require_valid_heap(object != heap->second.end() &&
                       object->second == read_number_at<uint32_t>(references, position));
  }
}

}  // namespace rankdiff::hdf5
