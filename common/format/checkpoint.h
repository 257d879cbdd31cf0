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
#include "gpumemd/info.h"

namespace gpumemd::format {

class FileTree;
enum class Stamps : std::uint8_t;

// A safetensors file, a sharded checkpoint or a .npy file, open and checked, with its tensors laid
// out for one buffer at 256-byte alignment. That buffer's bytes are the "image". Thread-safe.
class Checkpoint {
 public:
  struct Tensor {
    std::string name;
    StridedLayout layout;  // In the image.
  };

  // `path` names a file, an index or a folder in `tree`. Reads only headers, and keeps the
  // files open. If one was written a moment ago, waits until another write would change its times.
  static StatusOr<Checkpoint> Open(const FileTree& tree, std::string_view path);
  Checkpoint(Checkpoint&&) noexcept;
  Checkpoint& operator=(Checkpoint&&) noexcept;
  ~Checkpoint();

  // In the order of their bytes, in the files and in the image.
  const std::vector<Tensor>& tensors() const;
  const Metadata& metadata() const;
  std::uint64_t image_bytes() const;

  // Reads part of the image, little-endian and with zeros between the tensors. `offset` is a
  // multiple of 256.
  Status Read(std::uint64_t offset, std::span<std::byte> out) const;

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
