#include "common/wire/transport.h"

#include <grpc/grpc.h>

#include <array>
#include <mutex>

#include "absl/synchronization/mutex.h"
#include "common/status.h"

namespace gpumemd::wire {

void PrepareProcess() {
  static std::once_flag once;
  std::call_once(once, absl::SetMutexDeadlockDetectionMode, absl::OnDeadlockCycle::kIgnore);
}

std::vector<std::pair<std::string, int>> TransportArguments() {
  // Probing for the window stays on: without it, gRPC 1.51 keeps a connection's window at 64 KiB
  // whatever the streams' is, and each message waits for a round trip. Larger frames or windows
  // than these gain nothing.
  return {
      {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 4 << 20},
      {GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 << 20},
      // No client is ever dropped for its pings.
      {GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0},
      {GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0},
      // Neither end uses these, and each costs time on every call.
      {GRPC_ARG_ENABLE_CHANNELZ, 0},
      {GRPC_ARG_ENABLE_PER_MESSAGE_COMPRESSION, 0},
  };
}

grpc::ByteBuffer FrameChunk(const std::string& other_fields, int field, Bytes payload,
                            std::shared_ptr<const void> owner) {
  using Owner = std::shared_ptr<const void>;
  std::array<grpc::Slice, 2> slices;
  slices[0] = grpc::Slice(other_fields + PayloadPrefix(field, payload.size()));
  if (owner) {
    slices[1] = grpc::Slice(
        const_cast<std::byte*>(payload.data()), payload.size(),
        [](void* held) { delete static_cast<Owner*>(held); }, new Owner(std::move(owner)));
  } else {
    slices[1] = grpc::Slice(payload.data(), payload.size());
  }
  return {slices.data(), slices.size()};
}

bool Parse(const grpc::ByteBuffer& buffer, google::protobuf::MessageLite& message) {
  grpc::Slice bytes;
  return buffer.DumpToSingleSlice(&bytes).ok() &&
         message.ParseFromArray(bytes.begin(), static_cast<int>(bytes.size()));
}

absl::StatusOr<ReceivedChunk> ParseChunk(const grpc::ByteBuffer& message, int field) {
  ReceivedChunk received;
  if (!message.Dump(&received.slices).ok()) {
    return Error(Reason::kInvalidArgument, "a message cannot be read");
  }
  std::vector<Bytes> pieces;
  pieces.reserve(received.slices.size());
  for (const grpc::Slice& slice : received.slices) {
    pieces.push_back(std::as_bytes(std::span(slice.begin(), slice.size())));
  }
  ASSIGN_OR_RETURN(static_cast<Chunk&>(received), SplitChunk(pieces, field));
  return received;
}

}  // namespace gpumemd::wire
