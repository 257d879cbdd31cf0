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
// Access through a mapping is outside stream order. Call Client::Synchronize after your kernels and
// before the daemon uses their results, and again after queueing work whose results they will read.
//
// The library loads the CUDA driver when it first maps GPU memory. It finds the GPU by UUID, under
// any CUDA_VISIBLE_DEVICES, creates no context, and leaves the current one in place. The kernels
// that it waits for are those in the GPU's primary context, which the CUDA runtime uses, and in the
// calling thread's current context. Waiting does not disturb the capture of a CUDA graph.
class Mapping {
 public:
  // Moving copies, so a moved-from object stays valid.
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
