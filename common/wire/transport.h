// What both ends of a gRPC connection agree on, and payloads that pass through it uncopied.

#pragma once

#include <google/protobuf/message_lite.h>
#include <grpcpp/support/byte_buffer.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/metadata.h"
#include "common/chunk.h"

namespace gpumemd::wire {

// Readies the process for gRPC, before its first channel or server. Distributions build Abseil with
// a debugging aid that takes one global lock for each of gRPC's; this turns it off, once.
void PrepareProcess();

// The channel arguments of both ends.
std::vector<std::pair<std::string, int>> TransportArguments();

// A message of `other_fields`, already encoded, and `payload` as field number `field`. gRPC reads
// the payload in place, possibly after the write has returned; it holds `owner` until it is done.
// Without an owner the payload is copied.
grpc::ByteBuffer FrameChunk(const std::string& other_fields, int field, Bytes payload,
                            std::shared_ptr<const void> owner);

// For a message without a large payload. False if it is malformed.
bool Parse(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message);

// A Chunk, with the slices that it points into.
struct ReceivedChunk : Chunk {
  std::vector<grpc::Slice> slices;
};

absl::StatusOr<ReceivedChunk> ParseChunk(const grpc::ByteBuffer& message, int field);

}  // namespace gpumemd::wire
