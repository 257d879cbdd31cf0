#include "server/persistence/state_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <chrono>
#include <filesystem>
#include <thread>

#include "common/status.h"
#include "server/persistence/file_io.h"

namespace gpumemd::server {
namespace {

// A daemon that was killed keeps its lock until the kernel has torn it down.
constexpr std::chrono::seconds kLockTimeout(3);

// Makes a folder and its parents, so that they outlive a loss of power.
absl::Status MakeFolder(const std::filesystem::path& path) {
  if (::access(path.c_str(), F_OK) == 0) return absl::OkStatus();
  RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  if (::mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
    return SystemError("cannot make " + path.string());
  }
  const UniqueFd parent(::open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (::fsync(parent.get()) != 0) return SystemError("cannot sync " + path.parent_path().string());
  return absl::OkStatus();
}

absl::Status LockFolder(const UniqueFd& folder, const std::string& state_dir) {
  const auto deadline = std::chrono::steady_clock::now() + kLockTimeout;
  while (::flock(folder.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return SystemError("cannot lock " + state_dir);
    if (std::chrono::steady_clock::now() > deadline) {
      return Error(Reason::kBusy, "another gpumemd uses the state folder {}", state_dir);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StateFolder> StateFolder::Open(const std::string& state_dir) {
  const std::string path = std::filesystem::absolute(state_dir) / "bundles";
  RETURN_IF_ERROR(MakeFolder(path));
  UniqueFd folder(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  struct stat status{};
  if (!folder || ::fstat(folder.get(), &status) != 0) return SystemError("cannot open " + path);
  if (status.st_uid != ::geteuid()) {
    return Error(Reason::kPermissionDenied, "{} belongs to user {}, and the daemon runs as user {}",
                 path, status.st_uid, ::geteuid());
  }
  RETURN_IF_ERROR(LockFolder(folder, state_dir));
  if (::fchmod(folder.get(), S_IRWXU) != 0) return SystemError("cannot make " + path + " private");
  return StateFolder(path, std::move(folder));
}

std::string StateFolder::PathOf(std::string_view name) const {
  return fmt::format("{}/{}", path_, name);
}

absl::StatusOr<std::uint64_t> StateFolder::CapacityBytes() const {
  struct statvfs status{};
  if (::fstatvfs(folder_.get(), &status) != 0) return SystemError("cannot measure " + path_);
  return status.f_blocks * status.f_frsize;
}

absl::StatusOr<std::vector<std::string>> StateFolder::List() const {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path_, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error) return SystemError("cannot list " + path_, error.value());
  return names;
}

absl::StatusOr<UniqueFd> StateFolder::OpenFile(const std::string& name, int flags) const {
  UniqueFd file(::openat(folder_.get(), name.c_str(), (flags & ~O_DIRECT) | O_CLOEXEC | O_NOFOLLOW,
                         S_IRUSR | S_IWUSR));
  if (const int error = errno; !file) {
    if (error == ENOENT && (flags & O_CREAT) == 0) {
      return Error(Reason::kBadFile, "{} is missing", PathOf(name));
    }
    return SystemError("cannot open " + PathOf(name), error);
  }
  // A file system that refuses only costs some page cache.
  if ((flags & O_DIRECT) != 0) ::fcntl(file.get(), F_SETFL, O_DIRECT);
  return file;
}

absl::StatusOr<UniqueFd> StateFolder::CreateDirect(const std::string& name) const {
  return OpenFile(name, O_WRONLY | O_CREAT | O_EXCL | O_DIRECT);
}

absl::StatusOr<UniqueFd> StateFolder::OpenDirect(const std::string& name) const {
  return OpenFile(name, O_RDONLY | O_DIRECT);
}

absl::StatusOr<std::string> StateFolder::Read(const std::string& name) const {
  ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(name, O_RDONLY));
  return ReadWhole(file, PathOf(name));
}

absl::Status StateFolder::Replace(const std::string& name, std::string_view contents) const {
  const std::string temporary = name + ".tmp";
  ASSIGN_OR_RETURN(const UniqueFd file, OpenFile(temporary, O_WRONLY | O_CREAT | O_TRUNC));
  absl::Status status = WriteAt(file, 0, AsBytes(contents), PathOf(name));
  if (status.ok() && (::fsync(file.get()) != 0 || ::renameat(folder_.get(), temporary.c_str(),
                                                             folder_.get(), name.c_str()) != 0)) {
    status = SystemError("cannot write " + PathOf(name));
  }
  if (!status.ok()) Remove(temporary).IgnoreError();
  return status;
}

absl::Status StateFolder::Remove(const std::string& name) const {
  if (::unlinkat(folder_.get(), name.c_str(), 0) == 0 || errno == ENOENT) return absl::OkStatus();
  return SystemError("cannot remove " + PathOf(name));
}

absl::Status StateFolder::Sync() const {
  return ::fsync(folder_.get()) == 0 ? OkStatus() : SystemError("cannot sync " + path_);
}

}  // namespace gpumemd::server
