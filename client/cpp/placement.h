// Whether a bundle can take the addresses of another.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "gpumemd/bundle.h"
#include "gpumemd/v1/memory.pb.h"

namespace gpumemd::internal {

// Where a bundle's tensors lie. Blocks are numbered by the first tensor in each, so bundles that
// lie alike have equal placements.
struct Placement {
  struct Spot {
    std::size_t block;
    std::uint64_t offset;
    bool operator==(const Spot&) const = default;
  };

  std::vector<v1::ExportedBlock> blocks;
  // For each tensor, by name. An empty tensor has none.
  std::vector<std::optional<Spot>> spots;
};

// Each fails with Reason::kLayoutMismatch, and names the first difference.
absl::Status CompareLayouts(const MappedTensors& expected, const Tensors& found);
// The layouts must be equal.
absl::Status ComparePlacements(const MappedTensors& tensors, const Placement& expected,
                               const Placement& found);

}  // namespace gpumemd::internal
