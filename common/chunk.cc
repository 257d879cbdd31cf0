#include "common/chunk.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "common/status.h"

namespace gpumemd {
namespace {

enum WireType : std::uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

void AppendVarint(std::string& out, std::uint64_t value) {
  for (; value >= 0x80; value >>= 7) out.push_back(static_cast<char>(value | 0x80));
  out.push_back(static_cast<char>(value));
}

// Reads across the borders between pieces.
class Cursor {
 public:
  explicit Cursor(std::span<const Bytes> pieces) : later_(pieces) {}

  bool AtEnd() {
    for (; current_.empty() && !later_.empty(); later_ = later_.subspan(1)) current_ = later_[0];
    return current_.empty();
  }

  // Passes the next `size` bytes to `sink`, piece by piece; false if there are fewer.
  bool Read(std::uint64_t size, const auto& sink) {
    while (size > 0 && !AtEnd()) {
      const std::size_t step = std::min<std::uint64_t>(size, current_.size());
      sink(current_.first(step));
      current_ = current_.subspan(step);
      size -= step;
    }
    return size == 0;
  }

  std::optional<std::uint64_t> ReadVarint() {
    std::uint64_t value = 0;
    std::uint64_t byte = 0;
    const auto keep = [&byte](Bytes one) { byte = std::to_integer<std::uint64_t>(one[0]); };
    for (int shift = 0; shift < 64 && Read(1, keep); shift += 7) {
      value |= (byte & 0x7F) << shift;
      if (byte < 0x80) return value;
    }
    return std::nullopt;
  }

 private:
  Bytes current_;
  std::span<const Bytes> later_;
};

bool ReadPayload(Cursor& cursor, Chunk& chunk) {
  const auto size = cursor.ReadVarint();
  if (!size) return false;
  chunk.payload.clear();  // As in protobuf, the last occurrence of a field wins.
  chunk.payload_size = *size;
  return cursor.Read(*size, [&chunk](Bytes piece) { chunk.payload.push_back(piece); });
}

bool CopyField(Cursor& cursor, std::uint64_t tag, std::string& out) {
  const auto append = [&out](Bytes piece) {
    out.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  };
  AppendVarint(out, tag);
  const std::uint64_t type = tag & 7;
  if (type == kFixed32 || type == kFixed64) return cursor.Read(type == kFixed32 ? 4 : 8, append);
  const auto value = type == kVarint || type == kDelimited ? cursor.ReadVarint() : std::nullopt;
  if (!value) return false;
  AppendVarint(out, *value);
  return type == kVarint || cursor.Read(*value, append);
}

std::uint64_t PayloadTag(int field) {
  return (static_cast<std::uint64_t>(field) << 3) | kDelimited;
}

}  // namespace

std::string PayloadPrefix(int field, std::size_t size) {
  std::string prefix;
  AppendVarint(prefix, PayloadTag(field));
  AppendVarint(prefix, size);
  return prefix;
}

absl::StatusOr<Chunk> SplitChunk(std::span<const Bytes> pieces, int field) {
  Chunk chunk;
  for (Cursor cursor(pieces); !cursor.AtEnd();) {
    const auto tag = cursor.ReadVarint();
    if (!tag || !(*tag == PayloadTag(field) ? ReadPayload(cursor, chunk)
                                            : CopyField(cursor, *tag, chunk.other_fields))) {
      return Error(Reason::kInvalidArgument, "a message is not valid protobuf");
    }
  }
  return chunk;
}

}  // namespace gpumemd
