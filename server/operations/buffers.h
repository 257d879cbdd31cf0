// The cores of the calls that make and describe handles.

#pragma once

#include <optional>
#include <string_view>

#include "server/engine/caller.h"

namespace gpumemd::server {

// A range of a handle. Without a size it runs to the end.
struct Extent {
  std::string_view handle;
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size;
};

absl::StatusOr<BufferInfo> Allocate(Caller& caller, std::uint64_t size, std::string_view device,
                                    StorageOptions options = {});
absl::StatusOr<BufferInfo> Retain(Caller& caller, const Extent& extent, bool read_only);
absl::StatusOr<BufferInfo> Describe(Caller& caller, std::string_view handle);

// Gives the lease a handle to `view`.
absl::StatusOr<BufferInfo> AddHandle(Caller& caller, View view);

}  // namespace gpumemd::server
