// The cores of the calls that move or fill bytes.

#pragma once

#include <optional>
#include <string_view>

#include "server/operations/buffers.h"
#include "server/transfer/download.h"
#include "server/transfer/upload.h"

namespace gpumemd::server {

// Where work is queued: an empty stream means the default ones.
struct Ordering {
  std::string_view stream;
  bool wait = false;
};

// A write that takes several calls; Write in memory.proto documents it.
struct WholeWrite {
  std::uint64_t id = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

absl::Status BeginWrite(Caller& caller, std::string_view handle, const WholeWrite& write);
absl::StatusOr<Upload> BeginUpload(Caller& caller, const Extent& extent, std::string_view stream,
                                   std::optional<WholeWrite> part_of = {});
absl::StatusOr<Download> BeginDownload(Caller& caller, const Extent& extent,
                                       std::string_view stream);
absl::Status Memset(Caller& caller, const Extent& extent, std::uint32_t value, std::uint32_t width,
                    Ordering ordering);
absl::Status Copy(Caller& caller, std::string_view to, std::uint64_t to_offset, const Extent& from,
                  Ordering ordering, std::optional<WholeWrite> part_of = {});

// The kind of transfer that a copy between these views is counted as.
Transfer KindOfCopy(const View& to, const View& from);
// Copies between views of one size. It checks no right, and is not counted as a transfer.
absl::Status CopyViews(Caller& caller, const View& to, const View& from, Ordering ordering);

}  // namespace gpumemd::server
