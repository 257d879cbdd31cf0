// Uploads and downloads, by the fastest way that is open. The range lies within the buffer.

#pragma once

#include "client/cpp/session/connection.h"

namespace gpumemd::internal {

absl::Status UploadTo(const Buffer& buffer, Bytes data, const TransferOptions& options);
absl::Status DownloadFrom(const Buffer& buffer, MutableBytes out, const TransferOptions& options);
// Fills all of `buffer`. Does not report its completion.
absl::Status Fill(const Buffer& buffer, const core::Reader& read, const Progress& progress,
                  const std::stop_token& stop);

}  // namespace gpumemd::internal
