// Large transfers over gRPC, striped over several connections: the way of those that
// core::TransferLocally declines.

#pragma once

#include "client/core/transfer.h"
#include "client/cpp/session/connection.h"

namespace gpumemd::internal {

absl::Status UploadOverGrpc(Connection& connection, const core::Transfer& transfer, Bytes data);
absl::Status DownloadOverGrpc(Connection& connection, const core::Transfer& transfer,
                              MutableBytes out);
absl::Status FillOverGrpc(Connection& connection, const core::Transfer& transfer,
                          const core::Reader& read);

}  // namespace gpumemd::internal
