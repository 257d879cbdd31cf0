// Framing of protobuf messages that carry one large `bytes` field, without copying that field.
// What is written and read here is ordinary protobuf.

#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"

namespace gpumemd {

// A received message, taken apart.
struct Chunk {
  // The payload field's bytes, in the pieces in which they arrived.
  std::vector<Bytes> payload;
  std::size_t payload_size = 0;
  // All other fields, still encoded.
  std::string other_fields;
};

// What must come before `size` bytes to make them field number `field`.
std::string PayloadPrefix(int field, std::size_t size);

// Splits the message made of `pieces`. The result points into them.
absl::StatusOr<Chunk> SplitChunk(std::span<const Bytes> pieces, int field);

}  // namespace gpumemd
