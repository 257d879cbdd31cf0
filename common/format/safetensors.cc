#include "common/format/safetensors.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <optional>
#include <tuple>
#include <unordered_set>

#include "common/base/bytes.h"
#include "common/base/status.h"
#include "common/format/json_reader.h"

namespace gpumemd::format {
namespace {

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::string_view kMetadataKey = "__metadata__";

using Numbers = std::vector<std::int64_t>;

bool IsInFormat(Dtype dtype) { return dtype != Dtype::kC128; }

StatusOr<Dtype> ReadDtype(JsonReader& json) {
  ASSIGN_OR_RETURN(const std::string name, json.ReadString());
  for (std::uint8_t value = 1; DtypeBits(Dtype{value}) != 0; ++value) {
    if (DtypeName(Dtype{value}) == name && IsInFormat(Dtype{value})) return Dtype{value};
  }
  return Error(Reason::kBadFile, "{} is not a dtype of safetensors", Quote(name));
}

StatusOr<Numbers> ReadNumbers(JsonReader& json, std::size_t most) {
  Numbers numbers;
  RETURN_IF_ERROR(json.ReadArray([&]() -> Status {
    if (numbers.size() == most) return Error(Reason::kBadFile, "more than {} numbers", most);
    ASSIGN_OR_RETURN(const std::uint64_t number, json.ReadUnsigned());
    if (number > std::numeric_limits<std::int64_t>::max()) {
      return Error(Reason::kBadFile, "{} is too large", number);
    }
    numbers.push_back(static_cast<std::int64_t>(number));
    return OkStatus();
  }));
  return numbers;
}

template <typename T>
Status SetOnce(std::optional<T>& field, std::string_view key, StatusOr<T> value) {
  if (field) return Error(Reason::kBadFile, "{} is given twice", key);
  if (!value.ok()) return Annotate(value.status(), key);
  field = *std::move(value);
  return OkStatus();
}

StatusOr<StridedLayout> ReadLayout(JsonReader& json, std::uint64_t data_offset) {
  std::optional<Dtype> dtype;
  std::optional<Numbers> shape;
  std::optional<Numbers> offsets;
  RETURN_IF_ERROR(json.ReadObject([&](const std::string& key) {
    if (key == "dtype") return SetOnce(dtype, key, ReadDtype(json));
    if (key == "shape") return SetOnce(shape, key, ReadNumbers(json, StridedLayout::kMaxRank));
    if (key == "data_offsets") return SetOnce(offsets, key, ReadNumbers(json, 2));
    return json.SkipValue();
  }));
  if (!dtype) return Error(Reason::kBadFile, "it has no dtype");
  if (!shape) return Error(Reason::kBadFile, "it has no shape");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    return Error(Reason::kBadFile, "it needs data_offsets of a beginning and an end, in order");
  }
  auto layout = LayoutBuilder::Make(*dtype, *std::move(shape), {}, data_offset + offsets->front());
  if (!layout.ok()) return MakeError(Reason::kBadFile, MessageOf(layout.status()));
  const std::uint64_t size = offsets->back() - offsets->front();
  if (size != layout->size_bytes()) {
    return Error(Reason::kBadFile, "{} [{}] takes {} bytes, but its data_offsets span {}",
                 DtypeName(*dtype), Join(layout->shape()), layout->size_bytes(), size);
  }
  return layout;
}

Status ReadMetadata(JsonReader& json, Metadata& metadata) {
  if (json.SkipNull()) return OkStatus();
  return json.ReadObject([&](std::string key) -> Status {
    if (metadata.contains(key)) return Error(Reason::kBadFile, "{} is given twice", Quote(key));
    if (metadata.size() == kMaxMetadataEntries) {
      return Error(Reason::kBadFile, "it has more than {} entries", kMaxMetadataEntries);
    }
    ASSIGN_OR_RETURN(metadata[std::move(key)], json.ReadString());
    return OkStatus();
  });
}

Status ReadEntries(std::string_view text, Header& header) {
  JsonReader json(text);
  std::unordered_set<std::string> keys;
  RETURN_IF_ERROR(json.ReadObject([&](std::string key) -> Status {
    if (!keys.insert(key).second) return Error(Reason::kBadFile, "{} is given twice", Quote(key));
    if (key == kMetadataKey) return Annotate(ReadMetadata(json, header.metadata), key);
    if (header.tensors.size() == kMaxTensors) {
      return Error(Reason::kBadFile, "it has more than {} tensors", kMaxTensors);
    }
    auto layout = ReadLayout(json, header.size_bytes);
    if (!layout.ok()) return Annotate(layout.status(), "tensor " + Quote(key));
    header.tensors.push_back({std::move(key), *std::move(layout)});
    return OkStatus();
  }));
  return json.ExpectEnd();
}

Status ExpectFilled(const Header& header, std::uint64_t file_bytes) {
  std::uint64_t end = header.size_bytes;
  std::string_view previous;
  for (const auto& [name, layout] : header.tensors) {
    if (layout.begin_byte() < end) {
      return Error(Reason::kBadFile, "tensors {} and {} overlap", Quote(previous), Quote(name));
    }
    if (layout.begin_byte() > end) {
      return Error(Reason::kBadFile, "there is a hole of {} bytes before tensor {}",
                   layout.begin_byte() - end, Quote(name));
    }
    end = layout.end_byte();
    previous = name;
  }
  if (end > file_bytes) {
    return Error(Reason::kBadFile, "it is truncated: it has {} bytes of the {} that it describes",
                 file_bytes, end);
  }
  if (end < file_bytes) {
    return Error(Reason::kBadFile, "{} trailing bytes belong to no tensor", file_bytes - end);
  }
  return OkStatus();
}

}  // namespace

StatusOr<Header> ReadSafetensorsHeader(const Source& source) {
  if (source.size() < kLengthBytes) {
    return Error(Reason::kBadFile, "it is truncated: it has only {} bytes", source.size());
  }
  ASSIGN_OR_RETURN(const std::string start, source.Read(0, kLengthBytes));
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length == 0 || length > kMaxHeaderBytes) {
    return Error(Reason::kBadFile,
                 "it is not a safetensors file: its header would have {} bytes, not 1 to {}",
                 length, kMaxHeaderBytes);
  }
  Header header{.size_bytes = kLengthBytes + length};
  if (header.size_bytes > source.size()) {
    return Error(Reason::kBadFile,
                 "it is truncated: it has {} bytes, and its header alone takes {}", source.size(),
                 header.size_bytes);
  }
  ASSIGN_OR_RETURN(const std::string text, source.Read(kLengthBytes, length));
  RETURN_IF_ERROR(ReadEntries(text, header));
  std::ranges::sort(header.tensors, {}, [](const StoredTensor& tensor) {
    return std::tuple(tensor.layout.begin_byte(), tensor.layout.end_byte(),
                      std::string_view(tensor.name));
  });
  RETURN_IF_ERROR(ExpectFilled(header, source.size()));
  return header;
}

StatusOr<std::string> MakeSafetensorsHeader(std::span<const StoredTensor> tensors,
                                            const Metadata& metadata) {
  std::vector<std::string> entries;
  if (!metadata.empty()) {
    std::vector<std::string> pairs;
    for (const auto& [key, value] : metadata) {
      pairs.push_back(JsonString(key) + ':' + JsonString(value));
    }
    entries.push_back(Format(R"("{}":{{}})", kMetadataKey, Join(pairs, ",")));
  }
  std::uint64_t offset = 0;
  for (const auto& [name, layout] : tensors) {
    if (name == kMetadataKey || !IsInFormat(layout.dtype())) {
      return Error(Reason::kUnsupported, "safetensors cannot hold a tensor of {} named {}",
                   DtypeName(layout.dtype()), Quote(name));
    }
    entries.push_back(Format(R"({}:{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]})",
                             JsonString(name), DtypeName(layout.dtype()), Join(layout.shape(), ","),
                             offset, offset + layout.size_bytes()));
    offset += layout.size_bytes();
  }
  std::string file = std::string(kLengthBytes, ' ') + '{' + Join(entries, ",") + '}';
  file.resize(RoundUp(file.size(), kLengthBytes), ' ');
  const std::uint64_t length = file.size() - kLengthBytes;
  if (length > kMaxHeaderBytes) {
    return Error(Reason::kUnsupported, "the header takes {} bytes, and safetensors allows {}",
                 length, kMaxHeaderBytes);
  }
  std::memcpy(file.data(), &length, kLengthBytes);
  return file;
}

}  // namespace gpumemd::format
