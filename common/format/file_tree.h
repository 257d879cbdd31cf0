// Finding files without leaving the folders that may be read.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/format/entry.h"

namespace gpumemd::format {

// Where files may be read from. Thread-safe.
class FileTree {
 public:
  // Whatever the process can read, relative to its working directory.
  static FileTree Anywhere();
  // Only regular files beneath these folders, wherever links lead. A relative path is tried in
  // each. Nothing outside them is ever looked at, so no error depends on what is there.
  static FileTree Beneath(std::vector<std::string> roots);

  StatusOr<Entry> Find(std::string_view path) const;
  // Where a Hugging Face cache may be: this user's, or at or beside the roots.
  std::vector<std::string> PossibleCaches() const;

 private:
  FileTree(std::vector<std::string> roots, bool anywhere)
      : roots_(std::move(roots)), anywhere_(anywhere) {}

  std::vector<std::string> roots_;
  bool anywhere_;
};

}  // namespace gpumemd::format
