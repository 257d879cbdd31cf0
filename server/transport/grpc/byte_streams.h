// The calls that stream bytes.

#pragma once

#include <grpcpp/support/sync_stream.h>

#include "server/dispatch/call.h"

namespace gpumemd::server {

// Messages as they are on the wire, so that payloads are never copied into a protobuf.
using RawStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

absl::Status ServeUpload(Call& call, RawStream& stream);
absl::Status ServeDownload(Call& call, RawStream& stream);

}  // namespace gpumemd::server
