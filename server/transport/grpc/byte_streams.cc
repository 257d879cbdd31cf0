#include "server/transport/grpc/byte_streams.h"

#include <variant>

#include "common/wire/transport.h"
#include "server/transport/handlers/handlers.h"

namespace gpumemd::server {
namespace {

struct UploadMessage {
  wire::ReceivedChunk chunk;
  v1::UploadRequest fields;  // Without the data.
};

absl::StatusOr<UploadMessage> ParseUploadMessage(const grpc::ByteBuffer& buffer, bool first) {
  UploadMessage message;
  ASSIGN_OR_RETURN(message.chunk, wire::ParseChunk(buffer, v1::UploadRequest::kDataFieldNumber));
  if (!message.fields.ParseFromString(message.chunk.other_fields)) {
    return Error(Reason::kInvalidArgument, "a message is not an UploadRequest");
  }
  if (message.fields.has_header() != first) {
    return Error(Reason::kInvalidArgument, "an upload's first message, and no other, has a header");
  }
  return message;
}

absl::StatusOr<std::monostate> ReceiveUpload(Call& call, RawStream& stream) {
  grpc::ByteBuffer buffer;
  if (!call.Exchange([&] { return stream.Read(&buffer); })) {
    return Error(Reason::kIncompleteUpload, "the upload ended before its first message");
  }
  ASSIGN_OR_RETURN(UploadMessage message, ParseUploadMessage(buffer, /*first=*/true));
  ASSIGN_OR_RETURN(Upload upload, Handlers(call.caller()).BeginUpload(message.fields.header()));
  while (true) {
    RETURN_IF_ERROR(call.Superseded());
    RETURN_IF_ERROR(upload.Write(message.chunk.payload, call.caller().interrupt()));
    message = {};
    if (!call.Exchange([&] { return stream.Read(&buffer); })) break;
    ASSIGN_OR_RETURN(message, ParseUploadMessage(buffer, /*first=*/false));
  }
  RETURN_IF_ERROR(upload.Finish());
  return std::monostate();
}

}  // namespace

absl::Status ServeUpload(Call& call, RawStream& stream) {
  RETURN_IF_ERROR(call.Once<std::monostate>([&] { return ReceiveUpload(call, stream); }));
  const grpc::Slice empty;
  stream.WriteLast(grpc::ByteBuffer(&empty, 1), {});
  return absl::OkStatus();
}

absl::Status ServeDownload(Call& call, RawStream& stream) {
  grpc::ByteBuffer buffer;
  v1::DownloadRequest request;
  if (!call.Exchange([&] { return stream.Read(&buffer); }) || !wire::Parse(buffer, request)) {
    return Error(Reason::kInvalidArgument, "the message is not a DownloadRequest");
  }
  ASSIGN_OR_RETURN(Download download, Handlers(call.caller()).BeginDownload(request));
  call.LeaveSequence();
  while (!download.done()) {
    ASSIGN_OR_RETURN(Download::Piece piece, download.Next(call.caller().interrupt()));
    const grpc::ByteBuffer message = wire::FrameChunk({}, v1::DownloadResponse::kDataFieldNumber,
                                                      piece.bytes, std::move(piece.owner));
    if (!call.Exchange([&] { return stream.Write(message); })) return call.StreamError();
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::server
