// Memory, and places in it.

#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/base/unique_fd.h"
#include "common/size.h"

namespace gpumemd::server {

// The sizes of all devices' blocks are multiples of this, on every backend.
inline constexpr std::uint64_t kBlockBytes = 2 * kMiB;

// Memory from a driver or the kernel. It must outlive the work that uses it.
class Block {
 public:
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  std::uint64_t size() const { return size_; }
  // Null unless the block is on the host.
  std::byte* host_data() const { return host_data_; }
  bool on_host() const { return host_data_ != nullptr; }
  // A descriptor by which another process can reach the block. A GPU's always allows writing.
  virtual absl::StatusOr<UniqueFd> Export(bool writable) const;

 protected:
  explicit Block(std::uint64_t size, std::byte* host_data = nullptr)
      : size_(size), host_data_(host_data) {}

 private:
  const std::uint64_t size_;
  std::byte* const host_data_;
};

// Host memory that has another owner, such as the heap. Only a CPU reaches it.
class BorrowedBlock final : public Block {
 public:
  explicit BorrowedBlock(MutableBytes bytes) : Block(bytes.size(), bytes.data()) {}
};

// A byte of a block. It is no pointer, as a GPU's block need not have any.
struct BlockAddress {
  // Null unless it is on the host.
  std::byte* host() const {
    return block != nullptr && block->on_host() ? block->host_data() + offset : nullptr;
  }

  BlockAddress operator+(std::integral auto bytes) const { return {block, offset + bytes}; }
  BlockAddress& operator+=(std::integral auto bytes) { return *this = *this + bytes; }
  bool operator==(const BlockAddress&) const = default;

  Block* block = nullptr;
  std::uint64_t offset = 0;
};

}  // namespace gpumemd::server
