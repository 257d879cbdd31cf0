// Tensors in files: what they are, and where their bytes lie.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/layout.h"
#include "common/base/status.h"
#include "common/format/file_tree.h"
#include "common/format/image.h"
#include "common/format/side_files.h"
#include "gpumemd/info.h"

namespace gpumemd::format {

// A safetensors, GGUF or .npy file, a sharded checkpoint or a model's folder, open and checked. Its
// tensors are laid out for one buffer, in the order of their names and at 256-byte alignment, so
// that the layout depends on nothing but the tensors. That buffer's bytes are the "image".
// Thread-safe.
class Checkpoint {
 public:
  struct Tensor {
    std::string name;
    StridedLayout layout;  // In the image.
  };

  // `path` is as for FindModel. Reads only headers, and keeps the files open. If one was written a
  // moment ago, waits until another write would change its times.
  static StatusOr<Checkpoint> Open(const FileTree& tree, std::string_view path);
  static StatusOr<Checkpoint> Open(const Entry& entry);
  // All tensors of these safetensors files. Of two with one name, the later counts.
  static StatusOr<Checkpoint> OpenShards(const FileTree& tree, std::span<const std::string> paths);
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;
  ~Checkpoint();

  const std::vector<Tensor>& tensors() const;
  const Metadata& metadata() const;
  const Image& image() const;
  std::uint64_t image_bytes() const { return image().size(); }

  // Reads part of the image, little-endian and with zeros between the tensors. `offset` is a
  // multiple of 256.
  Status Read(std::uint64_t offset, std::span<std::byte> out) const;

  // The files that a bundle keeps, as bundle.proto describes them.
  StatusOr<FileContents> ReadSideFiles() const;

  // Equal for two checkpoints only if they are the same files, with no stamped write between.
  const std::string& fingerprint() const;
  // The worst of File::ExamineStamps.
  Stamps ExamineStamps() const;
  // Fails if any of the files has had a stamped write since Open.
  Status ExpectUnchanged() const;

 private:
  class Contents;

  explicit Checkpoint(std::unique_ptr<const Contents> contents);

  std::unique_ptr<const Contents> contents_;
};

}  // namespace gpumemd::format
