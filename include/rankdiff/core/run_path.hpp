#pragma once

#include <filesystem>

#include "rankdiff/core/compressed_file.hpp"

namespace rankdiff {

// The file that rankdiff_record writes for each rank and step.
inline constexpr std::string_view trace_file_name = "trace.npz";

// Returns the parent directory if `path` is a dump.json or a trace file, and otherwise `path`.
inline std::filesystem::path get_run_directory(const std::filesystem::path& path) {
  std::error_code ignored;
  const std::string name = strip_compression_suffix(path.filename());
  if ((name != "dump.json" && name != trace_file_name) || std::filesystem::is_directory(path, ignored)) return path;
  return path.has_parent_path() ? path.parent_path() : ".";
}

}  // namespace rankdiff
