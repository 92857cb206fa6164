#include "rankdiff/tensor/row_errors.hpp"

#include <algorithm>

#include "rankdiff/tensor/row_squares.hpp"
#include "rankdiff/tensor/widen.hpp"

namespace rankdiff {
namespace {

// Reads the rows of a two-dimensional assembly in order, summing the pieces that cover each row.
class RowReader {
 public:
  explicit RowReader(const Assembly& assembly)
      : scale_(assembly.scale), values_(assembly.shape[1]), piece_values_(values_) {
    for (const Piece& piece : assembly.pieces) pending_pieces_.push_back(&piece);
    std::ranges::stable_sort(pending_pieces_, std::greater(), [](const Piece* piece) { return piece->origin[0]; });
  }

  std::vector<double>& read_next_row() {
    for (; !pending_pieces_.empty() && pending_pieces_.back()->origin[0] <= row_index_; pending_pieces_.pop_back())
      active_pieces_.push_back(pending_pieces_.back());
    std::erase_if(active_pieces_,
                  [&](const Piece* piece) { return piece->origin[0] + piece->view.shape[0] <= row_index_; });
    std::ranges::fill(values_, 0);
    for (const Piece* piece : active_pieces_) {
      const TensorView& view = piece->view;
      widen_row(view, view.data + (row_index_ - piece->origin[0]) * view.strides[0] * get_size_bytes(view.dtype),
                view.shape[1], piece_values_.data());
      for (int64_t i = 0; i < view.shape[1]; ++i) values_[piece->origin[1] + i] += scale_ * piece_values_[i];
    }
    ++row_index_;
    return values_;
  }

 private:
  double scale_;
  int64_t row_index_ = 0;
  std::vector<const Piece*> pending_pieces_, active_pieces_;
  std::vector<double> values_, piece_values_;
};

double compute_log_probability(const std::vector<double>& logits, size_t token) {
  const double max_logit = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - max_logit);
  return logits[token] - max_logit - std::log(sum);
}

}  // namespace

std::vector<RowError> compute_row_errors(const Assembly& target, const Assembly& golden, bool are_logits) {
  std::vector<RowError> errors;
  for (const kernels::SquaredSums& row : sum_squares_by_row(target, golden))
    errors.push_back({row.squared_error, row.squared_golden});
  if (!are_logits) return errors;
  RowReader target_reader(target), golden_reader(golden);
  for (RowError& error : errors) {
    const std::vector<double>&target_values = target_reader.read_next_row(),
          &golden_values = golden_reader.read_next_row();
    const size_t top_token = std::ranges::max_element(golden_values) - golden_values.begin();
    error.log_probability_gap =
        std::abs(compute_log_probability(target_values, top_token) - compute_log_probability(golden_values, top_token));
  }
  return errors;
}

int64_t count_rerouted_tokens(const Assembly& target, const Assembly& golden) {
  RowReader target_reader(target), golden_reader(golden);
  int64_t count = 0;
  for (int64_t row = 0; row < golden.shape[0]; ++row) {
    const std::vector<double>&target_values = target_reader.read_next_row(),
          &golden_values = golden_reader.read_next_row();
    count += golden.get_dtype() == DType::boolean ? target_values != golden_values
                                                  : !std::ranges::is_permutation(target_values, golden_values);
  }
  return count;
}

}  // namespace rankdiff
