#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/format/entry.h"

namespace gpumemd::format {

// Bytes by their paths in a model's folder.
using FileContents = std::map<std::string, std::string>;

// Fails unless `path` stays inside any folder that it is joined to.
Status CheckSideFilePath(std::string_view path);

// The files that a bundle keeps beside its tensors. They are open, and read only on request.
class SideFiles {
 public:
  // Adds those that FindSideFiles finds.
  Status AddFolder(const Entry& folder);
  // Adds the first `size` bytes of `file`.
  Status Add(std::string path, OpenFile file, std::uint64_t size);
  void AddText(std::string path, std::string text);

  // The open ones, in the order in which they were added.
  std::vector<OpenFile> files() const;
  // Thread-safe.
  StatusOr<FileContents> Read() const;

 private:
  struct Range {
    std::string path;
    OpenFile file;
    std::uint64_t size;
  };

  std::vector<Range> ranges_;
  std::uint64_t bytes_ = 0;
  FileContents texts_;
};

}  // namespace gpumemd::format
