#include "rankdiff/tensor/tensor_file.hpp"

#include <nlohmann/json.hpp>

#include "rankdiff/core/file.hpp"
#include "rankdiff/core/output_file.hpp"
#include "rankdiff/tensor/bitwise_equality.hpp"
#include "rankdiff/tensor/metrics.hpp"
#include "rankdiff/tensor/npy.hpp"
#include "rankdiff/tensor/pt.hpp"
#include "rankdiff/tensor/saved_tensor.hpp"
#include "support/files.hpp"
#include "tensor/tensors.hpp"

namespace rankdiff {
namespace {

using namespace std::string_literals;
using test::throws_error_containing;

std::string get_readable_path(const std::string& name) { return test::get_data_path("tensor_files/readable/" + name); }

std::string make_npy_file(const std::string& header, size_t data_bytes) {
  const std::string length = {static_cast<char>(header.size() & 0xff), static_cast<char>(header.size() >> 8)};
  return "\x93NUMPY\1\0"s + length + header + std::string(data_bytes, '\0');
}

std::string make_npy_with_shape(const std::string& shape, size_t data_bytes) {
  return make_npy_file("{'descr': '<f4', 'fortran_order': False, 'shape': " + shape + ", }\n", data_bytes);
}

TEST(TensorFile, ReadsNumpyAndPytorchFiles) {
  const auto files = nlohmann::json::parse(read_file(test::get_data_path("tensor_files/readable.json")));
  ASSERT_GT(files.size(), 60);
  for (const auto& [name, expected] : files.items()) {
    SCOPED_TRACE(name);
    const TensorFile file(get_readable_path(name));
    EXPECT_EQ(get_name(file.get_view().dtype), expected["dtype"].get<std::string>());
    ASSERT_EQ(file.get_view().shape, expected["shape"].get<Extents>());
    const Assembly tensor = make_assembly(file.get_view());
    const Overlay overlay = make_overlay(std::array{&tensor});
    ASSERT_EQ(count_elements(overlay.shape), expected["values"].size());

    // Reads the elements one at a time, and then row by row through compare_tensors.
    std::vector<double> values;
    for (const auto& text : expected["values"]) {
      const double value = std::strtod(text.get<std::string>().c_str(), nullptr);
      EXPECT_THAT(get_value_at(locate_element(overlay, std::ssize(values)), 0),
                  testing::NanSensitiveDoubleNear(value, 0));
      values.push_back(value);
    }
    const DType wide_dtype = overlay.shape == tensor.shape ? DType::float64 : DType::complex128;
    const TensorMetrics metrics =
        compare_tensors(tensor, make_assembly(test::make_view(values, wide_dtype, tensor.shape)));
    EXPECT_LE(metrics.max_relative_error, name.contains("int64") ? 0x1p-53 : 0);
    EXPECT_EQ(metrics.non_finite.count_unshared(), 0);
  }
}

TEST(TensorFile, BitwiseEqualityIgnoresStridesAndByteOrder) {
  const TensorFile row_major(get_readable_path("float32.pt"));
  for (const char* name : {"float32.npy", "fortran.npy", "float32_big_endian.npy", "zip64.pt"}) {
    EXPECT_TRUE(is_bitwise_equal(TensorFile(get_readable_path(name)).get_view(), row_major.get_view())) << name;
  }
  EXPECT_TRUE(is_bitwise_equal(TensorFile(get_readable_path("complex64_big_endian.npy")).get_view(),
                               TensorFile(get_readable_path("complex64.pt")).get_view()));
  const TensorFile fortran(get_readable_path("fortran.npy"));
  EXPECT_FALSE(
      is_bitwise_equal(narrow_dimension(fortran.get_view(), 0, 0, 1), narrow_dimension(row_major.get_view(), 0, 1, 1)));
  EXPECT_FALSE(is_bitwise_equal(TensorFile(get_readable_path("int32.pt")).get_view(), row_major.get_view()));
}

TEST(TensorFile, RejectsUnsupportedContentWithPathAndReason) {
  const std::map<std::string, std::string> reasons = {{"strings.npy", "'<U1'"},
                                                      {"objects.npy", "'|O'"},
                                                      {"records.npy", "structured"},
                                                      {"state_dict.pt", "(weight)"},
                                                      {"module.pt", "torch.nn.modules.activation.ReLU"},
                                                      {"sparse.pt", "torch._utils._rebuild_sparse_tensor"},
                                                      {"calls_print.pt", "__builtin__.print"},
                                                      {"conjugated.pt", "resolve_conj()"},
                                                      {"legacy.pt", "before 1.6"},
                                                      {"compressed.pt", "archive/data.pkl"},
                                                      {"short_storage.pt", "20 of 24"},
                                                      {"endless_broadcast.pt", "limit of 1073741824"},
                                                      {"absent.pt", "cannot open"}};
  for (const auto& [name, reason] : reasons) {
    const std::string path = test::get_data_path("tensor_files/refused") / name;
    EXPECT_THAT([&] { return TensorFile(path); }, throws_error_containing(path + ": ", reason));
  }
}

TEST(TensorFile, EveryTruncationIsAnError) {
  for (const std::string name : {"float32.npy", "version_2.npy", "float32.pt", "zip64.pt"}) {
    const std::string contents = read_file(get_readable_path(name));
    const auto parse_file = [&](std::string_view file) {
      return name.ends_with(".pt") ? parse_pt(file) : parse_npy(file);
    };

    // A ZIP64 archive ends in a record of 22 bytes that only repeats an earlier one.
    for (size_t size = 0; size < contents.size() - (name.ends_with(".pt") ? 22 : 0); ++size) {
      ASSERT_THROW(parse_file(contents.substr(0, size)), Error) << name << " truncated to " << size;
    }
  }
}

TEST(TensorFile, CorruptBytesNeverYieldOutOfBoundsView) {
  for (const std::string name : {"fortran.npy", "sliced.pt", "sliced_float8.pt", "zip64.pt"}) {
    const std::string contents = read_file(get_readable_path(name));
    int rejected_count = 0;
    for (size_t trial = 0; trial < 2 * contents.size(); ++trial) {
      std::string corrupted = contents;
      corrupted[trial / 2] ^= trial % 2 == 0 ? '\x01' : '\xf0';
      try {
        TensorView view = name.ends_with(".pt") ? parse_pt(corrupted) : parse_npy(corrupted);
        if (count_elements(view.shape) == 0) continue;
        ASSERT_GE(view.data, corrupted.data());
        for (int d = 0; d < std::ssize(view.shape); ++d) view = narrow_dimension(view, d, view.shape[d] - 1, 1);
        ASSERT_LE(view.data + get_size_bytes(view.dtype), corrupted.data() + corrupted.size());
      } catch (const Error&) {
        ++rejected_count;
      }
    }
    EXPECT_GT(rejected_count, 50) << name;
  }
}

TEST(TensorFile, NpyHeadersFromOtherWritersAreRead) {
  EXPECT_EQ(parse_npy(make_npy_file(R"({"shape":(2L,3L),"fortran_order":True,"descr":"f8"})", 48)).strides,
            (Extents{1, 2}));
}

TEST(TensorFile, RejectsInvalidShapesStridesAndOffsets) {
  for (const char* shape : {"(-1,)", "(4294967296, 4294967296)", "(0, 4611686018427387904, 4)"}) {
    EXPECT_THAT([&] { parse_npy(make_npy_with_shape(shape, 16)); }, throws_error_containing("invalid shape"));
  }
  EXPECT_THAT([] { parse_npy(make_npy_with_shape("(99999999999999999999,)", 16)); },
              throws_error_containing("'99999999999999999999'"));
  EXPECT_THAT([] { parse_npy(make_npy_with_shape("(5,)", 16)); }, throws_error_containing("16 bytes", "[5]"));
  EXPECT_THAT([] { validate_shape(Extents(65, 1)); }, throws_error_containing("limit of 64"));
  const std::string storage(16, '\0');
  const auto bind_view = [&](int64_t stride, int64_t offset) {
    return bind_storage({DType::int8, {3}, {stride}}, storage, offset);
  };
  EXPECT_EQ(bind_view(7, 1).data, &storage[1]);
  for (const auto& stride_and_offset : {Extents{7, 2}, {-1, 8}, {1, -1}, {INT64_MAX, 0}, {1, INT64_MAX}}) {
    EXPECT_THROW(bind_view(stride_and_offset[0], stride_and_offset[1]), Error) << format_extents(stride_and_offset);
  }
}

TEST(TensorFile, RejectsMalformedPickles) {
  const std::map<std::string, std::string> reasons = {{".", "corrupt"},
                                                      {"R.", "corrupt"},
                                                      {"t.", "corrupt"},
                                                      {"h\7.", "corrupt"},
                                                      {"NN(\x86t.", "corrupt"},
                                                      {"NNa.", "corrupt"},
                                                      {"X\xff\xff\xff\xff", "truncated"},
                                                      {"ctorch", "truncated"},
                                                      {"\x8a\x09", "64 bits"},
                                                      {"Ni.", "0x69"},
                                                      {"]q\1h\1a.", "no dense tensor"},
                                                      {"N" + std::string(60000, '\x85') + ".", "limit of 512"},
                                                      {std::string(5 << 20, '('), "limit of 4 MiB"}};
  for (const auto& entry : reasons)
    EXPECT_THAT([&] { parse_saved_tensor(entry.first); }, throws_error_containing(entry.second));
}

TEST(TensorFileDeathTest, TruncationWhileMappedEndsTheProcessCleanly) {
  const test::TemporaryDirectory scratch;
  const std::string path = scratch.write_file("large.npy", make_npy_with_shape("(2097152,)", 4 << 21));
  const auto read_after_truncation = [&] {
    const OutputFile output(scratch / "result", {});
    const TensorFile file(path);
    std::filesystem::resize_file(path, 100);
    compare_tensors(make_assembly(file.get_view()), make_assembly(file.get_view()));
  };
  EXPECT_EXIT(read_after_truncation(), testing::ExitedWithCode(2), "large.npy: the file shrank");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(scratch / ""), {}), 1);
}

}  // namespace
}  // namespace rankdiff
