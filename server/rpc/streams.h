// The calls that stream bytes or manifests.

#pragma once

#include <grpcpp/support/sync_stream.h>

#include <optional>

#include "gpumemd/v1/bundle.pb.h"
#include "server/rpc/call.h"

namespace gpumemd::server {

// Messages as they are on the wire, so that payloads are never copied into a protobuf.
using RawStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

absl::Status ServeUpload(Call& call, RawStream& stream);
absl::Status ServeDownload(Call& call, RawStream& stream);

std::optional<std::uint64_t> ExpectedVersion(const auto& request) {
  if (!request.has_expected_version()) return std::nullopt;
  return request.expected_version();
}

absl::Status ServePublish(Call& call, grpc::ServerReader<v1::PublishRequest>& reader,
                          v1::PublishResponse& response);
absl::Status ServeOpen(Call& call, const v1::OpenRequest& request,
                       grpc::ServerWriter<v1::OpenResponse>& writer);
absl::Status ServeLoad(Call& call, const Principal& who, const v1::LoadRequest& request,
                       grpc::ServerWriter<v1::LoadResponse>& writer);

}  // namespace gpumemd::server
