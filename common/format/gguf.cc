#include "common/format/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <limits>
#include <optional>
#include <tuple>
#include <unordered_set>

#include "common/base/bytes.h"
#include "common/base/status.h"

namespace gpumemd::format {
namespace {

// Longer strings, and arrays, stay in the header alone.
constexpr std::uint64_t kLongestGgufText = 64 * kKiB;
constexpr int kDeepestGgufArray = 8;

struct GgmlType {
  std::uint32_t id;
  std::string_view name;
  std::uint64_t block_elements;
  std::uint64_t block_bytes;
  Dtype dtype = Dtype::kU8;
};

constexpr auto kGgmlTypes = std::to_array<GgmlType>({
    {0, "F32", 1, 4, Dtype::kF32},
    {1, "F16", 1, 2, Dtype::kF16},
    {2, "Q4_0", 32, 18},
    {3, "Q4_1", 32, 20},
    {6, "Q5_0", 32, 22},
    {7, "Q5_1", 32, 24},
    {8, "Q8_0", 32, 34},
    {9, "Q8_1", 32, 40},
    {10, "Q2_K", 256, 84},
    {11, "Q3_K", 256, 110},
    {12, "Q4_K", 256, 144},
    {13, "Q5_K", 256, 176},
    {14, "Q6_K", 256, 210},
    {15, "Q8_K", 256, 292},
    {16, "IQ2_XXS", 256, 66},
    {17, "IQ2_XS", 256, 74},
    {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},
    {20, "IQ4_NL", 32, 18},
    {21, "IQ3_S", 256, 110},
    {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136},
    {24, "I8", 1, 1, Dtype::kI8},
    {25, "I16", 1, 2, Dtype::kI16},
    {26, "I32", 1, 4, Dtype::kI32},
    {27, "I64", 1, 8, Dtype::kI64},
    {28, "F64", 1, 8, Dtype::kF64},
    {29, "IQ1_M", 256, 56},
    {30, "BF16", 1, 2, Dtype::kBF16},
    {34, "TQ1_0", 256, 54},
    {35, "TQ2_0", 256, 66},
    {39, "MXFP4", 32, 17},
    {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
});

// Reads a header from front to back, in few system calls.
class GgufCursor {
 public:
  explicit GgufCursor(const Source& source) : source_(source) {}

  std::uint64_t position() const { return position_; }

  // Valid until the next call.
  StatusOr<std::string_view> Take(std::uint64_t size) {
    if (size > kMaxHeaderBytes - position_) {
      return Error(Reason::kBadFile, "its header has more than {} bytes", kMaxHeaderBytes);
    }
    if (size > source_.size() - position_) {
      return Error(Reason::kBadFile, "it is truncated: it ends within its header, at byte {}",
                   source_.size());
    }
    if (position_ + size > window_begin_ + window_.size()) {
      const std::uint64_t ahead = std::min(256 * kKiB, source_.size() - position_);
      ASSIGN_OR_RETURN(window_, source_.Read(position_, std::max(size, ahead)));
      window_begin_ = position_;
    }
    const std::uint64_t begin = std::exchange(position_, position_ + size);
    return std::string_view(window_).substr(begin - window_begin_, size);
  }

  template <typename T>
  StatusOr<T> Number() {
    ASSIGN_OR_RETURN(const std::string_view bytes, Take(sizeof(T)));
    T number;
    std::memcpy(&number, bytes.data(), bytes.size());
    return number;
  }

  StatusOr<std::string_view> String() {
    ASSIGN_OR_RETURN(const auto size, Number<std::uint64_t>());
    return Take(size);
  }

  // Of a key or a tensor. It must not be among those `seen`, and is added to them.
  StatusOr<std::string> Name(std::unordered_set<std::string>& seen) {
    ASSIGN_OR_RETURN(const std::string_view name, String());
    if (!IsUtf8(name)) return Error(Reason::kBadFile, "the name {} is not UTF-8", Quote(name));
    if (seen.emplace(name).second) return std::string(name);
    return Error(Reason::kBadFile, "{} is given twice", Quote(name));
  }

 private:
  const Source& source_;
  std::uint64_t position_ = 0;
  std::string window_;
  std::uint64_t window_begin_ = 0;
};

// Nothing for a value that is not kept as metadata.
using GgufText = StatusOr<std::optional<std::string>>;

template <typename T>
GgufText ReadGgufNumber(GgufCursor& cursor) {
  ASSIGN_OR_RETURN(const T number, cursor.Number<T>());
  std::array<char, 32> text{};
  return std::optional(
      std::string(text.begin(), std::to_chars(text.begin(), text.end(), number).ptr));
}

GgufText ReadGgufValue(GgufCursor& cursor, std::uint32_t type, int depth = 0) {
  switch (type) {
    case 0:
      return ReadGgufNumber<std::uint8_t>(cursor);
    case 1:
      return ReadGgufNumber<std::int8_t>(cursor);
    case 2:
      return ReadGgufNumber<std::uint16_t>(cursor);
    case 3:
      return ReadGgufNumber<std::int16_t>(cursor);
    case 4:
      return ReadGgufNumber<std::uint32_t>(cursor);
    case 5:
      return ReadGgufNumber<std::int32_t>(cursor);
    case 6:
      return ReadGgufNumber<float>(cursor);
    case 10:
      return ReadGgufNumber<std::uint64_t>(cursor);
    case 11:
      return ReadGgufNumber<std::int64_t>(cursor);
    case 12:
      return ReadGgufNumber<double>(cursor);
    case 7: {
      ASSIGN_OR_RETURN(const auto flag, cursor.Number<std::uint8_t>());
      return std::optional<std::string>(flag == 0 ? "false" : "true");
    }
    case 8: {
      ASSIGN_OR_RETURN(const std::string_view text, cursor.String());
      const bool kept = depth == 0 && text.size() <= kLongestGgufText && IsUtf8(text);
      return kept ? std::optional<std::string>(text) : std::nullopt;
    }
    case 9: {
      if (depth == kDeepestGgufArray) return Error(Reason::kBadFile, "its arrays nest too deeply");
      ASSIGN_OR_RETURN(const auto element, cursor.Number<std::uint32_t>());
      ASSIGN_OR_RETURN(const auto count, cursor.Number<std::uint64_t>());
      if (count > kMaxHeaderBytes) return Error(Reason::kBadFile, "it has {} elements", count);
      for (std::uint64_t i = 0; i < count; ++i) {
        RETURN_IF_ERROR(ReadGgufValue(cursor, element, depth + 1));
      }
      return std::optional<std::string>();
    }
    default:
      return Error(Reason::kBadFile, "{} is not a type of GGUF's metadata", type);
  }
}

Status ReadGgufMetadata(GgufCursor& cursor, std::uint64_t count, Metadata& metadata) {
  std::unordered_set<std::string> keys;
  while (keys.size() < count) {
    ASSIGN_OR_RETURN(const std::string key, cursor.Name(keys));
    ASSIGN_OR_RETURN(const auto type, cursor.Number<std::uint32_t>());
    const GgufText value = ReadGgufValue(cursor, type);
    if (!value.ok()) return Annotate(value.status(), Quote(key));
    if (const std::optional<std::string>& text = *value) metadata[key] = *text;
  }
  return OkStatus();
}

StatusOr<std::int64_t> ReadGgufSize(GgufCursor& cursor) {
  ASSIGN_OR_RETURN(const auto size, cursor.Number<std::uint64_t>());
  if (size >= 1ULL << 56) return Error(Reason::kBadFile, "{} is too large", size);
  return static_cast<std::int64_t>(size);
}

// Its offset counts from the end of the header.
StatusOr<StridedLayout> ReadGgufLayout(GgufCursor& cursor, const std::string& name,
                                       Metadata& metadata) {
  ASSIGN_OR_RETURN(const auto rank, cursor.Number<std::uint32_t>());
  if (rank > StridedLayout::kMaxRank) return Error(Reason::kBadFile, "it has {} axes", rank);
  std::vector<std::int64_t> shape(rank);
  for (std::int64_t& extent : shape) {
    ASSIGN_OR_RETURN(extent, ReadGgufSize(cursor));
  }
  std::ranges::reverse(shape);
  ASSIGN_OR_RETURN(const auto id, cursor.Number<std::uint32_t>());
  ASSIGN_OR_RETURN(const std::int64_t offset, ReadGgufSize(cursor));
  const auto* const type = std::ranges::find(kGgmlTypes, id, &GgmlType::id);
  if (type == kGgmlTypes.end()) {
    return Error(Reason::kBadFile, "its ggml type {} is unknown to this release", id);
  }
  if (type->block_elements > 1) {
    if (shape.empty() || shape.back() % type->block_elements != 0) {
      return Error(Reason::kBadFile, "the rows of [{}] are not whole {} blocks of {} elements",
                   Join(shape), type->name, type->block_elements);
    }
    shape.back() =
        static_cast<std::int64_t>(shape.back() / type->block_elements * type->block_bytes);
    metadata["gguf.type." + name] = type->name;
  }
  auto layout = LayoutBuilder::Make(type->dtype, std::move(shape), {}, offset);
  return layout.ok() ? layout : MakeError(Reason::kBadFile, MessageOf(layout.status()));
}

Status ExpectGgufVersion(GgufCursor& cursor) {
  ASSIGN_OR_RETURN(const std::string_view magic, cursor.Take(kGgufMagic.size()));
  if (magic != kGgufMagic) return Error(Reason::kBadFile, "it is not a GGUF file");
  ASSIGN_OR_RETURN(const auto version, cursor.Number<std::uint32_t>());
  if (version == 2 || version == 3) return OkStatus();
  if (version != 0 && version % 65536 == 0) {
    return Error(Reason::kBadFile, "it is a big-endian GGUF file; use gguf-convert-endian");
  }
  return Error(Reason::kBadFile, "it is GGUF of version {}, and only 2 and 3 load", version);
}

// Zero if it is there but no number.
std::uint64_t GgufNumber(const Header& header, const std::string& key, std::uint64_t otherwise) {
  const auto found = header.metadata.find(key);
  return found == header.metadata.end() ? otherwise : ParseNumber(found->second).value_or(0);
}

// Sorts the tensors, and makes their offsets count from the start of the file.
Status PlaceGgufTensors(Header& header) {
  std::ranges::sort(header.tensors, {}, [](const StoredTensor& tensor) {
    return std::tuple(tensor.layout.begin_byte(), tensor.layout.end_byte());
  });
  std::uint64_t end = 0;
  for (auto& [name, layout] : header.tensors) {
    if (layout.begin_byte() < end) {
      return Error(Reason::kBadFile, "tensor {} overlaps another", Quote(name));
    }
    end = layout.end_byte();
    auto placed = LayoutBuilder::Make(layout.dtype(), layout.shape(), {},
                                      header.size_bytes + layout.offset_bytes());
    if (!placed.ok()) return Error(Reason::kBadFile, "tensor {} is too large", Quote(name));
    layout = *std::move(placed);
  }
  return OkStatus();
}

std::string GgufSplitEnding(std::uint64_t index, std::uint64_t count) {
  const auto padded = [](std::uint64_t number) { return ToText(100'000 + number).substr(1); };
  return Format("-{}-of-{}{}", padded(index + 1), padded(count), kGgufEnding);
}

}  // namespace

StatusOr<Header> ReadGgufHeader(const Source& source) {
  GgufCursor cursor(source);
  RETURN_IF_ERROR(ExpectGgufVersion(cursor));
  ASSIGN_OR_RETURN(const auto tensors, cursor.Number<std::uint64_t>());
  ASSIGN_OR_RETURN(const auto entries, cursor.Number<std::uint64_t>());
  if (tensors > kMaxTensors || entries > kMaxMetadataEntries) {
    return Error(Reason::kBadFile, "it has more than {} tensors or {} metadata entries",
                 kMaxTensors, kMaxMetadataEntries);
  }
  Header header;
  RETURN_IF_ERROR(ReadGgufMetadata(cursor, entries, header.metadata));
  const std::uint64_t alignment = GgufAlignment(header);
  if (!std::has_single_bit(alignment) || alignment > kMiB) {
    return Error(Reason::kBadFile, "its general.alignment is not a power of two up to {}", kMiB);
  }
  std::unordered_set<std::string> names;
  while (names.size() < tensors) {
    ASSIGN_OR_RETURN(std::string name, cursor.Name(names));
    auto layout = ReadGgufLayout(cursor, name, header.metadata);
    if (!layout.ok()) return Annotate(layout.status(), "tensor " + Quote(name));
    header.tensors.push_back({std::move(name), *std::move(layout)});
  }
  header.size_bytes = RoundUp(cursor.position(), alignment);
  RETURN_IF_ERROR(PlaceGgufTensors(header));
  return header;
}

std::uint64_t GgufAlignment(const Header& header) {
  return GgufNumber(header, "general.alignment", 32);
}

StatusOr<std::vector<std::string>> GgufSplitNames(std::string_view name, const Header& header) {
  const std::uint64_t count = GgufNumber(header, "split.count", 1);
  if (count <= 1) return std::vector{std::string(name)};
  const std::uint64_t index = GgufNumber(header, "split.no", 0);
  if (count > kMaxShards || index >= count) {
    return Error(Reason::kBadFile, "its split.no is {} and its split.count {}, of at most {}",
                 index, count, kMaxShards);
  }
  const std::string ending = GgufSplitEnding(index, count);
  if (!name.ends_with(ending)) {
    return Error(Reason::kBadFile, "it is a split, so its name must end in {} to find the others",
                 Quote(ending));
  }
  name.remove_suffix(ending.size());
  std::vector<std::string> names(count, std::string(name));
  for (std::uint64_t i = 0; i < count; ++i) names[i] += GgufSplitEnding(i, count);
  return names;
}

Status ExpectGgufSplit(const Header& header, std::uint64_t index, std::uint64_t splits,
                       std::uint64_t tensors) {
  if (splits == 1) return OkStatus();
  const std::uint64_t own_index = GgufNumber(header, "split.no", 0);
  const std::uint64_t own_splits = GgufNumber(header, "split.count", 1);
  const std::uint64_t own_tensors = GgufNumber(header, "split.tensors.count", tensors);
  if (own_index == index && own_splits == splits && own_tensors == tensors) return OkStatus();
  return Error(Reason::kBadFile,
               "it is split {} of {} of a model with {} tensors, and lies as {} of {} with {}",
               own_index + 1, own_splits, own_tensors, index + 1, splits, tensors);
}

}  // namespace gpumemd::format
