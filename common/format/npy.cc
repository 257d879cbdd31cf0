#include "common/format/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <optional>

#include "common/base/bytes.h"
#include "common/base/status.h"

namespace gpumemd::format {
namespace {

constexpr std::size_t kVersionEnd = kNpyMagic.size() + 2;
constexpr std::uint64_t kMaxLength = kMiB;

struct TypeCode {
  std::string_view code;
  Dtype dtype;
};

constexpr auto kTypeCodes = std::to_array<TypeCode>({
    {"b1", Dtype::kBool},
    {"u1", Dtype::kU8},
    {"u2", Dtype::kU16},
    {"u4", Dtype::kU32},
    {"u8", Dtype::kU64},
    {"i1", Dtype::kI8},
    {"i2", Dtype::kI16},
    {"i4", Dtype::kI32},
    {"i8", Dtype::kI64},
    {"f2", Dtype::kF16},
    {"f4", Dtype::kF32},
    {"f8", Dtype::kF64},
    {"c8", Dtype::kC64},
    {"c16", Dtype::kC128},
});

struct Description {
  std::optional<std::string_view> descr;
  std::optional<bool> fortran_order;
  std::optional<std::vector<std::int64_t>> shape;
};

// Reads as much of Python's syntax as describes an array of numbers.
class DictReader {
 public:
  explicit DictReader(std::string_view text) : rest_(text) {}

  StatusOr<Description> Read() {
    if (!Take("{")) return Expected("'{'");
    Description found;
    for (bool more = true; !Take("}"); more = Take(",")) {
      if (!more) return Expected("',' or '}'");
      RETURN_IF_ERROR(ReadItem(found));
    }
    SkipSpace();
    if (!rest_.empty()) return Expected("nothing more");
    if (!found.descr || !found.fortran_order || !found.shape) {
      return Error(Reason::kBadFile, "its header lacks one of descr, fortran_order and shape");
    }
    return found;
  }

 private:
  Status ReadItem(Description& found) {
    ASSIGN_OR_RETURN(const std::string_view key, ReadString());
    if (!Take(":")) return Expected("':'");
    if (key == "descr" && !found.descr) {
      if (Take("[")) return Error(Reason::kBadFile, "structured arrays cannot be loaded");
      ASSIGN_OR_RETURN(found.descr, ReadString());
    } else if (key == "fortran_order" && !found.fortran_order) {
      found.fortran_order = Take("True");
      if (!*found.fortran_order && !Take("False")) return Expected("True or False");
    } else if (key == "shape" && !found.shape) {
      ASSIGN_OR_RETURN(found.shape, ReadShape());
    } else {
      return Error(Reason::kBadFile, "its header has the unknown or repeated key {}", Quote(key));
    }
    return OkStatus();
  }

  StatusOr<std::string_view> ReadString() {
    for (const std::string_view quote : {"'", "\"", "u'"}) {
      if (!Take(quote)) continue;
      const std::size_t size = rest_.find(quote.back());
      if (size == std::string_view::npos) break;
      const std::string_view value = rest_.substr(0, size);
      rest_.remove_prefix(size + 1);
      return value;
    }
    return Expected("a string");
  }

  StatusOr<std::vector<std::int64_t>> ReadShape() {
    if (!Take("(")) return Expected("a tuple");
    std::vector<std::int64_t> shape;
    for (bool more = true; !Take(")"); more = Take(",")) {
      if (!more) return Expected("',' or ')'");
      const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), shape.emplace_back());
      if (error != std::errc() || shape.back() < 0) return Expected("an extent");
      rest_.remove_prefix(end - rest_.begin());
      Take("L");  // Python 2's long integers.
    }
    return shape;
  }

  bool Take(std::string_view token) {
    SkipSpace();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void SkipSpace() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  Status Expected(std::string_view what) const {
    return Error(Reason::kBadFile, "expected {} in its header, found {}", what,
                 rest_.empty() ? "the end" : Quote(rest_.substr(0, 24)));
  }

  std::string_view rest_;
};

StatusOr<Dtype> DtypeFor(std::string_view descr) {
  const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
  const auto* found = std::ranges::find(kTypeCodes, code, &TypeCode::code);
  if (found != kTypeCodes.end()) return found->dtype;
  if (code.starts_with('O')) {
    return Error(Reason::kBadFile, "object arrays are pickles, which can run code and never load");
  }
  return Error(Reason::kBadFile,
               "its dtype {} is not a bool, or an integer, float or complex of up to 64 bits",
               Quote(descr));
}

StatusOr<StridedLayout> LayoutFor(const Description& array, std::uint64_t offset) {
  ASSIGN_OR_RETURN(const Dtype dtype, DtypeFor(*array.descr));
  const std::vector<std::int64_t>& shape = *array.shape;
  auto layout = LayoutBuilder::Make(dtype, shape, {}, offset);
  if (layout.ok() && *array.fortran_order) {
    // Row-major has shown that the product fits.
    std::vector<std::int64_t> strides(shape.size(), 1);
    for (std::size_t i = 1; i < shape.size(); ++i) {
      strides[i] = strides[i - 1] * std::max<std::int64_t>(shape[i - 1], 1);
    }
    layout = LayoutBuilder::Make(dtype, shape, std::move(strides), offset);
  }
  if (!layout.ok()) return MakeError(Reason::kBadFile, MessageOf(layout.status()));
  return layout;
}

Status ExpectAtLeast(const Source& source, std::uint64_t size) {
  if (source.size() >= size) return OkStatus();
  return Error(Reason::kBadFile, "it is truncated: it has {} bytes, and needs at least {}",
               source.size(), size);
}

}  // namespace

StatusOr<Header> ReadNpyHeader(const Source& source) {
  std::uint32_t length = 0;
  RETURN_IF_ERROR(ExpectAtLeast(source, kVersionEnd + sizeof length));
  ASSIGN_OR_RETURN(const std::string start, source.Read(0, kVersionEnd + sizeof length));
  if (!start.starts_with(kNpyMagic)) return Error(Reason::kBadFile, "it is not a .npy file");
  const auto major = static_cast<std::uint8_t>(start[kVersionEnd - 2]);
  const auto minor = static_cast<std::uint8_t>(start[kVersionEnd - 1]);
  if (major < 1 || major > 3 || minor != 0) {
    return Error(Reason::kBadFile, "it is a .npy file of the unknown version {}.{}", major, minor);
  }
  const std::size_t length_bytes = major == 1 ? 2 : 4;
  std::memcpy(&length, &start[kVersionEnd], length_bytes);
  if (length > kMaxLength) {
    return Error(Reason::kBadFile, "its header of {} bytes exceeds {}", length, kMaxLength);
  }

  Header header{.size_bytes = kVersionEnd + length_bytes + length};
  RETURN_IF_ERROR(ExpectAtLeast(source, header.size_bytes));
  ASSIGN_OR_RETURN(const std::string text, source.Read(header.size_bytes - length, length));
  ASSIGN_OR_RETURN(const Description array, DictReader(text).Read());
  ASSIGN_OR_RETURN(StridedLayout layout, LayoutFor(array, header.size_bytes));
  RETURN_IF_ERROR(ExpectAtLeast(source, layout.end_byte()));
  if (source.size() > layout.end_byte()) {
    return Error(Reason::kBadFile, "{} trailing bytes follow the array; were several saved to it?",
                 source.size() - layout.end_byte());
  }
  if (array.descr->starts_with('>')) {
    const bool is_complex = array.descr->starts_with(">c");
    header.swap_bytes = DtypeBits(layout.dtype()) / (is_complex ? 16 : 8);
  }
  header.tensors.push_back({"data", std::move(layout)});
  return header;
}

StatusOr<std::string> MakeNpyHeader(const StridedLayout& layout) {
  const auto* type = std::ranges::find(kTypeCodes, layout.dtype(), &TypeCode::dtype);
  if (type == kTypeCodes.end()) {
    return Error(Reason::kUnsupported, "a .npy file cannot hold {}; a .safetensors file can",
                 DtypeName(layout.dtype()));
  }
  std::string dict = Format("{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }",
                            DtypeBits(layout.dtype()) == 8 ? '|' : '<', type->code,
                            Join(layout.shape()), layout.shape().size() == 1 ? "," : "");
  // With its newline, the header ends at a multiple of 64. Version 1 has room for any rank.
  constexpr std::size_t kStart = kVersionEnd + 2;
  dict.resize(RoundUp(kStart + dict.size() + 1, 64) - kStart, ' ');
  dict.back() = '\n';
  return std::string(kNpyMagic) + '\1' + '\0' + static_cast<char>(dict.size() & 0xFF) +
         static_cast<char>(dict.size() >> 8) + dict;
}

}  // namespace gpumemd::format
