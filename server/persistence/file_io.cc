#include "server/persistence/file_io.h"

#include <sys/stat.h>

#include "common/status.h"

namespace gpumemd::server {

absl::Status ReadAt(const UniqueFd& file, std::uint64_t offset, MutableBytes bytes,
                    std::string_view what) {
  for (std::uint64_t done = 0; done < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        ::pread(file.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done)));
    if (const int error = errno; count < 0) {
      const Status status = SystemError(fmt::format("cannot read {}", what), error);
      return error == EIO ? MakeError(Reason::kBadFile, status.message()) : status;
    }
    if (count == 0) return Error(Reason::kBadFile, "{} is cut short", what);
    done += count;
  }
  return absl::OkStatus();
}

absl::Status WriteAt(const UniqueFd& file, std::uint64_t offset, Bytes bytes,
                     std::string_view what) {
  for (std::uint64_t done = 0; done < bytes.size();) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        ::pwrite(file.get(), &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done)));
    if (count <= 0) {
      const int error = count < 0 ? errno : ENOSPC;
      return SystemError(fmt::format("cannot write {}", what), error);
    }
    done += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadWhole(const UniqueFd& file, std::string_view what) {
  struct stat status{};
  if (::fstat(file.get(), &status) != 0) return SystemError(fmt::format("cannot read {}", what));
  std::string bytes(status.st_size, '\0');
  RETURN_IF_ERROR(ReadAt(file, 0, std::as_writable_bytes(std::span(bytes)), what));
  return bytes;
}

}  // namespace gpumemd::server
