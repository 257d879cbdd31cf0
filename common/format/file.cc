#include "common/format/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <ctime>
#include <optional>
#include <thread>

#include "common/base/status.h"

namespace gpumemd::format {
namespace {

using std::chrono::nanoseconds;
using std::chrono::seconds;

std::string IdentityOf(const struct stat& info) {
  return Format("{}:{}:{}:{}.{}:{}.{}", info.st_dev, info.st_ino, info.st_size, info.st_mtim.tv_sec,
                info.st_mtim.tv_nsec, info.st_ctim.tv_sec, info.st_ctim.tv_nsec);
}

// How long from now a write could still be stamped with the time `changed`. The kernel's clock for
// files advances at least every 10 ms, but some file systems keep only every other second.
nanoseconds RestOfTick(const timespec& changed) {
  const nanoseconds tick = std::chrono::milliseconds(changed.tv_nsec == 0 ? 2020 : 20);
  const std::chrono::duration<double> age = std::chrono::system_clock::now().time_since_epoch() -
                                            nanoseconds(changed.tv_nsec) -
                                            std::chrono::duration<double>(changed.tv_sec);
  if (age >= tick) return nanoseconds(0);
  return age <= seconds(0) ? tick : tick - std::chrono::floor<nanoseconds>(age);
}

// These stamp the first write to a mapped page that is clean.
constexpr auto kDiskFileSystems =
    std::to_array<std::uint32_t>({EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                  F2FS_SUPER_MAGIC, SQUASHFS_MAGIC, EROFS_SUPER_MAGIC_V1});
// So do these, but a lease on their files does not see all writers.
constexpr auto kLayeredFileSystems =
    std::to_array<std::uint32_t>({OVERLAYFS_SUPER_MAGIC, NFS_SUPER_MAGIC, CEPH_SUPER_MAGIC,
                                  /*Lustre*/ 0x0BD00BD0, /*GPFS*/ 0x47504653});

// Whether any process has the file open or mapped for writing; nothing if we may not ask.
std::optional<bool> HasWriter(int descriptor) {
  // A writer that comes during the lease sends this signal, which by default is ignored.
  if (::fcntl(descriptor, F_SETSIG, SIGURG) != 0) return std::nullopt;
  if (::fcntl(descriptor, F_SETLEASE, F_RDLCK) != 0) {
    return errno == EAGAIN ? std::optional(true) : std::nullopt;
  }
  ::fcntl(descriptor, F_SETLEASE, F_UNLCK);
  return false;
}

}  // namespace

Status AboutPath(std::string_view path, const Status& status) {
  if (status.ok()) return status;
  constexpr std::size_t kLongest = 190;
  if (path.size() <= kLongest) return Annotate(status, Quote(path));
  path.remove_prefix(path.size() - kLongest);
  while (!path.empty() && (path.front() & 0xC0) == 0x80) path.remove_prefix(1);
  return Annotate(status, Quote(Format("...{}", path)));
}

StatusOr<File> File::Adopt(UniqueFd descriptor, std::string path) {
  struct stat info{};
  if (::fstat(descriptor.get(), &info) != 0) return SystemError("cannot examine it");
  // Widens the read-ahead, which the readers' interleaving would otherwise keep short.
  ::posix_fadvise(descriptor.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
  File file;
  file.descriptor_ = std::move(descriptor);
  file.path_ = std::move(path);
  file.size_ = info.st_size;
  file.identity_ = IdentityOf(info);
  const nanoseconds rest = RestOfTick(info.st_ctim);
  file.settled_ = std::chrono::steady_clock::now() + rest;
  return file;
}

StatusOr<std::string> File::Read(std::uint64_t offset, std::size_t size) const {
  std::string bytes(size, '\0');
  iovec whole{bytes.data(), size};
  RETURN_IF_ERROR(Scatter(offset, {&whole, size == 0 ? 0U : 1U}));
  return bytes;
}

Status File::Scatter(std::uint64_t offset, std::span<iovec> parts) const {
  Settle();
  while (!parts.empty()) {
    const int count = static_cast<int>(std::min<std::size_t>(parts.size(), IOV_MAX));
    const ssize_t result = TEMP_FAILURE_RETRY(
        ::preadv(descriptor_.get(), parts.data(), count, static_cast<off_t>(offset)));
    if (result < 0) return SystemError(Format("cannot read at byte {}", offset));
    if (result == 0) {
      return Error(Reason::kBadFile,
                   "it changed while it was read: it had {} bytes, now at most {}", size_, offset);
    }
    auto read = static_cast<std::size_t>(result);
    offset += read;
    for (; !parts.empty() && parts.front().iov_len <= read; parts = parts.subspan(1)) {
      read -= parts.front().iov_len;
    }
    if (read > 0) {
      iovec& part = parts.front();
      part = {static_cast<std::byte*>(part.iov_base) + read, part.iov_len - read};
    }
  }
  return OkStatus();
}

void File::Settle() const { std::this_thread::sleep_until(settled_); }

Stamps File::ExamineStamps() const {
  const int descriptor = descriptor_.get();
  struct statfs system{};
  struct stat info{};
  if (::fstatfs(descriptor, &system) != 0 || ::fstat(descriptor, &info) != 0)
    return Stamps::kUnreliable;
  const auto type = static_cast<std::uint32_t>(system.f_type);
  const bool on_disk = std::ranges::count(kDiskFileSystems, type) > 0;
  const bool layered = std::ranges::count(kLayeredFileSystems, type) > 0;

  // Network file systems refuse leases with the error that means a writer.
  const bool can_ask = on_disk || type == TMPFS_MAGIC || type == OVERLAYFS_SUPER_MAGIC;
  const std::optional<bool> has_writer = can_ask ? HasWriter(descriptor) : std::nullopt;
  if (has_writer == true) return Stamps::kOpenForWriting;
  if (on_disk && has_writer == false) return Stamps::kReliable;

  // Syncing leaves every page clean. It costs nothing once the kernel has written them by itself.
  constexpr std::time_t kWrittenBackSeconds = 120;
  const bool is_old = info.st_ctim.tv_sec < std::time(nullptr) - kWrittenBackSeconds;
  return (on_disk || layered) && is_old && ::fdatasync(descriptor) == 0 ? Stamps::kReliable
                                                                        : Stamps::kUnreliable;
}

Status File::ExpectUnchanged() const {
  struct stat info{};
  if (::fstat(descriptor_.get(), &info) != 0) return SystemError("cannot examine it");
  if (IdentityOf(info) == identity_) return OkStatus();
  return Error(Reason::kBadFile, "it changed while it was read; load it again once it is complete");
}

}  // namespace gpumemd::format
