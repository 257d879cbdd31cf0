#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/unique_fd.h"

namespace gpumemd::server {

// The folder "bundles" in --state-dir, which only this daemon uses and only its user can enter.
// Thread-safe. Errors name the file.
class StateFolder {
 public:
  // Creates the folder if it is missing, and locks it.
  static absl::StatusOr<StateFolder> Open(const std::string& state_dir);

  std::string PathOf(std::string_view name) const;
  // The size of the folder's whole file system.
  absl::StatusOr<std::uint64_t> CapacityBytes() const;
  absl::StatusOr<std::vector<std::string>> List() const;

  // Both bypass the page cache where the file system can: all that is read or written must be
  // aligned to kDirectBytes. A missing file is kBadFile.
  static constexpr std::uint64_t kDirectBytes = 4096;
  absl::StatusOr<UniqueFd> CreateDirect(const std::string& name) const;
  absl::StatusOr<UniqueFd> OpenDirect(const std::string& name) const;

  absl::StatusOr<std::string> Read(const std::string& name) const;
  // Gives a file new contents in one step, by way of NAME.tmp. After an error it is as it was.
  absl::Status Replace(const std::string& name, std::string_view contents) const;
  // A missing file is no error.
  absl::Status Remove(const std::string& name) const;
  // Makes the creations, replacements and removals so far outlive a loss of power.
  absl::Status Sync() const;

 private:
  StateFolder(std::string path, UniqueFd folder)
      : path_(std::move(path)), folder_(std::move(folder)) {}

  absl::StatusOr<UniqueFd> OpenFile(const std::string& name, int flags) const;

  std::string path_;
  UniqueFd folder_;  // Locked.
};

}  // namespace gpumemd::server
