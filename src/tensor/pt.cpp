#include "rankdiff/tensor/pt.hpp"

#include <bit>

#include "rankdiff/core/error.hpp"
#include "rankdiff/tensor/saved_tensor.hpp"
#include "rankdiff/tensor/zip.hpp"

namespace rankdiff {

TensorView parse_pt(std::string_view file_bytes, std::string_view key) {
  ZipArchive archive(file_bytes);
  const auto pickle = archive.find("data.pkl");
  if (!pickle) fail("the ZIP archive has no data.pkl, so it was not written by torch.save");
  SavedTensor tensor = parse_saved_tensor(*pickle, key);

  const std::string_view byte_order = archive.find("byteorder").value_or("little");
  if (byte_order != "little" && byte_order != "big")
    fail("'byteorder' in the ZIP archive is neither 'little' nor 'big'");
  tensor.view.byte_swapped = (byte_order == "little") != (std::endian::native == std::endian::little);

  const auto storage = archive.find(fmt::format("data/{}", tensor.storage_key));
  if (!storage) fail("the tensor's storage data/{} is missing from the ZIP archive", tensor.storage_key.substr(0, 40));
  if (std::ssize(*storage) < tensor.storage_bytes) {
    fail("the tensor data is truncated: the storage has {} of {} bytes", storage->size(), tensor.storage_bytes);
  }
  return bind_storage(std::move(tensor.view), storage->substr(0, tensor.storage_bytes), tensor.offset_elements);
}

}  // namespace rankdiff
