#include "rankdiff/store/chunk.hpp"

#include <libdeflate.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "rankdiff/core/hash.hpp"

namespace rankdiff {
namespace {

template <class T>
std::unique_ptr<T, void (*)(T*)> take_ownership(T* pointer, void (*deleter)(T*)) {
  if (pointer == nullptr) throw std::bad_alloc();
  return {pointer, deleter};
}

// HDF5's shuffle filter: writes the first byte of every element, then the second byte of every element, and so on.
template <class Element>
void shuffle_bytes(const char* __restrict elements, size_t count, char* __restrict planes) {
  constexpr size_t block_length = 32;  // the compiler vectorises a loop of fixed length
  size_t offset = 0;
  for (std::array<Element, block_length> block{}; offset + block_length <= count; offset += block_length) {
    std::memcpy(block.data(), elements + offset * sizeof(Element), sizeof block);
    for (size_t byte = 0; byte < sizeof(Element); ++byte) {
      for (size_t i = 0; i < block_length; ++i)
        planes[byte * count + offset + i] = static_cast<char>(block[i] >> 8 * byte);
    }
  }
  for (; offset < count; ++offset) {
    for (size_t byte = 0; byte < sizeof(Element); ++byte)
      planes[byte * count + offset] = elements[offset * sizeof(Element) + byte];
  }
}

// HDF5's Fletcher-32 checksum, which the library does not export: the sum of the big-endian 16-bit words and the sum of
// its running totals, each reduced modulo 65535 to the range 1 to 65535.
uint32_t compute_fletcher32(std::string_view bytes) {
  constexpr uint64_t modulus = 65535;
  constexpr size_t lane_count = 8, stride = 2 * lane_count,
                   max_stride_count = 256;  // more iterations would overflow a 32-bit lane
  uint64_t sum = 0, sum_of_sums = 0;
  while (bytes.size() >= stride) {
    const size_t stride_count = std::min(max_stride_count, bytes.size() / stride);
    std::array<uint32_t, lane_count> sums{}, sums_of_sums{};
    for (size_t k = 0; k < stride_count; ++k, bytes.remove_prefix(stride)) {
      std::array<uint16_t, lane_count> words{};
      std::memcpy(words.data(), bytes.data(), stride);
      for (size_t i = 0; i < lane_count; ++i) sums_of_sums[i] += sums[i] += words[i];
    }
    sum_of_sums += sum * stride_count * lane_count;
    for (size_t i = 0; i < lane_count; ++i) {
      sum += sums[i];
      sum_of_sums += lane_count * uint64_t{sums_of_sums[i]} - i * sums[i];
    }
    sum %= modulus;
    sum_of_sums %= modulus;
  }
  for (size_t offset = 0; offset < bytes.size(); offset += 2) {
    uint16_t word = 0;
    std::memcpy(&word, &bytes[offset], std::min<size_t>(2, bytes.size() - offset));
    sum_of_sums += sum += word;
  }
  // The words were read as little-endian. Swapping a word's bytes multiplies it by 256 modulo 65535.
  const auto swap_and_reduce = [](uint64_t total) { return (total * 256 + modulus - 1) % modulus + 1; };
  return static_cast<uint32_t>(swap_and_reduce(sum_of_sums) << 16 | swap_and_reduce(sum));
}

}  // namespace

// Integer and status columns are repetitive, so they compress well and quickly. Floating-point statistics do not.
ChunkFormat ChunkFormat::for_column(const Column& column) {
  const bool is_compressible = column.type < Column::Type::float32 || column.is_amendable;
  return {column.size, is_compressible && column.size > 1, is_compressible ? 1 : 0};
}

uint64_t ChunkFormat::get_full_row_count() const {
  return std::clamp<uint64_t>(rows_per_chunk * sizeof(double) / element_bytes, 1, rows_per_chunk);
}

std::string encode_chunk(std::string_view elements, const ChunkFormat& chunk_format) {
  thread_local const std::array compressors = {
      take_ownership(libdeflate_alloc_compressor(0), libdeflate_free_compressor),
      take_ownership(libdeflate_alloc_compressor(1), libdeflate_free_compressor)};
  thread_local std::string planes, compressed;
  if (chunk_format.is_shuffled) {
    planes.resize(std::max(planes.size(), elements.size()));
    const auto shuffle_elements = chunk_format.element_bytes == 4 ? shuffle_bytes<uint32_t> : shuffle_bytes<uint64_t>;
    shuffle_elements(elements.data(), elements.size() / chunk_format.element_bytes, planes.data());
    elements = {planes.data(), elements.size()};
  }
  libdeflate_compressor* compressor = compressors[chunk_format.deflate_level].get();
  const size_t capacity = libdeflate_zlib_compress_bound(compressor, elements.size());
  compressed.resize(std::max(compressed.size(), capacity + sizeof(uint32_t)));
  const size_t size =
      libdeflate_zlib_compress(compressor, elements.data(), elements.size(), compressed.data(), capacity);
  const uint32_t checksum = compute_fletcher32({compressed.data(), size});
  std::memcpy(&compressed[size], &checksum, sizeof checksum);
  return compressed.substr(0, size + sizeof checksum);
}

uint64_t get_framed_size(uint64_t byte_count) {
  thread_local FlatMap<uint64_t, uint64_t> sizes;
  return get_or_compute(sizes, byte_count,
                        [&] { return encode_chunk(std::string(byte_count, '\0'), {.deflate_level = 0}).size(); });
}

std::string decode_chunk(std::string_view chunk, const ChunkFormat& chunk_format, uint64_t row_count) {
  thread_local const auto decompressor = take_ownership(libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  std::string planes(row_count * chunk_format.element_bytes, '\0');
  libdeflate_zlib_decompress(decompressor.get(), chunk.data(), chunk.size() - sizeof(uint32_t), planes.data(),
                             planes.size(), nullptr);
  if (!chunk_format.is_shuffled) return planes;
  std::string elements(planes.size(), '\0');
  for (size_t byte = 0; byte < chunk_format.element_bytes; ++byte) {
    for (size_t i = 0; i < row_count; ++i)
      elements[i * chunk_format.element_bytes + byte] = planes[byte * row_count + i];
  }
  return elements;
}

uint32_t compute_crc32(std::string_view bytes) { return libdeflate_crc32(0, bytes.data(), bytes.size()); }

}  // namespace rankdiff
