#include "analysis/align/token_inputs.hpp"

#include <algorithm>

#include "analysis/align/shard.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/widen.hpp"

namespace rankdiff {
namespace {

constexpr int64_t max_token_count = 1 << 26;

struct TokenSlots {
  Operand ids, mask, positions;
};

bool is_inference(const Match& match) {
  return match.input->has_golden() && std::ranges::all_of(match.input->runs, [](const Run& run) {
           return run.layout->cp == 1 && !run.is_after_micro_batches() &&
                  std::ranges::none_of(run.graph.nodes, [](const Node& node) { return node.in_backward; });
         });
}

// The token ids are the first integer tensor input of the first module that has weights.
TokenSlots find_token_slots(const Run& run, const Rules& rules) {
  TokenSlots found;
  bool has_seen_weights = false;
  for (const MergedNode& node : run.graph.nodes) {
    if (!node.is_module() || node.in_experts) continue;
    const bool has_weights = run.graph.table.has_section(node, Section::parameter);
    for (const MergedSlot& slot : run.graph.table.get_slots(node)) {
      const Value& value = run.graph.table.get_first_value(slot);
      if (slot.section != Section::input || !value.is_tensor() || value.get_shape().empty() ||
          value.get_shape().size() > 2)
        continue;
      Operand* destination = rules.token_masks.matches(get_text(slot.name))                 ? &found.mask
                             : rules.token_positions.matches(get_text(slot.name))           ? &found.positions
                             : !has_seen_weights && has_weights && !value.is_float_tensor() ? &found.ids
                                                                                            : nullptr;
      if (destination != nullptr && !destination->exists()) *destination = run.get_operand(node, slot);
    }
    has_seen_weights |= has_weights;
  }
  return found;
}

// A row-major matrix. A 1-D tensor has one row.
struct IntegerMatrix {
  int64_t rows = 0, length = 0;
  std::vector<int64_t> values;
};

IntegerMatrix read_integer_matrix(const Operand& operand, uint32_t micro_batch_index, Side side, int step,
                                  const DumpDirectories& directories) {
  const Operand micro_batch = operand.exists() ? operand.select_micro_batch(micro_batch_index) : Operand{};
  if (!micro_batch.exists() || is_empty(micro_batch.get_value().file) || is_complex(micro_batch.get_value().dtype) ||
      micro_batch.get_value().get_shape().empty() || micro_batch.get_value().get_shape().size() > 2 ||
      micro_batch.get_value().get_element_count() > max_token_count)
    return {};
  const Shard file = open_shard({micro_batch.get_value().file, micro_batch.get_value().list,
                                 micro_batch.get_first_member().rank, micro_batch.get_value().dtype},
                                side, step, directories);
  const TensorView& view = file.view;
  if (is_complex(view.dtype) || file.sketch.has_data()) return {};
  IntegerMatrix matrix{view.shape.size() == 2 ? view.shape[0] : 1, view.shape.back()};
  std::vector<double> row(matrix.length);
  for (int64_t i = 0; i < matrix.rows; ++i) {
    widen_row(view, view.data + i * view.strides[0] * get_size_bytes(view.dtype), matrix.length, row.data());
    for (const double element : row)
      matrix.values.push_back(std::abs(element) < 0x1p62 ? static_cast<int64_t>(element) : -1);
  }
  return matrix;
}

TokenBatch create_token_batch(IntegerMatrix ids, const IntegerMatrix& mask, const IntegerMatrix& positions) {
  TokenBatch batch{ids.rows, ids.length, std::move(ids.values)};
  for (int64_t row = 0; row < batch.rows; ++row) {
    for (int64_t i = 0; i < batch.length; ++i) {
      // A mask also covers the tokens in the KV cache. All rows may share one row of positions.
      if (mask.rows == batch.rows && mask.length >= batch.length)
        batch.is_padding.push_back(mask.values[(row + 1) * mask.length - batch.length + i] == 0);
      if (positions.length == batch.length && (positions.rows == batch.rows || positions.rows == 1))
        batch.positions.push_back(positions.values[row % positions.rows * batch.length + i]);
    }
  }
  return batch;
}

}  // namespace

std::array<std::vector<TokenBatch>, 2> read_token_inputs(const Match& match, const DumpDirectories& directories) {
  std::array<std::vector<TokenBatch>, 2> calls;
  if (!is_inference(match) || match.input->has_baseline()) return calls;
  try {
    for (const Side side : match.input->get_sides()) {
      const TokenSlots slots = find_token_slots(match.get_run(side), *match.input->rules);
      for (uint32_t micro_batch_index = 0; micro_batch_index < match.get_run(side).micro_batch_keys.size();
           ++micro_batch_index) {
        const auto read_matrix = [&](const Operand& operand) {
          return read_integer_matrix(operand, micro_batch_index, side, match.input->step, directories);
        };
        calls[side].push_back(
            create_token_batch(read_matrix(slots.ids), read_matrix(slots.mask), read_matrix(slots.positions)));
        if (calls[side].back().ids.empty()) return {};
      }
    }
  } catch (const Error&) {
    return {};  // the tensor job of this slot reports the unreadable file
  }
  return calls;
}

bool has_different_padding(const Match& match) {
  if (!is_inference(match)) return false;
  std::array<int64_t, 2> token_counts{};
  bool has_padding = false;
  for (const Side side : match.input->get_sides()) {
    const TokenSlots slots = find_token_slots(match.get_run(side), *match.input->rules);
    for (uint32_t micro_batch_index = 0; slots.ids.exists() && micro_batch_index < slots.ids.grid.micro_batch_count;
         ++micro_batch_index)
      token_counts[side] += slots.ids.select_micro_batch(micro_batch_index).exists()
                                ? slots.ids.select_micro_batch(micro_batch_index).get_value().get_element_count()
                                : 0;
    has_padding |= std::ranges::any_of(slots.mask.get_members(), [](const Member& member) {
      return member.value != nullptr && member.value->marks_padding();
    });
  }
  return has_padding && token_counts[target_side] != token_counts[golden_side];
}

}  // namespace rankdiff
