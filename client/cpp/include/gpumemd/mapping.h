#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

namespace gpumemd {

namespace internal {
struct PrivateAccess;
}

struct MapOptions {
  // While a writable mapping lives, its memory can only be published as a copy.
  bool writable = false;
};

// A buffer's memory in this process's address space, with no copy. Thread-safe. Copies share the
// mapping, which keeps the memory alive after its buffer, its client and even the daemon have gone.
// The last copy waits for this process's kernels, and unmaps.
//
// What is done through a mapping is outside stream order. Client::Synchronize orders it both ways:
// it waits for this process's kernels, and then for the daemon's work.
class Mapping {
 public:
  // A move copies, so that no Mapping is ever empty.
  Mapping(const Mapping&) = default;
  Mapping& operator=(const Mapping&) = default;

  // A device pointer if there is a cuda_device(). Null if the size is 0.
  std::byte* data() const { return bytes_.data(); }
  std::uint64_t size() const { return bytes_.size(); }
  bool writable() const { return writable_; }
  // The GPU's ordinal in this process, which may differ from the daemon's. None for host memory.
  std::optional<int> cuda_device() const { return cuda_device_; }

 private:
  friend struct internal::PrivateAccess;
  Mapping(std::shared_ptr<const void> owner, std::span<std::byte> bytes, bool writable,
          std::optional<int> cuda_device)
      : owner_(std::move(owner)), bytes_(bytes), writable_(writable), cuda_device_(cuda_device) {}

  std::shared_ptr<const void> owner_;
  std::span<std::byte> bytes_;
  bool writable_;
  std::optional<int> cuda_device_;
};

}  // namespace gpumemd
