#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gpumemd {

// A new folder, removed with all in it.
class ScratchFolder {
 public:
  ScratchFolder() : path_(testing::TempDir() + "gpumemd-files-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) throw std::runtime_error("cannot create " + path_);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  const std::string& path() const { return path_; }
  std::string PathOf(std::string_view name) const { return std::filesystem::path(path_) / name; }

  // Returns the file's path. Makes the folders above it.
  std::string Write(std::string_view name, std::string_view contents) const {
    const std::filesystem::path file = PathOf(name);
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file, std::ios::binary) << contents;
    return file;
  }

 private:
  std::string path_;
};

}  // namespace gpumemd
