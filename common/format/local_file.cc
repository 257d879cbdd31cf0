#include "common/format/local_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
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

std::chrono::steady_clock::time_point After(nanoseconds delay) {
  return std::chrono::steady_clock::now() + delay;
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

class LocalFile final : public File {
 public:
  LocalFile(UniqueFd descriptor, std::string path, const struct stat& info)
      : File(std::move(path)),
        descriptor_(std::move(descriptor)),
        size_(info.st_size),
        identity_(IdentityOf(info)),
        settled_(After(RestOfTick(info.st_ctim))) {}

  std::uint64_t size() const override { return size_; }
  StatusOr<std::string> Read(std::uint64_t offset, std::size_t size) const override;
  Access access() const override { return Access::kRandom; }
  std::unique_ptr<FileReader> OpenReader(std::uint64_t /*end*/) const override {
    return std::make_unique<Reader>(*this);
  }

  std::string identity() const override { return identity_; }
  Status ExpectUnchanged() const override;
  void Settle() const override { std::this_thread::sleep_until(settled_); }
  Stamps ExamineStamps() const override;

 private:
  class Reader final : public FileReader {
   public:
    explicit Reader(const LocalFile& file) : file_(file) {}
    Status Scatter(std::uint64_t offset, std::span<iovec> parts) override {
      return file_.Scatter(offset, parts);
    }

   private:
    const LocalFile& file_;
  };

  Status Scatter(std::uint64_t offset, std::span<iovec> parts) const;

  const UniqueFd descriptor_;
  const std::uint64_t size_;
  const std::string identity_;
  // Until then a write might leave the file's times as they are, so reads wait.
  const std::chrono::steady_clock::time_point settled_;
};

StatusOr<std::string> LocalFile::Read(std::uint64_t offset, std::size_t size) const {
  std::string bytes(size, '\0');
  iovec whole{bytes.data(), size};
  RETURN_IF_ERROR(Scatter(offset, {&whole, size == 0 ? 0U : 1U}));
  return bytes;
}

// Copying from a mapping of the file is no faster than reading it, and registering the page cache
// with the driver is under half as fast.
Status LocalFile::Scatter(std::uint64_t offset, std::span<iovec> parts) const {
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

Stamps LocalFile::ExamineStamps() const {
  const int descriptor = descriptor_.get();
  struct statfs system{};
  struct stat info{};
  if (::fstatfs(descriptor, &system) != 0 || ::fstat(descriptor, &info) != 0) {
    return Stamps::kUnreliable;
  }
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

Status LocalFile::ExpectUnchanged() const {
  struct stat info{};
  if (::fstat(descriptor_.get(), &info) != 0) return SystemError("cannot examine it");
  return IdentityOf(info) == identity_ ? OkStatus() : ChangedWhileRead();
}

}  // namespace

StatusOr<OpenFile> AdoptLocalFile(UniqueFd descriptor, std::string path) {
  struct stat info{};
  if (::fstat(descriptor.get(), &info) != 0) return SystemError("cannot examine it");
  // Widens the read-ahead, which the readers' interleaving would otherwise keep short.
  ::posix_fadvise(descriptor.get(), 0, 0, POSIX_FADV_SEQUENTIAL);
  return std::make_shared<LocalFile>(std::move(descriptor), std::move(path), info);
}

}  // namespace gpumemd::format
