// Transfers through memory that the client shares with the daemon. The range lies within the
// buffer. Each returns nothing if it cannot be done this way, and has then changed nothing.

#pragma once

#include <optional>
#include <string>

#include "client/cpp/connection.h"
#include "client/cpp/source.h"
#include "common/chunk.h"

namespace gpumemd::internal {

// Why large transfers cannot take this way now, if so. Finding out takes one slot of staging.
std::optional<std::string> ObstacleToLocalTransfers(Connection& connection);
inline bool CanTransferLocally(Connection& connection) {
  return !ObstacleToLocalTransfers(connection);
}

std::optional<absl::Status> UploadLocally(Connection& connection, const Buffer& buffer, Bytes data,
                                          const TransferOptions& options);
std::optional<absl::Status> DownloadLocally(Connection& connection, const Buffer& buffer,
                                            MutableBytes out, const TransferOptions& options);
// Only if CanTransferLocally. The source reads straight into staging.
absl::Status FillLocally(Connection& connection, const Buffer& buffer, const Source& source);

}  // namespace gpumemd::internal
