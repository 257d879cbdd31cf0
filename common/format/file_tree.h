// Finding files without leaving the folders that may be read.

#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"

namespace gpumemd::format {

class File;
struct WalkState;

// A file or folder that was found in a FileTree. It stays the same one, whatever is renamed or
// relinked afterwards. Errors name the path. Thread-safe.
class Entry {
 public:
  // As it was asked for.
  const std::string& path() const { return path_; }
  bool is_folder() const;
  bool is_regular_file() const;

  // Looks in this folder, or if this is a file, in the folder where its path put it: that of the
  // link, if it was one.
  StatusOr<Entry> Find(std::string_view path) const;
  // The names in this folder, sorted, without hidden ones.
  StatusOr<std::vector<std::string>> List() const;
  // Fails for anything but a regular file, without having opened it.
  StatusOr<File> Open() const;

 private:
  friend class FileTree;

  static StatusOr<Entry> Resolve(WalkState from, std::string_view path, std::string shown);

  std::string path_;
  std::shared_ptr<const WalkState> place_;
  std::shared_ptr<const WalkState> folder_;  // Where Find starts.
};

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
