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

// A whole bundle in this process's address space, read-only, at addresses that stay its own for as
// long as it lives: pointers and captured CUDA graphs survive Unmap and Remap. Thread-safe. Copies
// share the mapping. Like a Mapping, it needs neither its Bundle nor its Client.
class BundleMapping {
 public:
  // A move copies, so that no BundleMapping is ever empty.
  BundleMapping(const BundleMapping&) = default;
  BundleMapping& operator=(const BundleMapping&) = default;

  // These never change.
  const MappedTensors& tensors() const;
  absl::StatusOr<MappedTensor> Find(std::string_view name) const;

  // The version that is mapped, if any.
  std::optional<std::uint64_t> version() const;

  // Waits for this process's kernels, and lets go of the memory. Touching it is then a fault, until
  // Remap. Repeating it is harmless.
  absl::Status Unmap() const;
  // Puts `bundle`, of any client, at the same addresses, in place of what is there. Nothing may use
  // them meanwhile. Its tensors must have the same names, dtypes, shapes, strides and devices, and
  // be divided among buffers alike, as in versions that were loaded from like files or published by
  // the same code. Otherwise this fails with Reason::kLayoutMismatch and changes nothing. Nor does
  // any other failure, except that of the driver to map what it has imported, which leaves it
  // unmapped.
  absl::Status Remap(const Bundle& bundle) const;

 private:
  friend struct internal::PrivateAccess;
  friend class Bundle;
  struct Contents;
  explicit BundleMapping(std::shared_ptr<Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<Contents> contents_;
};

}  // namespace gpumemd
