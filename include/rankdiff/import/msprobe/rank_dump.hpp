#pragma once

#include <optional>
#include <string>
#include <vector>

#include "rankdiff/import/catalog.hpp"
#include "rankdiff/trace/call_name.hpp"
#include "rankdiff/trace/recorder_header.hpp"
#include "rankdiff/trace/value.hpp"

namespace rankdiff {

// One key of dump.json's `data`. Its leaves are stored in the chunk's `slots` and `values`; `null` leaves are omitted.
struct Entry {
  CallName name;
  uint32_t first_slot = 0, slot_count = 0;
  bool has_output = false, is_recompute = false;
  bool is_update = false;  // in recorder format 1: a reduced gradient, or the weights after the optimizer's step

  void visit_symbols(auto&& visit) { visit(name.stem); }
};

// Large files are parsed in chunks, which are never concatenated.
struct DumpChunk {
  std::string task, level;  // set only in the chunk that contains the header
  bool has_data = false;
  bool has_sorted_header = false;  // `task` follows `data`, which indicates that a tool sorted the keys
  int merged_cp = 0;               // as in Layout
  std::vector<Entry> entries;
  std::vector<Slot> slots;
  std::vector<Value> values;
  std::string framework;
  RecorderHeader recorder;

  void visit_fields(auto& visit) {
    visit(task, level, has_data, has_sorted_header, merged_cp, entries, slots, values, framework, recorder);
  }
};

// One key of construct.json.
struct ConstructEntry {
  CallName name, parent;
  int32_t micro_step = -1;  // the pipeline scheduler's counter; -1 if not recorded
};

struct CallStack {
  CallName name;
  Symbol frames{};  // one frame per line, innermost first
};

// The three files of one rank and step, in the order of their keys.
struct RankDump {
  std::string directory, task, level;
  std::vector<DumpChunk> chunks;
  std::vector<std::vector<ConstructEntry>> construct_entries;
  std::vector<std::vector<CallStack>> stacks;
  int merged_cp = 0;  // as in Layout
  std::string framework;
  RecorderHeader recorder;
};

// Reads the chunks of dump.json that start between the fractions `from` and `to` of the file, so that several processes
// can share the work. Returns nullopt if the file must be read by read_rank_dump(), which also reports any error in it.
std::optional<std::vector<DumpChunk>> read_chunk_range(const RankDirectory& directory, double from, double to);

// `chunks` holds all chunks of dump.json if they have already been read, and is otherwise empty.
RankDump read_rank_dump(const RankDirectory& directory, std::vector<DumpChunk> chunks = {});

}  // namespace rankdiff
