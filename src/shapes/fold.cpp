#include "shapes/fold.hpp"

#include <algorithm>
#include <map>

#include "rankdiff/core/hash.hpp"
#include "rankdiff/core/text.hpp"

namespace rankdiff {
namespace {

// Returns the path component as a layer or expert index, or -1 if it is not one.
int parse_path_index(std::string_view component) {
  if (component.size() > 9 || (component.size() > 1 && component[0] == '0')) return -1;
  return component.starts_with('-') ? -1 : static_cast<int>(parse_integer(component).value_or(-1));
}

// Returns `path` with each index replaced by NUL, which cannot occur in a name.
std::string make_path_pattern(std::string_view path) {
  std::string pattern;
  for (const std::string_view component : split(path, '.'))
    (pattern += parse_path_index(component) >= 0 ? std::string_view("\0", 1) : component) += '.';
  return pattern;
}

// Fast prefilter: true for every path that contains an index, and for some others.
bool may_contain_index(std::string_view path) {
  for (size_t i = 0; i < path.size(); ++i) {
    if (path[i] >= '0' && path[i] <= '9' && (i == 0 || path[i - 1] == '.')) return true;
  }
  return false;
}

// Irregular dimensions are equivalent regardless of their sizes, because token counts differ between experts.
bool are_laws_equivalent(const Law& a, const Law& b) {
  return a.kind == LawKind::irregular ? b.kind == a.kind : a == b;
}

auto get_operator_identity(const Operator& op) { return std::tuple(op.call, op.is_module, op.backward, op.in_experts); }

uint64_t compute_fold_key(const Operator& op, std::string_view pattern, const LawRow& row) {
  uint64_t key = combine_hashes(std::hash<std::string_view>()(pattern), op.call, op.backward,
                                std::hash<const CallSignature*>()(row.signature));
  for (const Law& law : row.laws) {
    if (law.kind != LawKind::irregular) key = combine_hashes(key, law.scalings, law.varied, law.anchor.size);
  }
  return key;
}

void merge_law_row(LawRow& row, const LawRow& other) {
  for (size_t i = 0; i < row.laws.size(); ++i) {
    if (row.laws[i].kind != LawKind::irregular) continue;
    row.laws[i].varied |= other.laws[i].varied;
    row.laws[i].samples.append_range(other.laws[i].samples);
  }
  row.signature_mismatches.append_range(other.signature_mismatches);
}

}  // namespace

void sort_unique_numbers(std::vector<int>& numbers) {
  std::ranges::sort(numbers);
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
}

void merge_signature_mismatches(std::vector<SignatureMismatch>& signature_mismatches) {
  std::map<const CallSignature*, size_t> row_indices;
  std::vector<SignatureMismatch> merged;
  for (const SignatureMismatch& mismatch : signature_mismatches) {
    const size_t row_index = row_indices.try_emplace(mismatch.example.signature, merged.size()).first->second;
    if (row_index == merged.size()) merged.push_back({mismatch.example});
    merged[row_index].sources.append_range(mismatch.sources);
  }
  for (SignatureMismatch& mismatch : merged) sort_unique_numbers(mismatch.sources);
  signature_mismatches = std::move(merged);
}

std::string fold_paths(const ShapeObservations& observations, std::span<const uint32_t> operators) {
  const std::string& first = observations.operators[operators[0]].path;
  if (operators.size() == 1) return first;
  const std::vector<std::string_view> components = split(first, '.');
  std::vector<std::vector<int>> numbers(components.size());
  for (const uint32_t op : operators) {
    const std::vector<std::string_view> operator_components = split(observations.operators[op].path, '.');
    for (size_t i = 0; i < components.size(); ++i) {
      if (const int number = parse_path_index(operator_components[i]); number >= 0) numbers[i].push_back(number);
    }
  }
  std::string path;
  for (size_t i = 0; i < components.size(); ++i) {
    sort_unique_numbers(numbers[i]);
    if (i > 0) path += '.';
    path += numbers[i].size() > 1 ? "{" + format_ranges(numbers[i]) + "}" : std::string(components[i]);
  }
  return path;
}

ShapeModel fold_operators(const ShapeObservations& observations, std::vector<LawRow> rows) {
  ShapeModel model{.row_by_operator = std::vector<int32_t>(rows.size(), -1)};
  FlatMap<uint64_t, int32_t> row_indices;
  int32_t row_count = 0;
  for (uint32_t index = 0; index < rows.size(); ++index) {
    if (rows[index].signature == nullptr) continue;
    const Operator& op = observations.operators[index];
    int32_t row_index = row_count;
    // Operator names in a table are unique, so only names that contain an index can be merged.
    if (!observations.is_table || may_contain_index(op.path)) {
      const std::string pattern = make_path_pattern(op.path);
      row_index = row_indices.try_emplace(compute_fold_key(op, pattern, rows[index]), row_count).first->second;
      if (row_index != row_count) {
        const Operator& other = observations.operators[rows[row_index].operators[0]];
        if (get_operator_identity(op) != get_operator_identity(other) ||
            rows[row_index].signature != rows[index].signature || pattern != make_path_pattern(other.path) ||
            !std::ranges::equal(rows[row_index].laws, rows[index].laws, are_laws_equivalent))
          row_index = row_count;
      }
    }
    if (row_index != row_count) {
      merge_law_row(rows[row_index], rows[index]);
    } else if (static_cast<uint32_t>(row_count++) != index) {
      rows[row_index] = std::move(rows[index]);
    }
    rows[row_index].operators.push_back(index);
    model.row_by_operator[index] = row_index;
  }
  rows.resize(row_count);
  for (LawRow& row : rows) {
    row.path = fold_paths(observations, row.operators);
    if (row.operators.size() == 1) continue;
    for (Law& law : row.laws) sort_samples(law.samples);
    merge_signature_mismatches(row.signature_mismatches);
  }
  model.rows = std::move(rows);
  return model;
}

}  // namespace rankdiff
