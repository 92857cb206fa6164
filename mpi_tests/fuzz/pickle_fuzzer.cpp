#include "exercise_view.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/pt.hpp"
#include "rankdiff/tensor/saved_tensor.hpp"

namespace rankdiff {
namespace {

// Also accepts a bare pickle, because a mutation cannot change the length of a pickle inside an archive.
TensorView parse_archive_or_pickle(std::string_view bytes) {
  if (bytes.starts_with("PK")) return parse_pt(bytes, "weight");
  const SavedTensor tensor = parse_saved_tensor(bytes, "weight");
  return bind_storage(tensor.view, bytes, tensor.offset_elements);
}

}  // namespace
}  // namespace rankdiff

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rankdiff::TensorView view;
  try {
    view = rankdiff::parse_archive_or_pickle({reinterpret_cast<const char*>(data), size});
  } catch (const rankdiff::Error&) {
    return 0;
  }
  rankdiff::test::exercise_view(view);
  return 0;
}
