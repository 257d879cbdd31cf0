// Reading and writing all of a range, where the system calls may do a part.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/base/unique_fd.h"

namespace gpumemd::server {

// `what` names the file in an error. One that ends too soon, or has a bad sector, is kBadFile.
absl::Status ReadAt(const UniqueFd& file, std::uint64_t offset, MutableBytes bytes,
                    std::string_view what);
absl::Status WriteAt(const UniqueFd& file, std::uint64_t offset, Bytes bytes,
                     std::string_view what);
absl::StatusOr<std::string> ReadWhole(const UniqueFd& file, std::string_view what);

inline Bytes AsBytes(std::string_view text) { return std::as_bytes(std::span(text)); }

}  // namespace gpumemd::server
