#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gpumemd::server {

// Small files that take effect together, and again when they change. Contents are compared, not
// times or inodes, so it does not matter how they are replaced. Only `current` is thread-safe.
class WatchedFiles {
 public:
  using Contents = std::vector<std::string>;
  // Must change nothing if it fails.
  using Apply = std::function<absl::Status(const Contents&)>;

  // Applies the files once. `name` says what they hold, for the log and metrics.
  static absl::StatusOr<std::unique_ptr<WatchedFiles>> Open(std::string name,
                                                            std::vector<std::string> paths,
                                                            Apply apply);

  // Applies a change that the previous poll saw too, so that a writer has had time to finish.
  void Poll();
  // Applies the files, changed or not. Both log the outcome.
  void Reload();

  const std::string& name() const { return name_; }
  // False while the files are bad, and earlier ones are in force.
  bool current() const { return current_; }

 private:
  WatchedFiles(std::string name, std::vector<std::string> paths, Apply apply)
      : name_(std::move(name)), paths_(std::move(paths)), apply_(std::move(apply)) {}

  absl::StatusOr<Contents> Read() const;
  absl::Status ApplySeen();
  void ApplySeenAndLog();

  const std::string name_;
  const std::vector<std::string> paths_;
  const Apply apply_;
  absl::StatusOr<Contents> seen_;
  bool pending_ = false;  // Whether `seen_` has yet to be applied.
  std::atomic<bool> current_ = true;
};

}  // namespace gpumemd::server
