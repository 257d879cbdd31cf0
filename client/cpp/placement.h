// Whether a bundle can take the addresses of another.

#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "gpumemd/bundle.h"
#include "gpumemd/v1/memory.pb.h"

namespace gpumemd::internal {

// What is exported to map a bundle: the buffers of its tensors, in the order of their first use.
struct BufferList {
  static absl::StatusOr<BufferList> Of(const Tensors& tensors);

  std::vector<std::string> Handles() const;

  std::vector<Buffer> buffers;
  // For each buffer, what to add to its tensors' offsets, modulo 2^64. Zero unless it is a copy.
  std::vector<std::uint64_t> shifts;
  // For each tensor, by name, the index of its buffer. An empty tensor has none.
  std::vector<std::optional<std::size_t>> buffer_of;
};

// Where a bundle's tensors lie. Blocks are numbered by the first tensor in each, so bundles that
// lie alike have equal placements.
struct Placement {
  struct Spot {
    std::size_t block;
    std::uint64_t offset;
    auto operator<=>(const Spot&) const = default;
  };

  std::vector<v1::ExportedBlock> blocks;
  // For each buffer.
  std::vector<Spot> starts;
  // As in BufferList.
  std::vector<std::optional<std::size_t>> buffer_of;
  // For each tensor, by name. An empty tensor has none.
  std::vector<std::optional<Spot>> spots;
};

// A name for the block's device that every daemon of the host understands alike.
const std::string& DeviceOf(const v1::ExportedBlock& block);

// Each fails with Reason::kLayoutMismatch, and names the first difference.
absl::Status CompareLayouts(const MappedTensors& expected, const Tensors& found);
// The layouts must be equal.
absl::Status ComparePlacements(const MappedTensors& tensors, const Placement& expected,
                               const Placement& found);

}  // namespace gpumemd::internal
