// The files that put and load read and that get writes.

#pragma once

#include <filesystem>
#include <memory>
#include <stop_token>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/unique_fd.h"
#include "common/chunk.h"

namespace gpumemd::cli {

// A file's whole contents, mapped. "-" is standard input. A pipe, whose length is not known in
// advance, is first copied to a nameless file in $TMPDIR.
class InputFile {
 public:
  static absl::StatusOr<InputFile> Open(const std::string& path);

  Bytes bytes() const { return bytes_; }

 private:
  std::shared_ptr<void> mapping_;
  Bytes bytes_;
};

// All of standard input as a file in $TMPDIR, for code that needs a path. It is removed with this.
class SavedInput {
 public:
  static absl::StatusOr<std::unique_ptr<SavedInput>> Create(const std::stop_token& stop);
  SavedInput(const SavedInput&) = delete;
  SavedInput& operator=(const SavedInput&) = delete;
  ~SavedInput();

  const std::string& folder() const { return folder_; }
  // A GGUF model keeps its file's name, so that is a plain one.
  std::string path() const { return folder_ + "/model"; }

 private:
  explicit SavedInput(std::string folder) : folder_(std::move(folder)) {}

  const std::string folder_;
};

// A file that appears whole at Commit or not at all; until then an existing one is untouched.
// "-" is standard output, which like any pipe or device is written as it goes.
class OutputFile {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path);
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  bool is_standard_output() const { return path_ == "-"; }

  absl::Status Append(Bytes bytes);
  absl::Status Commit();

 private:
  explicit OutputFile(std::string path) : path_(std::move(path)) {}

  absl::Status Open();

  std::string path_;
  UniqueFd file_;
  // Where the file gets a name before it is renamed to path_. Empty if it is written in place.
  std::string temporary_;
  bool temporary_exists_ = false;
};

// A folder that is new or empty. Without Commit, what was added to it is removed again.
class OutputFolder {
 public:
  static absl::StatusOr<std::unique_ptr<OutputFolder>> Create(const std::string& path);
  OutputFolder(const OutputFolder&) = delete;
  OutputFolder& operator=(const OutputFolder&) = delete;
  ~OutputFolder();

  // `path` is relative, and stays inside the folder.
  absl::StatusOr<std::unique_ptr<OutputFile>> Add(const std::string& path);
  void Commit() { made_.clear(); }

 private:
  explicit OutputFolder(std::filesystem::path path) : path_(std::move(path)) {}

  absl::Status MakeFolder(const std::filesystem::path& path);

  const std::filesystem::path path_;
  std::vector<std::filesystem::path> made_;  // Oldest first.
};

}  // namespace gpumemd::cli
