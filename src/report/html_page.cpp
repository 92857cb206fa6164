#include "rankdiff/report/html_page.hpp"

#include <fmt/core.h>
#include <libdeflate.h>
#include <openssl/evp.h>
#include <openssl/sha.h>

#include <array>
#include <memory>

#include "rankdiff/core/error.hpp"
#include "rankdiff/core/parallel.hpp"

namespace rankdiff {
namespace {

constexpr unsigned char page_template[] = {
#embed "html/page.html"
};
constexpr unsigned char page_style[] = {
#embed "html/theme.css" suffix(, )
#embed "html/tree_style.css" suffix(, )
#embed "html/details_style.css" suffix(, )
#embed "html/layout.css" suffix(, )
};
// Each module follows those that it uses while it is evaluated.
constexpr unsigned char page_modules[] = {
#embed "html/dom.js" suffix(, )
#embed "html/format.js" suffix(, )
#embed "html/data.js" suffix(, )
#embed "html/work_item.js" suffix(, )
#embed "html/search.js" suffix(, )
#embed "html/filters.js" suffix(, )
#embed "html/same_call.js" suffix(, )
#embed "html/chart.js" suffix(, )
#embed "html/log_scale.js" suffix(, )
#embed "html/plot.js" suffix(, )
#embed "html/heat_map.js" suffix(, )
#embed "html/tree.js" suffix(, )
#embed "html/metrics.js" suffix(, )
#embed "html/slot_selection.js" suffix(, )
#embed "html/slots.js" suffix(, )
#embed "html/communication.js" suffix(, )
#embed "html/mapping_yaml.js" suffix(, )
#embed "html/mapping.js" suffix(, )
#embed "html/origins.js" suffix(, )
#embed "html/details.js" suffix(, )
#embed "html/coverage.js" suffix(, )
#embed "html/summary.js" suffix(, )
#embed "html/drift.js" suffix(, )
#embed "html/toolbar.js" suffix(, )
#embed "html/url_history.js" suffix(, )
#embed "html/color_scheme.js" suffix(, )
#embed "html/app.js" suffix(, )
};

constexpr uint64_t batch_bytes = 4 << 20, max_part_bytes = 256 << 20;  // browsers limit strings to 512 MB
constexpr int compression_level = 3;

const unsigned char* to_unsigned_bytes(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string_view to_string_view(std::span<const unsigned char> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::string encode_base64(std::string_view bytes) {
  std::string text((bytes.size() + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), to_unsigned_bytes(bytes),
                  static_cast<int>(bytes.size()));
  return text;
}

std::string compute_sha256(std::string_view text) {
  std::string digest(SHA256_DIGEST_LENGTH, '\0');
  SHA256(to_unsigned_bytes(text), text.size(), reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

std::string compress_zlib(std::string_view bytes) {
  const std::unique_ptr<libdeflate_compressor, decltype(&libdeflate_free_compressor)> compressor(
      libdeflate_alloc_compressor(compression_level), libdeflate_free_compressor);
  if (!compressor) throw std::bad_alloc();
  std::string compressed(libdeflate_zlib_compress_bound(compressor.get(), bytes.size()), '\0');
  compressed.resize(
      libdeflate_zlib_compress(compressor.get(), bytes.data(), bytes.size(), compressed.data(), compressed.size()));
  return compressed;
}

// A file: URL cannot import, so the page has all ES modules in one. Returns them without their import declarations.
std::string link_modules(std::string_view modules) {
  std::string script;
  for (size_t start; (start = modules.find("\nimport ")) != std::string_view::npos;) {
    script += modules.substr(0, start);
    modules.remove_prefix(modules.find(';', start) + 1);
  }
  return script.append(modules);
}

// Returns the page with its style and script inlined. Its Content-Security-Policy allows only these two, by hash.
std::string fill_template() {
  const std::string_view style = to_string_view(page_style);
  const std::string script = link_modules(to_string_view(page_modules));
  return fmt::format(fmt::runtime(to_string_view(page_template)), fmt::arg("style", style), fmt::arg("script", script),
                     fmt::arg("style_hash", encode_base64(compute_sha256(style))),
                     fmt::arg("script_hash", encode_base64(compute_sha256(script))));
}

}  // namespace

HtmlPage::HtmlPage(OutputFile& file) : file_(file) {
  const std::string page = fill_template();
  const size_t parts_offset = page.find("<!-- parts -->");
  after_parts_ = page.substr(parts_offset);
  written_bytes_ = page.size();
  file_.append(std::string_view(page).substr(0, parts_offset));
}

int HtmlPage::add_part(std::string content) {
  pending_bytes_ += content.size();
  pending_parts_.push_back(std::move(content));
  if (pending_bytes_ >= batch_bytes) flush_parts();
  return part_count_++;
}

uint64_t HtmlPage::get_byte_count() const { return written_bytes_ + pending_bytes_ / 3; }

void HtmlPage::finish_page(std::string index) {
  add_part(std::move(index));
  flush_parts();
  file_.append(after_parts_);
}

void HtmlPage::flush_parts() {
  for_each_index(pending_parts_.size(), [&](size_t i) {
    const std::string compressed = compress_zlib(pending_parts_[i]);
    if (compressed.size() > max_part_bytes)
      fail(
          "{}: the compressed data of one micro-step ({} bytes) exceeds the limit of {} bytes; use `rankdiff show` or "
          "--csv instead",
          file_.get_path(), compressed.size(), max_part_bytes);
    pending_parts_[i] =
        fmt::format("<script type=\"application/octet-stream\">{}</script>\n", encode_base64(compressed));
  });
  for (const std::string& element : pending_parts_) {
    file_.append(element);
    written_bytes_ += element.size();
  }
  pending_parts_.clear();
  pending_bytes_ = 0;
}

}  // namespace rankdiff
