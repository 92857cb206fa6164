#include "exercise_view.hpp"
#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/npy.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  rankdiff::TensorView view;
  try {
    view = rankdiff::parse_npy({reinterpret_cast<const char*>(data), size});
  } catch (const rankdiff::Error&) {
    return 0;
  }
  rankdiff::test::exercise_view(view);
  return 0;
}
