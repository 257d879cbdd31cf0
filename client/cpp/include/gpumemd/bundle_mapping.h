#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gpumemd/mapping.h"
#include "gpumemd/tensor_layout.h"

namespace gpumemd {

class Bundle;

// Where a tensor of a BundleMapping lies in this process.
struct MappedTensor {
  // The element with all indices zero: a device pointer if there is a cuda_device. Null if the
  // tensor is empty.
  const std::byte* data = nullptr;
  // The GPU's ordinal in this process. None for host memory.
  std::optional<int> cuda_device;
  Dtype dtype = Dtype::kU8;
  std::vector<std::int64_t> shape;
  // In elements.
  std::vector<std::int64_t> strides;
};

using MappedTensors = std::map<std::string, MappedTensor, std::less<>>;

// A whole bundle in this process's address space, read-only. Its addresses never change, so
// pointers and captured CUDA graphs survive Unmap and Remap. Thread-safe. Copies share the mapping,
// which the last one unmaps. Like a Mapping, it outlives its Bundle, its Client and the daemon.
class BundleMapping {
 public:
  // Moving copies, so a moved-from object stays valid.
  BundleMapping(const BundleMapping&) = default;
  BundleMapping& operator=(const BundleMapping&) = default;

  // The tensors and their addresses, which stay the same across Unmap and Remap.
  const MappedTensors& tensors() const;
  // Fails with Reason::kInvalidArgument if there is no such tensor.
  absl::StatusOr<MappedTensor> Find(std::string_view name) const;

  // The version that is mapped, if any.
  std::optional<std::uint64_t> version() const;

  // Waits for this process's kernels, and releases the memory but not the addresses. Until Remap,
  // touching them is a fault. Repeating it is harmless.
  absl::Status Unmap() const;
  // Maps `bundle`, which may be of any client, at the same addresses in place of what is there.
  // Nothing may use the addresses meanwhile.
  //
  // The tensors must have the same names, dtypes, shapes, strides and devices as before, and be
  // divided among buffers in the same way. Versions that were loaded from similar files, or
  // published by the same code, are. Otherwise this fails with Reason::kLayoutMismatch, which names
  // the first difference. Where small buffers lie elsewhere in their block than before, a copy of
  // them is mapped, which costs 2 MiB of staging for each such block.
  //
  // A failure leaves the mapping as it was, with one exception: if the driver imports the memory
  // and then fails to map it, nothing is mapped.
  absl::Status Remap(const Bundle& bundle) const;

 private:
  friend struct internal::PrivateAccess;
  friend class Bundle;
  struct Contents;
  explicit BundleMapping(std::shared_ptr<Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<Contents> contents_;
};

}  // namespace gpumemd
