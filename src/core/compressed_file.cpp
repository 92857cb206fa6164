#include "rankdiff/core/compressed_file.hpp"

#include <unistd.h>
#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <memory>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

constexpr size_t input_buffer_bytes = 64 << 10;
// Guards against decompression bombs. Dumps compress about 20:1, and repetitive stack traces several hundred to one.
constexpr size_t max_compression_ratio = 1000, size_limit_base_bytes = 64 << 20;

[[noreturn]] void fail_truncated_stream(const InputFile& file) {
  fail("{}: truncated at byte {}, inside its compressed data; copy or compress the file again", file.get_path(),
       file.size());
}

[[noreturn]] void fail_to_decode(const InputFile& file, std::string_view reason) {
  fail("{}: cannot decompress: {}", file.get_path(), reason);
}

class GzipDecoder {
 public:
  explicit GzipDecoder(const InputFile& file)
      : file_(file), stream_(gzdopen(dup(file.get_descriptor()), "rb"), gzclose) {
    if (!stream_) fail_to_decode(file, std::strerror(errno));
    gzbuffer(stream_.get(), input_buffer_bytes);
  }

  size_t operator()(char* destination, size_t count) {
    const size_t bytes_read = gzfread(destination, 1, count, stream_.get());
    int code = Z_OK;
    const std::string_view message = gzerror(stream_.get(), &code);
    if (code == Z_BUF_ERROR) fail_truncated_stream(file_);
    // Strip the prefix that zlib adds to name the file descriptor.
    if (code != Z_OK) fail_to_decode(file_, message.substr(message.find(' ') + 1));
    return bytes_read;
  }

 private:
  const InputFile& file_;
  std::shared_ptr<gzFile_s> stream_;
};

class ZstdDecoder {
 public:
  explicit ZstdDecoder(const InputFile& file) : file_(file), context_(ZSTD_createDCtx(), ZSTD_freeDCtx) {
    if (!context_) throw std::bad_alloc();
  }

  size_t operator()(char* destination,
                    size_t count) {  // NOLINT(readability-non-const-parameter): written through `output`
    ZSTD_outBuffer output{destination, count, 0};
    while (output.pos < count) {
      if (input_position_ == input_.size()) refill_input();
      if (input_.empty() && !is_inside_frame_) break;
      ZSTD_inBuffer input{input_.data(), input_.size(), input_position_};
      const size_t previous_position = output.pos, result_code = ZSTD_decompressStream(context_.get(), &output, &input);
      if (ZSTD_isError(result_code) != 0) fail_to_decode(file_, ZSTD_getErrorName(result_code));
      input_position_ = input.pos;
      is_inside_frame_ = result_code != 0;
      if (input_.empty() && output.pos == previous_position) fail_truncated_stream(file_);
    }
    return output.pos;
  }

 private:
  void refill_input() {
    input_.resize(std::min(input_buffer_bytes, file_.size() - file_offset_));
    file_.read(file_offset_, input_.size(), input_.data());
    file_offset_ += input_.size();
    input_position_ = 0;
  }

  const InputFile& file_;
  std::shared_ptr<ZSTD_DCtx> context_;
  std::string input_;
  size_t file_offset_ = 0, input_position_ = 0;
  bool is_inside_frame_ = false;
};

}  // namespace

std::string strip_compression_suffix(std::string name) {
  for (const std::string_view suffix : compression_suffixes) {
    if (name.ends_with(suffix)) return name.erase(name.size() - suffix.size());
  }
  return name;
}

CompressedFile::CompressedFile(const std::string& path) : file_(path) {
  if (path.ends_with(".gz")) {
    decode_ = GzipDecoder(file_);
  } else {
    decode_ = ZstdDecoder(file_);
  }
}

size_t CompressedFile::append_to(std::string& text, size_t count) {
  const size_t start = text.size();
  text.resize(start + count);
  const size_t bytes_read = decode_(text.data() + start, count);
  text.resize(start + bytes_read);
  decompressed_bytes_ += bytes_read;
  if (decompressed_bytes_ > size_limit_base_bytes + max_compression_ratio * file_.size()) {
    fail(
        "{}: the decompressed size exceeds the limit of {} MB plus {} times the file size; if you trust the file, "
        "decompress it first",
        get_path(), size_limit_base_bytes >> 20, max_compression_ratio);
  }
  return bytes_read;
}

void CompressedFile::verify_integrity() {
  for (std::string text; append_to(text, input_buffer_bytes) > 0;) text.clear();
}

}  // namespace rankdiff
