#pragma once

#include <string>
#include <vector>

namespace gpumemd::format {

// Where files may be read from. Thread-safe.
class FileTree {
 public:
  // Whatever the process can read, relative to its working directory.
  static FileTree Anywhere();
  // Only regular files beneath these folders, wherever links lead. A relative path is tried in each.
  static FileTree Beneath(std::vector<std::string> roots);
};

}  // namespace gpumemd::format
