#include "server/auth/watched_files.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "common/base/unique_fd.h"
#include "common/size.h"
#include "common/status.h"
#include "server/log/log.h"

namespace gpumemd::server {
namespace {

absl::StatusOr<std::string> ReadRegularFile(const std::string& path) {
  constexpr std::uint64_t kLargest = 16 * kMiB;
  // Opening a pipe must not block.
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!file || ::fstat(file.get(), &info) != 0) return SystemError("cannot read " + path);
  if (!S_ISREG(info.st_mode) || std::cmp_greater(info.st_size, kLargest)) {
    return Error(Reason::kBadFile, "{} is not a regular file of at most {}", path,
                 FormatSize(kLargest));
  }
  std::string text(info.st_size, '\0');
  const ssize_t size = TEMP_FAILURE_RETRY(::read(file.get(), text.data(), text.size()));
  if (size < 0) return SystemError("cannot read " + path);
  text.resize(size);
  return text;
}

}  // namespace

absl::StatusOr<std::unique_ptr<WatchedFiles>> WatchedFiles::Open(std::string name,
                                                                 std::vector<std::string> paths,
                                                                 Apply apply) {
  std::unique_ptr<WatchedFiles> files(
      new WatchedFiles(std::move(name), std::move(paths), std::move(apply)));
  files->seen_ = files->Read();
  RETURN_IF_ERROR(Annotate(files->ApplySeen(), "cannot load the " + files->name_));
  return files;
}

void WatchedFiles::Poll() {
  if (auto now = Read(); now != seen_) {
    seen_ = std::move(now);
    pending_ = true;
  } else if (pending_) {
    ApplySeenAndLog();
  }
}

void WatchedFiles::Reload() {
  seen_ = Read();
  ApplySeenAndLog();
}

absl::StatusOr<WatchedFiles::Contents> WatchedFiles::Read() const {
  Contents contents;
  for (const std::string& path : paths_) {
    ASSIGN_OR_RETURN(contents.emplace_back(), ReadRegularFile(path));
  }
  return contents;
}

absl::Status WatchedFiles::ApplySeen() {
  absl::Status status = seen_.ok() ? apply_(*seen_) : seen_.status();
  pending_ = false;
  current_ = status.ok();
  return status;
}

void WatchedFiles::ApplySeenAndLog() {
  if (const absl::Status status = ApplySeen(); status.ok()) {
    Log(Level::kInfo, "reloaded the {}", name_);
  } else {
    Log(Level::kWarning, "keeping the previous {}: {}", name_, MessageOf(status));
  }
}

}  // namespace gpumemd::server
