// Files to test with.

#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <utility>
#include <vector>

#include "common/format/checkpoint.h"
#include "common/format/file_tree.h"
#include "tests/support/testing.h"

namespace gpumemd::format {

namespace fs = std::filesystem;

inline std::string Safetensors(const std::string& json, const std::string& data = "") {
  const std::uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json + data;
}

// A file of U8 tensors, from their names and bytes.
inline std::string SafetensorsOf(const std::vector<std::pair<std::string, std::string>>& tensors) {
  std::string json = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const auto& [name, bytes] : tensors) {
    json += fmt::format(R"(,"{}":{{"dtype":"U8","shape":[{}],"data_offsets":[{},{}]}})", name,
                        bytes.size(), data.size(), data.size() + bytes.size());
    data += bytes;
  }
  return Safetensors(json + '}', data);
}

inline std::string Npy(const std::string& dict, const std::string& data = "", char version = 1) {
  const std::uint32_t length = dict.size();
  return "\x93NUMPY" + std::string{version, 0} +
         std::string(reinterpret_cast<const char*>(&length), version == 1 ? 2 : 4) + dict + data;
}

inline std::string ImageOf(const Checkpoint& checkpoint) {
  std::string image(checkpoint.image_bytes(), '?');
  EXPECT_OK(checkpoint.Read(0, std::as_writable_bytes(std::span(image))));
  return image;
}

// "NAME=BYTES NAME=BYTES ".
inline std::string Summary(const StatusOr<Checkpoint>& checkpoint) {
  if (!checkpoint.ok()) return checkpoint.status().message();
  const std::string image = ImageOf(*checkpoint);
  std::string summary;
  for (const auto& [name, layout] : checkpoint->tensors()) {
    summary += name + '=' + image.substr(layout.begin_byte(), layout.size_bytes()) + ' ';
  }
  return summary;
}

// Paths are relative to a model root, which has room beside it.
class WithRoot : public testing::Test {
 protected:
  WithRoot() { fs::create_directory(root); }
  ~WithRoot() override { fs::remove_all(top); }

  void Write(const std::string& path, const std::string& bytes) const {
    std::ofstream(Prepare(path), std::ios::binary) << bytes;
  }
  void Link(const std::string& path, const fs::path& target) const {
    fs::create_symlink(target, Prepare(path));
  }
  StatusOr<Checkpoint> Open(const std::string& path) const {
    return Checkpoint::Open(FileTree::Beneath({root}), path);
  }

  const fs::path top = MakeFolder();
  const fs::path root = top / "root";

 private:
  static fs::path MakeFolder() {
    std::string path = fs::temp_directory_path() / "gpumemd-format-XXXXXX";
    return fs::canonical(::mkdtemp(path.data()));
  }

  fs::path Prepare(const std::string& path) const {
    fs::path full = (root / path).lexically_normal();
    fs::create_directories(full.parent_path());
    return full;
  }
};

}  // namespace gpumemd::format
