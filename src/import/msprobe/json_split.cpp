#include "import/msprobe/json_split.hpp"

#include <algorithm>

#include "rankdiff/core/error.hpp"

namespace rankdiff {
namespace {

constexpr size_t max_entry_bytes = 256 << 20;
constexpr size_t head_bytes = 1024;

std::string read_byte_range(const InputFile& file, size_t offset, size_t count) {
  std::string text(std::min(count, file.size() - offset), '\0');
  file.read(offset, text.size(), text.data());
  return text;
}

[[noreturn]] void fail_truncated(const std::string& path, size_t size) {
  fail("{}: truncated at byte {}; the job was probably terminated while it wrote this file", path, size);
}

void check_entry_size(const std::string& path, size_t start, size_t end) {
  if (end - start <= max_entry_bytes + chunk_bytes) return;
  fail("{}: the entry after byte {} is larger than the limit of {} MB", path, start, max_entry_bytes >> 20);
}

// Returns the offset of the opening brace, after any byte-order mark and whitespace.
size_t find_object_start(const std::string& path, std::string_view head) {
  const size_t start = head.find_first_not_of(json_whitespace, head.starts_with("\xef\xbb\xbf") ? 3 : 0);
  if (start == std::string_view::npos) fail("{}: empty at byte {}; expected a JSON object", path, head.size());
  if (head[start] != '{') fail("{}: byte {}: expected a JSON object, in UTF-8", path, start);
  return start;
}

void check_closing_brace(const InputFile& file) {
  const std::string tail = read_byte_range(file, file.size() - std::min(file.size(), head_bytes), head_bytes);
  const size_t last = tail.find_last_not_of(json_whitespace);
  if (last != std::string::npos && tail[last] != '}') fail_truncated(file.get_path(), file.size());
}

// Returns the text that starts the line of a key at `depth`, or nullopt if the file is not indented.
std::optional<std::string> get_key_marker(std::string_view head, int depth) {
  const std::string_view before_key = head.substr(0, head.find('"'));
  const size_t line_break = before_key.rfind('\n');
  if (line_break == std::string_view::npos || line_break + 1 == before_key.size()) return std::nullopt;
  std::string marker = "\n";
  for (int level = 0; level < depth; ++level) marker += before_key.substr(line_break + 1);
  return marker + '"';
}

}  // namespace

std::optional<std::vector<size_t>> find_splits_by_indentation(const InputFile& file, int depth) {
  const std::string head = read_byte_range(file, 0, head_bytes);
  std::vector<size_t> split_offsets = {find_object_start(file.get_path(), head)};
  check_closing_brace(file);
  if (file.size() <= 2 * chunk_bytes) return split_offsets;
  const auto marker = get_key_marker(head, depth);
  if (!marker) return std::nullopt;
  for (size_t search_offset = chunk_bytes, search_bytes = 4096; search_offset + chunk_bytes / 2 < file.size();) {
    const size_t found = read_byte_range(file, search_offset, search_bytes + marker->size()).find(*marker);
    if (found != std::string::npos) {
      split_offsets.push_back(search_offset + found);
      search_offset += found + chunk_bytes;
      search_bytes = 4096;
    } else {
      search_offset += search_bytes;
      search_bytes = std::min(2 * search_bytes, chunk_bytes);
      check_entry_size(file.get_path(), split_offsets.back(), search_offset);
    }
  }
  return split_offsets;
}

std::vector<size_t> find_splits_by_scanning(const InputFile& file, int depth) {
  const size_t start = find_object_start(file.get_path(), read_byte_range(file, 0, head_bytes));
  NestingScanner scanner(file.get_path(), start, depth);
  for (size_t offset = start; offset < file.size(); offset += chunk_bytes)
    scanner.scan(read_byte_range(file, offset, chunk_bytes));
  scanner.finish();
  return scanner.get_split_offsets();
}

NestingScanner::NestingScanner(std::string path, size_t start, int depth)
    : path_(std::move(path)), split_offsets_{start}, offset_(start), depth_(depth) {}

void NestingScanner::scan(std::string_view bytes) {
  check_entry_size(path_, split_offsets_.back(), offset_);
  // Use locals: a `char` may alias the members, so the compiler would store them after each byte.
  size_t offset = offset_;
  int level = level_;
  bool in_string = in_string_, escaped = escaped_, ended = ended_;
  for (const char byte : bytes) {
    if (in_string) {
      in_string = escaped || byte != '"';
      escaped = !escaped && byte == '\\';
    } else if (ended) {
      if (!json_whitespace.contains(byte))
        fail("{}: byte {}: unexpected text after the end of the JSON object", path_, size_t{offset});
    } else if (byte == '"') {
      in_string = true;
    } else if (byte == ',') {
      if (level == depth_ && offset >= split_offsets_.back() + chunk_bytes) split_offsets_.push_back(offset + 1);
    } else if (byte == '{' || byte == '[') {
      if (++level > max_json_depth)
        fail("{}: byte {}: nested deeper than the limit of {}", path_, size_t{offset}, max_json_depth);
    } else if (byte == '}' || byte == ']') {
      ended = --level == 0;
    }
    ++offset;
  }
  std::tie(offset_, level_, in_string_, escaped_, ended_) = std::tuple(offset, level, in_string, escaped, ended);
}

void NestingScanner::finish() const {
  if (!ended_) fail_truncated(path_, offset_);
}

ChunkStream::ChunkStream(const std::string& path, int depth, bool trusts_indentation) : file_(path) {
  file_.append_to(pending_, head_bytes);
  begin_ = find_object_start(path, pending_);
  if (trusts_indentation) marker_ = get_key_marker(pending_, depth);
  pending_.erase(0, begin_);
  if (!marker_) scanner_.emplace(path, begin_, depth).scan(pending_);
}

// Returns the next split offset in `pending_`, or npos. The first `searched_bytes` bytes are known to have none.
size_t ChunkStream::find_split_offset(size_t searched_bytes) const {
  if (marker_)
    return pending_.find(*marker_, std::max(searched_bytes, chunk_bytes + marker_->size()) - marker_->size());
  return scanner_ && scanner_->get_split_offsets().back() > begin_ ? scanner_->get_split_offsets().back() - begin_
                                                                   : std::string::npos;
}

ChunkStream::TextChunk ChunkStream::read_next_chunk() {
  // The bytes read past a split offset are copied, and must be too few to contain another one.
  constexpr size_t step_bytes = chunk_bytes / 8;
  pending_.reserve(chunk_bytes + 2 * step_bytes);
  size_t split_offset = std::string::npos;
  while (has_more_ && split_offset == std::string::npos) {
    const size_t searched_bytes = pending_.size();
    check_entry_size(file_.get_path(), begin_, begin_ + searched_bytes);
    has_more_ = file_.append_to(pending_, std::max(searched_bytes + step_bytes, chunk_bytes) - searched_bytes) > 0;
    if (scanner_) scanner_->scan(std::string_view(pending_).substr(searched_bytes));
    split_offset = find_split_offset(searched_bytes);
  }
  if (scanner_ && !has_more_) scanner_->finish();
  TextChunk chunk{begin_, std::move(pending_), !has_more_};
  split_offset = std::min(split_offset, chunk.text.size());
  pending_ = chunk.text.substr(split_offset);
  chunk.text.resize(split_offset);
  begin_ += split_offset;
  return chunk;
}

}  // namespace rankdiff
