#include "rankdiff/tensor/tensor_file.hpp"

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/npy.hpp"
#include "rankdiff/tensor/pt.hpp"

namespace rankdiff {
namespace {

TensorView parse_by_content(std::string_view bytes, std::string_view key) {
  if (bytes.starts_with(npy_magic)) return parse_npy(bytes);
  if (bytes.starts_with("PK")) return parse_pt(bytes, key);
  if (bytes.empty()) fail("the file is empty");
  if (bytes.starts_with('\x80'))
    fail("the file is a raw pickle, as PyTorch wrote before 1.6; load it and save it again with torch.save");
  fail("neither a NumPy .npy file nor a PyTorch .pt file");
}

}  // namespace

TensorFile::TensorFile(const std::string& path, std::string_view key) : file_(path) {
  try {
    view_ = parse_by_content(file_.get_bytes(), key);
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

}  // namespace rankdiff
