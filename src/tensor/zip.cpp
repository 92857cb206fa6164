#include "rankdiff/tensor/zip.hpp"

#include <unzip.h>

#include <algorithm>
#include <array>

#include "tensor/byte_reader.hpp"

namespace rankdiff {
namespace {

// A saved tensor has about seven members; a checkpoint has one per tensor.
constexpr int max_member_count = 1 << 16;

[[noreturn]] void throw_corrupt_zip_error() { fail("the ZIP archive is corrupt or truncated"); }

ByteReader make_reader_at(std::string_view bytes, uint64_t offset) {
  ByteReader reader(bytes, "the ZIP archive");
  reader.read_bytes(offset);
  return reader;
}

ByteReader find_zip64_field(std::string_view extra_fields) {
  for (ByteReader reader = make_reader_at(extra_fields, 0); !reader.get_remaining().empty();) {
    const uint64_t tag = reader.read_little_endian(2);
    const std::string_view content = reader.read_bytes(reader.read_little_endian(2));
    if (tag == 1) return make_reader_at(content, 0);
  }
  throw_corrupt_zip_error();
}

// Returns the data of the central directory entry at `entry_offset`. minizip is not used for this because version 1.1,
// which Debian 12 ships, ignores the members' ZIP64 fields on 64-bit machines.
std::string_view get_member_bytes(std::string_view file_bytes, uint64_t entry_offset) {
  const std::string_view entry = make_reader_at(file_bytes, entry_offset).get_remaining();
  const auto read_field = [&](size_t offset, size_t size) {
    return make_reader_at(entry, offset).read_little_endian(size);
  };
  uint64_t size = read_field(24, 4), compressed_size = read_field(20, 4), header_offset = read_field(42, 4);
  std::optional<ByteReader> zip64;
  for (uint64_t* number : {&size, &compressed_size, &header_offset}) {
    if (*number != 0xffffffff) continue;
    if (!zip64) zip64 = find_zip64_field(make_reader_at(entry, 46 + read_field(28, 2)).read_bytes(read_field(30, 2)));
    *number = zip64->read_little_endian(8);
  }
  ByteReader member = make_reader_at(file_bytes, header_offset);
  if (!member.read_bytes(26).starts_with("PK\3\4") || size != compressed_size) throw_corrupt_zip_error();
  const uint64_t name_bytes = member.read_little_endian(2);
  member.read_bytes(name_bytes + member.read_little_endian(2));
  return member.read_bytes(size);
}

}  // namespace

// The I/O callbacks through which minizip reads the in-memory archive.
struct ZipArchive::Stream {
  static uLong read_bytes(void* /*opaque*/, void* stream, void* output, uLong count) {
    auto& self = *static_cast<ZipArchive*>(stream);
    if (count == 1 && self.position_ < self.file_bytes_.size()) {
      *static_cast<char*>(output) = self.file_bytes_[self.position_++];
      return 1;
    }
    const size_t copied = self.file_bytes_.copy(static_cast<char*>(output), count, self.position_);
    self.position_ += copied;
    return copied;
  }

  static long seek_offset(void* /*opaque*/, void* stream, ZPOS64_T offset, int origin) {
    auto& self = *static_cast<ZipArchive*>(stream);
    if (origin == ZLIB_FILEFUNC_SEEK_CUR) offset += self.position_;
    if (origin == ZLIB_FILEFUNC_SEEK_END) offset += self.file_bytes_.size();
    if (offset > self.file_bytes_.size()) return -1;
    self.position_ = offset;
    return 0;
  }

  static unzFile open_archive(ZipArchive* archive) {
    zlib_filefunc64_def functions{};
    functions.opaque = archive;
    functions.zopen64_file = [](void* opaque, const void*, int) { return opaque; };
    functions.zread_file = read_bytes;
    functions.zseek64_file = seek_offset;
    functions.ztell64_file = [](void*, void* stream) -> ZPOS64_T {
      return static_cast<ZipArchive*>(stream)->position_;
    };
    functions.zclose_file = [](void*, void*) { return 0; };
    // minizip calls this only after a short read. If it returned 0 (no error), minizip would continue with zeros.
    functions.zerror_file = [](void*, void*) { return 1; };
    return unzOpen2_64("", &functions);
  }
};

ZipArchive::ZipArchive(std::string_view file_bytes)
    : file_bytes_(file_bytes), archive_(Stream::open_archive(this), unzClose) {
  if (!archive_) throw_corrupt_zip_error();
}

std::optional<std::string_view> ZipArchive::find(std::string_view name) {
  return find_member(name).transform([](const ZipMember& member) { return member.bytes; });
}

std::optional<ZipMember> ZipArchive::find_member(std::string_view name) {
  // minizip reads one byte at a time, so resuming at the last member found halves the time for a small file.
  if (const auto member = find_from_current(name)) return member;
  if (unzGoToFirstFile(archive_.get()) != UNZ_OK) throw_corrupt_zip_error();
  return find_from_current(name);
}

std::optional<ZipMember> ZipArchive::find_from_current(std::string_view name) {
  for (int visited_count = 0; visited_count < max_member_count; ++visited_count) {
    unz_file_info64 member;
    std::array<char, 512> buffer;
    if (unzGetCurrentFileInfo64(archive_.get(), &member, buffer.data(), buffer.size(), nullptr, 0, nullptr, 0) !=
        UNZ_OK) {
      throw_corrupt_zip_error();
    }
    const std::string_view path(buffer.data(), std::min<size_t>(member.size_filename, buffer.size()));
    if (path.substr(path.find('/') + 1) == name) {
      if (member.compression_method != 0 || (member.flag & 1) != 0) {
        fail("the ZIP member {} is compressed or encrypted; use the file as it was written", path);
      }
      return ZipMember{get_member_bytes(file_bytes_, unzGetOffset64(archive_.get())),
                       static_cast<uint32_t>(member.crc)};
    }
    const int status = unzGoToNextFile(archive_.get());
    if (status == UNZ_END_OF_LIST_OF_FILE) return std::nullopt;
    if (status != UNZ_OK) throw_corrupt_zip_error();
  }
  fail("the ZIP archive has more members than the limit of {}", max_member_count);
}

}  // namespace rankdiff
