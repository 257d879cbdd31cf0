#pragma once

#include <sys/uio.h>

#include <chrono>
#include <span>
#include <string>
#include <string_view>

#include "common/base/unique_fd.h"
#include "common/format/header.h"

namespace gpumemd::format {

// `status` with a path before its message. A long path keeps its end.
Status AboutPath(std::string_view path, const Status& status);

// What a file's times say about writes to it. The kernel does not stamp a write to a mapped page
// that is dirty already, and some file systems stamp none to mapped pages. From best to worst.
enum class Stamps : std::uint8_t {
  kReliable,  // Any write from now on changes them.
  kUnreliable,
  kOpenForWriting,  // Unreliable, and some process can write to the file now.
};

// An open regular file that can tell whether it has changed. Its errors do not name it: About does.
// Thread-safe.
class File final : public Source {
 public:
  static StatusOr<File> Adopt(UniqueFd descriptor, std::string path);

  Status About(const Status& status) const { return AboutPath(path_, status); }

  std::uint64_t size() const override { return size_; }
  StatusOr<std::string> Read(std::uint64_t offset, std::size_t size) const override;
  // Fills all of `parts`, none of which is empty, from consecutive bytes. Uses up their values.
  Status Scatter(std::uint64_t offset, std::span<iovec> parts) const;

  // Device, inode, size and times. It differs once a stamped write has followed a read of this
  // object.
  const std::string& identity() const { return identity_; }
  Status ExpectUnchanged() const;
  // Waits until another write would change the file's times. Reads do so by themselves.
  void Settle() const;
  // May wait for the disk. The process may get a SIGURG.
  Stamps ExamineStamps() const;

 private:
  File() = default;

  UniqueFd descriptor_;
  std::string path_;
  std::uint64_t size_ = 0;
  std::string identity_;
  // Until then a write might leave the file's times as they are, so reads wait.
  std::chrono::steady_clock::time_point settled_;
};

}  // namespace gpumemd::format
