#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "common/format/file.h"

namespace gpumemd::format {

// A file or folder that was found, on a disk or a server. It stays the same one, whatever is
// renamed or relinked afterwards. Errors name the path. Thread-safe.
class Node {
 public:
  virtual ~Node() = default;

  // As it was asked for.
  virtual const std::string& path() const = 0;
  virtual bool is_folder() const = 0;
  virtual bool is_regular_file() const = 0;

  // Looks in this folder, or if this is a file, in the folder where its path put it: that of the
  // link, if it was one.
  virtual StatusOr<std::shared_ptr<const Node>> Find(std::string_view path) const = 0;
  // The names in this folder, sorted, without hidden ones.
  virtual StatusOr<std::vector<std::string>> List() const = 0;
  // Fails for anything but a regular file, without having opened it.
  virtual StatusOr<OpenFile> Open() const = 0;
};

using Entry = std::shared_ptr<const Node>;

}  // namespace gpumemd::format
