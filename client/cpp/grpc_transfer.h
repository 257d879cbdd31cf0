// Large transfers over gRPC, striped over several connections. The range lies within the buffer.

#pragma once

#include "client/cpp/connection.h"
#include "client/cpp/source.h"
#include "common/chunk.h"

namespace gpumemd::internal {

absl::Status UploadOverGrpc(Connection& connection, const std::string& handle, Bytes data,
                            const TransferOptions& options);
absl::Status DownloadOverGrpc(Connection& connection, const std::string& handle, MutableBytes out,
                              const TransferOptions& options);
absl::Status FillOverGrpc(Connection& connection, const Buffer& buffer, const Source& source);

}  // namespace gpumemd::internal
